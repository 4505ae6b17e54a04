"""What is kept of a file, what is refused, and the check before writing."""

import importlib
import sys

import numpy as np
import onnx
import pytest
from onnx import helper
from rewrite_models import assert_close, parse, random_feeds, rewrite, session

from treefold.layout import LayoutError, _rebuild, _save, optimize

PRODUCT = """(float[3,32] x) => (float[40,3] y) {
    m = MatMul(x, first)  r = Relu(m)  p = MatMul(r, second)  y = Transpose(p) }"""


@pytest.fixture
def model():
    return parse(PRODUCT, first=(32, 24), second=(24, 40))


@pytest.fixture
def source(tmp_path, model):
    onnx.save(model, tmp_path / "in.onnx")
    return tmp_path / "in.onnx"


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same_outputs(path, model):
    feeds = random_feeds(model)
    assert_close(session(path).run(None, feeds), session(model).run(None, feeds))


def save_external(model, path, **options):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    onnx.save(copy, path, save_as_external_data=True, **options)


def test_names_and_metadata_are_kept(tmp_path, model):
    model.producer_name, model.model_version, model.doc_string = "maker", 7, "A model."
    helper.set_model_props(model, {"licence": "none"})
    for index, node in enumerate(model.graph.node):
        node.name, node.doc_string = f"node{index}", "A node."
    result = rewrite(tmp_path, model).model
    assert [node.name for node in result.graph.node] == ["node0", "node1", "node2"]
    assert result.graph.node[:2] == model.graph.node[:2]
    assert result.graph.node[2].doc_string == "A node."
    assert result.graph.initializer[0] == model.graph.initializer[0]
    for each in (model, result):
        each.ClearField("graph")
    assert result == model


@pytest.mark.parametrize("one_file", [True, False])
def test_external_weights_stay_external(tmp_path, model, one_file):
    save_external(model, tmp_path / "in.onnx", all_tensors_to_one_file=one_file)
    (tmp_path / "new").mkdir()
    report = optimize(tmp_path / "in.onnx", tmp_path / "new/out.onnx")
    assert (report.after.copies, report.checked_runs) == (0, 1)
    files = listing(tmp_path / "new")
    assert sorted(files) == ["out.onnx", "out.onnx.data"]
    assert len(files["out.onnx"]) < 1000
    assert_same_outputs(tmp_path / "new/out.onnx", model)


def test_a_result_too_large_for_one_file_gets_external_weights(source, model, monkeypatch):
    monkeypatch.setattr(_save, "_LARGEST_MESSAGE", 4000)
    optimize(source, source.with_name("out.onnx"))
    assert source.with_name("out.onnx.data").stat().st_size > 4000
    assert_same_outputs(source.with_name("out.onnx"), model)


@pytest.mark.parametrize("output", ["in.onnx", "link.onnx", "w.data", "w"])
def test_the_input_is_never_overwritten(tmp_path, model, output):
    save_external(model, tmp_path / "in.onnx", location="w.data")
    (tmp_path / "link.onnx").symlink_to("in.onnx")
    before = listing(tmp_path)
    with pytest.raises(LayoutError, match="would overwrite the input"):
        optimize(tmp_path / "in.onnx", tmp_path / output)
    assert listing(tmp_path) == before


def test_a_wrong_result_is_caught_and_nothing_is_written(source, monkeypatch):
    store = _rebuild.Rebuilder._store_constants

    def spoil(self):
        store(self)
        tensor = self._model.graph.initializer[-1]
        tensor.raw_data = tensor.raw_data[4:] + tensor.raw_data[:4]

    monkeypatch.setattr(_rebuild.Rebuilder, "_store_constants", spoil)
    source.with_name("out.onnx").write_text("older")
    before = listing(source.parent)
    with pytest.raises(LayoutError, match=r"failed its check.*'y'.* is off"):
        optimize(source, source.with_name("out.onnx"))
    assert listing(source.parent) == before


