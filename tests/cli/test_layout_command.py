import numpy as np
import onnx
import pytest

MODEL = """<ir_version: 10, opset_import: ["" : 18]>
g (float[batch,2,3] x) => (float[batch,3,2] y) {
    a = Transpose<perm=[2,1,0]>(x)  r = Relu(a)  y = Transpose<perm=[2,0,1]>(r) }"""


@pytest.fixture
def source(tmp_path):
    model = onnx.parser.parse_model(MODEL)
    model.graph.node[1].name = "[bold]\x1b"
    onnx.save(model, tmp_path / "in.onnx")
    return tmp_path / "in.onnx"


def test_the_report(cli, source):
    outcome = cli("layout", source, "-o", source.with_name("out.onnx"))
    rows = [" ".join(line.split()) for line in outcome.out.splitlines()]
    assert "bytes copied 48 24 -50%" in rows
    assert any(row.endswith("24 between an input and an output") for row in rows)
    assert any(row.startswith("Checked 2 runs in ONNX Runtime") for row in rows)
    assert len(onnx.load(source.with_name("out.onnx")).graph.node) == 2


@pytest.mark.parametrize("shape", ["batch=4", "x=4,2,3", "x:4x2x3", " x = [4, 2, 3] "])
def test_json_and_the_ways_to_write_a_shape(cli, source, shape):
    result = cli("layout", source, "--shape", shape, "--no-check", "--json").json()
    assert (result["before"]["copied_bytes"], result["after"]["copied_bytes"]) == (192, 96)
    assert (result["output"], result["checked_runs"]) == (None, 0)
    assert list(source.parent.iterdir()) == [source]


def test_the_report_says_at_which_sizes_it_counts(cli, source):
    rows = [
        " ".join(line.split())
        for line in cli("layout", source, "--typical", "batch=10").out.splitlines()
    ]
    assert "bytes copied 480 240 -50%" in rows
    assert any(row.startswith("Counted at x=10,2,3") for row in rows)


def test_own_inputs_exact_and_keep(cli, source):
    np.savez(source.with_name("x.npz"), x=np.ones((5, 2, 3)))
    options = ["--inputs", source.with_name("x.npz"), "--exact", "--keep", "[bold]*", "--json"]
    result = cli("layout", source, *options).json()
    assert (result["checked_runs"], result["exact"], result["after"]["copies"]) == (1, True, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "4,2,3"], "--shape takes one NAME=SIZES"),
        (["--shape", "batch=1,x=1"], "--shape takes one NAME=SIZES"),
        (["--shape", "batch=1", "--shape", "batch=2"], "'batch' twice"),
        (["--avoid", "Gather, Foo"], "cannot avoid 'Foo'"),
        (["--channels-last", "all"], "no input or output has rank 4"),
        (["--max-rank", "2"], "cannot bring the rank down to 2"),
        (["-o", "no/such/folder.onnx"], "there is no folder"),
        (["--inputs", "."], "cannot read"),
        (["--keep", "b"], "cannot keep 'b'"),
        (["-o", "."], "is a folder"),
    ],
)
def test_mistakes(cli, source, arguments, message):
    assert message in cli("layout", source, *arguments).error()


def test_a_missing_file(cli, tmp_path):
    assert "No such file" in cli("layout", tmp_path / "none.onnx").error()
