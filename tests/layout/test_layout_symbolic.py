"""Rewrites along symbolic axes and inside subgraphs, and the sizes at which bytes are counted."""

import numpy as np
import onnx
import pytest
from rewrite_models import assert_close, floats, parse, random_feeds, rewrite, session, trace

from treefold.layout import LayoutError, _rebuild, optimize

END = 2**63 - 1


def convert(folder, model, *runs, **options):
    """Asserts the same outputs on each run, and returns the report."""
    onnx.save(model, folder / "in.onnx")
    report = optimize(folder / "in.onnx", folder / "out.onnx", **options)
    onnx.checker.check_model(folder / "out.onnx", full_check=True)
    for feeds in runs:
        assert_close(session(folder / "out.onnx").run(None, feeds), session(model).run(None, feeds))
    return report


@pytest.mark.parametrize("opset", [10, 17])
def test_slices_along_symbolic_axes_are_one(tmp_path, opset):
    text = """(float[3,n,s] x) => (float[3,?,?] y, float[3,?,?] z) {
        a = Slice(x, zero, end, one, two)  y = Slice(a, zero, end, two, two)
        z = Slice(a, one, four, two) }"""
    model = parse(text, opset, zero=[0], one=[1], two=[2], four=[4], end=[END])
    result = rewrite(tmp_path, model)
    assert result.ops == ["Slice", "Slice"]


def test_values_are_broadcast_though_the_mask_names_its_length_otherwise(tmp_path):
    model = parse(
        """(float[1,4,1,s] scores, float[total] mask, float[1,1,s,3] v) => (float[1,4,1,3] y) {
            masked = Add(scores, mask)  e = Expand(v, heads)  y = MatMul(masked, e) }""",
        heads=[1, 4, 1, 1],
    )
    runs = [random_feeds(model, {"s": 5, "total": total}) for total in (1, 5)]
    assert convert(tmp_path, model, *runs, inputs=runs).after.copies == 0


BODY = "t = Transpose({0})  m = Mul(t, w)  r = Add(m, bias)  {1} = Transpose(r)"
CONTROL = {
    "If": f"""y = If(flag) <
        then_branch = a () => (float[s,3] p) {{ {BODY.format("x", "p")} }},
        else_branch = b () => (float[s,3] q) {{ u = Transpose(x)  q = Transpose(u) }}>""",
    "Loop": f"""y = Loop(five, , x) <body = b (int64 i, bool go, float[s,3] old)
        => (bool on, float[s,3] new) {{ on = Identity(go)  {BODY.format("old", "new")} }}>""",
    "Scan": f"""y = Scan(x, rows) <num_scan_inputs=1, body = b (float[s,3] old, float[2] row)
        => (float[s,3] new) {{ {BODY.format("old", "new")} }}>""",
}


def with_control(op):
    text = f"(float[s,3] x, bool flag) => (float[s,3] y) {{ {CONTROL[op]} }}"
    return parse(text, w=(3, 1), bias=(3, 1), five=np.int64(5), rows=(4, 2))


@pytest.mark.parametrize(
    ("op", "copies", "repeats"), [("If", 4, 1), ("Loop", 2, 5), ("Scan", 2, 4)]
)
def test_subgraphs_are_rewritten_and_counted(tmp_path, op, copies, repeats):
    model = with_control(op)
    runs = [random_feeds(model) | {"flag": np.array(flag)} for flag in (True, False)]
    report = convert(tmp_path, model, *runs, typical={"s": 7})
    assert (report.before.copies, report.before.copied_bytes) == (copies, repeats * floats(2, 7, 3))
    assert (report.after.copies, report.checked_runs) == (0, 2)
    assert "= Transpose" not in onnx.printer.to_text(onnx.load(tmp_path / "out.onnx"))