def _set(path, value):
    def change(model):
        *steps, last = path
        for step in steps:
            model = model[step] if isinstance(step, int) else getattr(model, step)
        model.__setitem__(last, value) if isinstance(last, int) else setattr(model, last, value)

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_set(("graph", "node", 1, "input", 0), "gone"), "reads 'gone', which nothing writes"),
        (_set(("graph", "node", 1, "input", 0), "p"), "cycle"),
        (_set(("graph", "node", 1, "output", 0), "m"), "'m' is written twice"),
        (_set(("graph", "output", 0, "name"), "z"), "nothing writes the output 'z'"),
        (_set(("graph", "initializer", 0, "raw_data"), b"1234"), "do not fit its shape"),
        (_set(("graph", "node", 2, "input", 1), "first"), "MatMul 'p' is not valid"),
    ],
)
def test_a_damaged_graph_is_refused(tmp_path, model, change, message):
    change(model)
    onnx.save(model, tmp_path / "in.onnx")
    with pytest.raises(LayoutError, match=f"damaged.*{message}"):
        optimize(tmp_path / "in.onnx", tmp_path / "out.onnx")


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"PK\x03\x04", None])
def test_a_file_that_is_no_model_is_refused(source, content):
    source.write_bytes(source.read_bytes()[:500] if content is None else content)
    with pytest.raises(LayoutError, match="is not an ONNX model"):
        optimize(source)


@pytest.mark.parametrize(
    ("location", "message"),
    [("gone", "missing"), ("short", "ends before"), ("../w", "outside its folder")],
)
def test_bad_external_weights_are_refused(tmp_path, model, location, message):
    save_external(model, tmp_path / "in.onnx", location="w")
    (tmp_path / "short").write_bytes(bytes(100))
    stub = onnx.load(tmp_path / "in.onnx", load_external_data=False)
    stub.graph.initializer[0].external_data[0].value = location
    (tmp_path / "in.onnx").write_bytes(stub.SerializeToString())
    with pytest.raises(LayoutError, match=message):
        optimize(tmp_path / "in.onnx")


def test_spoilt_bytes_give_a_result_or_a_message(tmp_path):
    model = parse(
        """(float[2,6] x) => (float[3,2] y) {
            t = Transpose<perm=[1,0]>(x)  r = Relu(t)  y = Slice(r, zero, three) }""",
        zero=[0],
        three=[3],
    )
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(300):
        content = bytearray(model.SerializeToString())
        content[random.integers(len(content))] = random.integers(256)
        (tmp_path / "in.onnx").write_bytes(content)
        try:
            outcomes.add(type(optimize(tmp_path / "in.onnx", tmp_path / "out.onnx")).__name__)
        except LayoutError:
            outcomes.add("refused")
    assert outcomes == {"Report", "refused"}


@pytest.mark.parametrize("declared", ["", "<float[3,2] u>"])
def test_an_unknown_operator_is_kept_and_the_rest_is_checked(tmp_path, declared):
    model = parse(f"""(float[3,2] x) => (float[2,3] y) {declared} {{
        a = Transpose(x)  b = Transpose(a)  r = Relu(b)
        u = com.example.Mystery<scales=[1.0, 2.0], table=float[1] {{3}}>(r)  y = Transpose(u) }}""")
    onnx.save(model, tmp_path / "in.onnx")
    report = optimize(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").graph.node[1:] == model.graph.node[3:]
    assert report.checked_runs == 1
    assert "The check left out" in report.notes[-1]


def test_a_default_that_a_caller_may_override_is_no_constant(tmp_path, model):
    model.graph.input.append(helper.make_tensor_value_info("second", 1, [24, 40]))
    result = rewrite(tmp_path, model).model
    feeds = random_feeds(model) | {"second": np.ones((24, 40), np.float32)}
    assert_close(session(result).run(None, feeds), session(model).run(None, feeds))


def test_an_old_file_lists_its_new_constants_as_inputs(tmp_path):
    model = parse(
        """(float[3,4] x, float[4,6] w) => (float[3,2] y) {
            m = MatMul(x, w)  y = Slice<starts=[1], ends=[3], axes=[1]>(m) }""",
        opset=8,
        w=(4, 6),
    )
    model.ir_version = 3
    onnx.save(model, tmp_path / "in.onnx")
    assert optimize(tmp_path / "in.onnx", tmp_path / "out.onnx").after.copies == 0
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    assert_same_outputs(tmp_path / "out.onnx", model)


def test_nodes_in_any_order(tmp_path, model):
    model.graph.node.reverse()
    onnx.save(model, tmp_path / "in.onnx")
    assert optimize(tmp_path / "in.onnx", tmp_path / "out.onnx").after.copies == 0
    assert_same_outputs(tmp_path / "out.onnx", model)


@pytest.mark.parametrize(
    ("module", "cure"), [("treefold._layout", "libisl-dev"), ("onnxruntime", r"treefold\[layout\]")]
)
def test_a_missing_part_names_its_cure(monkeypatch, module, cure):
    for name in [name for name in sys.modules if name.startswith("treefold.layout")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=cure):
        importlib.import_module("treefold.layout")
