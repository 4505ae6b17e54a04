"""The check sees inside a model, on the user's inputs; and what the user may protect."""

import numpy as np
import onnx
import pytest
from random_chains import Chain
from rewrite_models import parse, rewrite

from treefold.layout import LayoutError, _rebuild, optimize

# As in a speech model whose random length is negative: the output says nothing of the encoder.
HIDDEN = """(float[1,2,s] x, int32[1] gain) => (float[1,2,s] y) {
    p = Pad(x, pads)  [first] c = Conv(p, w)  r = Relu(c)  q = Pad(r, pads)  d = Conv(q, v)
    noise = RandomNormalLike(d)  e = Add(d, noise)  g = Cast<to=1>(gain)  y = Mul(e, g) }"""
HIDDEN_CONSTANTS = {"pads": [0, 0, 1, 0, 0, 1], "w": (2, 2, 3), "v": (2, 2, 3)}
SILENT = {"x": np.arange(10.0).reshape(1, 2, 5), "gain": [0]}


@pytest.fixture
def source(tmp_path):
    onnx.save(parse(HIDDEN, **HIDDEN_CONSTANTS), tmp_path / "in.onnx")
    return tmp_path / "in.onnx"


def test_damage_that_no_output_shows_is_named(source, monkeypatch):
    store = _rebuild.Rebuilder._store_constants

    def spoil(self):
        store(self)
        weights = next(t for t in self._model.graph.initializer if t.name == "w")
        weights.raw_data = weights.raw_data[4:] + weights.raw_data[:4]

    assert optimize(source, inputs=SILENT).after.copies == 0
    monkeypatch.setattr(_rebuild.Rebuilder, "_store_constants", spoil)
    with pytest.raises(LayoutError, match="first tensor that differs is 'c', which Conv 'first'"):
        optimize(source, source.with_name("out.onnx"), inputs=SILENT)
    assert not source.with_name("out.onnx").exists()


def test_so_is_damage_that_stops_the_model_from_running(tmp_path, monkeypatch):
    """As in a speech model, whose noise is as long as its encoder says."""
    model = parse(
        """(float[2,3] x) => (float[?] y) {
            t = Transpose(x)  m = Mul(t, w)  u = Transpose(m)  sum = ReduceSum<keepdims=0>(u)
            count = Cast<to=7>(sum)  length = Reshape(count, one)  zeros = ConstantOfShape(length)
            noise = RandomNormalLike(zeros)  y = Add(zeros, noise) }""",
        w=np.float32([[1], [2], [3]]),
        one=[1],
    )
    onnx.save(model, tmp_path / "in.onnx")
    store = _rebuild.Rebuilder._store_constants

    def spoil(self):
        store(self)
        weights = next(t for t in self._target.initializer if t.data_type == t.FLOAT)
        weights.raw_data = np.float32([4, 5, 6]).tobytes()

    monkeypatch.setattr(_rebuild.Rebuilder, "_store_constants", spoil)
    with pytest.raises(LayoutError, match="first tensor that differs is 'u'"):
        optimize(tmp_path / "in.onnx", inputs={"x": np.ones((2, 3))})


def test_inputs_come_from_arrays_and_files(source):
    np.savez_compressed(source.with_name("a.npz"), **SILENT)
    runs = [source.with_name("a.npz"), SILENT, SILENT | {"x": np.ones((1, 2, 9))}]
    report = optimize(source, inputs=runs, channels_last=["x"])
    assert (report.checked_runs, report.exact) == (3, False)
    assert report.checked_tensors > 3


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": SILENT["x"]}, r"inputs are \['x', 'gain'\], not \['x'\]"),
        (SILENT | {"x": np.ones((1, 3, 5))}, r"has the shape \[1, 2, \?\], not \[1, 3, 5\]"),
        (SILENT | {"gain": [0.5]}, "must be int32: the values would change"),
        (SILENT | {"gain": ["loud"]}, "must be int32"),
        (SILENT | {"x": np.full((1, 2, 5), 1e99)}, "must be float32"),
        (SILENT | {"x": SILENT["x"] * 1j}, "must be float32: its values are complex"),
        ("gone.npz", "cannot read"),
        (__file__, "numpy.savez"),
    ],
)
def test_bad_inputs(source, inputs, message):
    with pytest.raises(LayoutError, match=message):
        optimize(source, inputs=inputs)


def test_a_model_that_amplifies_rounding_gets_only_exact_rewrites(tmp_path):
    model = parse(
        """(float[8,16,16] x) => (float[8,32] y) {
            t = Transpose<perm=[0,2,1]>(x)  r = Reshape(t, rows)  m = MatMul(r, w)
            large = Mul(m, gain)  s = Sin(large)  u = Transpose(s)  y = Transpose(u) }""",
        rows=[8, 256],
        w=(256, 32),
        gain=np.float32(1e7),
    )
    onnx.save(model, tmp_path / "in.onnx")
    assert optimize(tmp_path / "in.onnx", check=False).after.copies == 0
    report = optimize(tmp_path / "in.onnx")
    assert (report.exact, report.after.copies, report.largest_difference) == (True, 1, 0)
    assert "Only rewrites that keep every bit" in report.notes[0]


def test_if_a_sum_is_the_cause_only_those_before_the_difference_stay(tmp_path):
    """As in a speech model, whose durations are rounded to whole numbers."""
    norm = "{0}_t = Transpose({1})  {0}_s = ReduceSum({0}_t, last)  {0}_d = Sub({0}_t, {0}_s)"
    norm += "  {0} = Transpose({0}_d)"
    model = parse(
        f"""(float[192,40] x, float[192,40] z) => (float[192,40] y) {{
            {norm.format("a", "x")}  {norm.format("b", "z")}  is_long = Greater(b, gain)
            large = Mul(a, gain)  s = Sin(large)  y = Where(is_long, x, s) }}""",
        last=[1],
        gain=np.float32(1e5),
    )
    onnx.save(model, tmp_path / "in.onnx")
    report = optimize(tmp_path / "in.onnx")
    assert (report.exact, report.after.copies) == (False, 1)
    assert "Sums left alone to keep their rounding: 1." in report.notes[0]


@pytest.mark.parametrize("seed", range(2000, 2060))
def test_exact_keeps_every_bit(tmp_path, seed):
    result = rewrite(tmp_path, Chain(seed, 10, symbolic=seed % 3 == 0).model(), exact=True)
    for after, before in zip(result.after.outputs, result.before.outputs, strict=True):
        np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize("name", ["first", "c", "fir*", "p"])
def test_a_kept_node_stays_as_it_is(source, name):
    report = optimize(source, source.with_name("out.onnx"), keep=name)
    before, after = (onnx.load(source.with_name(n)).graph.node for n in ("in.onnx", "out.onnx"))
    assert before[0 if name == "p" else 1] in after
    assert report.after.copies == 1


@pytest.mark.parametrize("name", ["second", "firs?", "firs.", ""])
def test_a_name_to_keep_must_exist(source, name):
    with pytest.raises(LayoutError, match="cannot keep"):
        optimize(source, keep=["first", name])