@pytest.mark.parametrize("op", CONTROL)
def test_damage_inside_a_subgraph_is_named(tmp_path, monkeypatch, op):
    """A zero hides it from the subgraph's output."""
    hidden = "t = Transpose({0})  u0 = Mul(t, w)  m = Transpose(u0)  {1} = Mul(m, zero)"
    text = CONTROL[op]
    for names in (("x", "p"), ("old", "new")):
        text = text.replace(BODY.format(*names), hidden.format(*names))
    text = f"(float[s,3] x, bool flag) => (float[s,3] y) {{ {text.replace('(old)', '(x)')} }}"
    model = parse(text, w=(3, 1), zero=np.float32(0), five=np.int64(5), rows=(4, 2))
    assert convert(tmp_path, model).after.copies == 0
    store = _rebuild.Rebuilder._store_constants

    def spoil(self):
        store(self)
        for tensor in self._target.initializer:
            if list(tensor.dims) == [3]:
                tensor.raw_data = tensor.raw_data[4:] + tensor.raw_data[:4]

    monkeypatch.setattr(_rebuild.Rebuilder, "_store_constants", spoil)
    with pytest.raises(LayoutError, match=f"differs is 'm', which Transpose 'm' writes in {op}"):
        convert(tmp_path, model)


def test_the_report_says_if_a_rewritten_branch_went_unchecked(tmp_path):
    model = with_control("If")
    runs = [random_feeds(model) | {"flag": np.array(flag)} for flag in (True, False)]
    assert convert(tmp_path, model, inputs=runs).notes == []
    assert "did not see run: 1." in convert(tmp_path, model, inputs=runs[:1]).notes[0]
    assert convert(tmp_path, model, shapes={"s": 2}).notes == []  # random inputs take both


@pytest.mark.parametrize("outer", ["Loop", "Scan"])
def test_subgraphs_in_subgraphs(tmp_path, outer):
    inner = CONTROL["If"].replace("y =", "new =").replace("(x)", "(old)")
    text = CONTROL[outer].replace(BODY.format("old", "new"), inner)
    text = f"(float[s,3] x, bool flag) => (float[s,3] y) {{ {text} }}"
    model = parse(text, w=(3, 1), bias=(3, 1), five=np.int64(5), rows=(4, 2))
    runs = [random_feeds(model) | {"flag": np.array(flag)} for flag in (True, False)]
    report = convert(tmp_path, model, *runs)
    assert (report.after.copies, report.checked_runs) == (0, 2)


@pytest.mark.parametrize(("name", "copies"), [("y", 4), ("u", 2)])
def test_a_subgraph_or_a_node_in_it_may_be_kept(tmp_path, name, copies):
    assert convert(tmp_path, with_control("If"), keep=[name]).after.copies == copies


STRIDED = """(float[n,3,s] x) => (float[n,?,2] y, int64[?,3] z) {
    c = Conv<strides=[2]>(x, w)  y = Transpose<perm=[0,2,1]>(c)
    found = NonZero(x)  z = Transpose(found) }"""


@pytest.mark.parametrize("typical", [{"n": 2, "s": 9}, {"x": (2, 3, 9)}])
def test_bytes_are_counted_at_typical_sizes(tmp_path, typical):
    model = parse(STRIDED, w=(2, 3, 3))
    report = convert(tmp_path, model, random_feeds(model), typical=typical)
    assert (report.sizes, report.before.copied_bytes) == ({"x": [2, 3, 9]}, floats(2, 4, 2) + 24)
    assert "count as 1" in report.notes[0]


def test_the_users_inputs_show_sizes_that_depend_on_values(tmp_path):
    model = parse(STRIDED, w=(2, 3, 3))
    feeds = random_feeds(model, {"n": 2, "s": 9})
    report = convert(tmp_path, model, inputs=feeds)
    assert (report.before.copied_bytes, report.notes) == (trace(model, feeds).copied, [])


def test_a_typical_size_must_exist(tmp_path):
    with pytest.raises(LayoutError, match="'length' is neither an input"):
        convert(tmp_path, parse(STRIDED, w=(2, 3, 3)), typical={"length": 3})
