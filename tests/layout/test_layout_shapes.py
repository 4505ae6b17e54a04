"""Sizes are those that the runtime computes: empty, symbolic, or not as the file declares."""

import itertools
import random

import numpy as np
import onnx
import pytest
from onnx import helper
from rewrite_models import OLD_RUNTIME, assert_close, parse, random_feeds, rewrite, session
from symbolic_chains import SymbolicChain

from treefold.layout import _model, _shapes, optimize

EXTREMES = [{"n": n, "s": s} for n, s in itertools.product((0, 1, 3), (0, 1, 70))]


def assert_same_at_extremes(folder, model, original=None, extremes=EXTREMES):
    """Wherever the original runs. Returns the result."""
    onnx.save(model, folder / "in.onnx")
    optimize(folder / "in.onnx", folder / "out.onnx", check=False)
    onnx.checker.check_model(folder / "out.onnx", full_check=True)
    before, after, runs = session(original or model), session(folder / "out.onnx"), 0
    for sizes in extremes:
        feeds = random_feeds(model, sizes)
        try:
            expected = before.run(None, feeds)
        except Exception:
            continue
        assert_close(after.run(None, feeds), expected)
        runs += 1
    assert runs
    return onnx.load(folder / "out.onnx")


@pytest.mark.parametrize("opset", [9, 13, 14])
@pytest.mark.parametrize(
    ("before", "perm", "after"), [("n,1,s", "1,0,2", "1,n,s"), ("1,n,2,s", "1,2,3,0", "n,2,s,1")]
)
def test_an_axis_may_be_empty(tmp_path, opset, before, perm, after):
    text = f"(float[{before}] x) => (float[{after}] y) {{ y = Transpose<perm=[{perm}]>(x) }}"
    result = assert_same_at_extremes(tmp_path, parse(text, opset))
    assert "Transpose" not in [node.op_type for node in result.graph.node]


def test_a_computed_size_of_0_keeps_the_axis(tmp_path):
    model = parse(
        """(float[n,4] x, float[s] z) => (float[?,?] y) {
            length = Shape(z)  shape = Concat<axis=0>(length, four)  r = Reshape(x, shape)
            t = Transpose(r)  size = Shape(t)  ones = ConstantOfShape(size)  u = Add(t, ones)
            y = Transpose(u) }""",
        four=[4],
    )
    assert_same_at_extremes(tmp_path, model, extremes=[{"n": 3, "s": 0}])
    assert str(_shapes.Shapes(_model.validated(model, tmp_path)).shapes["r"][0]) == "n"


def test_a_stale_size_is_neither_used_nor_kept(tmp_path):
    model = parse(
        """(float[1,4,s] x) => (float[1,4,?] y) <float[1,4,8] c> {
            size = Shape<start=2>(x)  last = Sub(size, one)  c = Slice(x, zero, last, two)
            t = Transpose<perm=[0,2,1]>(c)  r = Relu(t)  p = Slice(r, zero, most, one)
            y = Transpose<perm=[0,2,1]>(p) }""",
        zero=[0],
        one=[1],
        two=[2],
        most=[40],
    )
    declared = {v.name: v.type for v in assert_same_at_extremes(tmp_path, model).graph.value_info}
    assert [dim.dim_value for dim in declared["c"].tensor_type.shape.dim] == [1, 4, 0]


@pytest.mark.parametrize(
    "source",
    [
        """c = If(yes) <then_branch = a () => (float[4,?] p) { p = Relu(x) },
                        else_branch = b () => (float[4,1] q) { q = Neg(start) }>""",
        """c = Loop(two, yes, start) <body = b (int64 i, bool go, float[4,1] old)
            => (bool on, float[4,1] new) { on = Identity(go)  new = Concat<axis=1>(old, x) }>""",
    ],
)
def test_nor_is_one_that_comes_out_of_a_subgraph(tmp_path, source):
    text = f"(float[4,s] x) => (float[?,4] y) <float[4,1] c> {{ {source}  y = Transpose(c) }}"
    model = parse(text, yes=np.True_, two=np.int64(2), start=(4, 1))
    onnx.save(model, tmp_path / "in.onnx")
    optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", check=False)
    feeds = random_feeds(model)
    model.graph.ClearField("value_info")
    assert_close(session(tmp_path / "out.onnx").run(None, feeds), session(model).run(None, feeds))


@pytest.mark.parametrize(("op", "opset"), [("PRelu", 16), ("Max", 7), ("Sum", 7)])
def test_an_operand_that_may_not_broadcast_stays_whole(tmp_path, op, opset):
    text = f"""(float[1,4] x, float[3,{1 if op == "PRelu" else 4}] z) => (float[3,4] y) {{
        e = Tile(x, times)  y = {op}(e, z) }}"""
    assert rewrite(tmp_path, parse(text, opset, times=[3, 1])).ops == ["Tile", op]


@pytest.mark.parametrize("signal", ["1,400", "1,400,1"])
def test_a_node_that_the_runtime_runs_is_no_damage(tmp_path, signal):
    text = f"""(float[{signal}] x) => (float[1,?,11,2] y) {{
        f = STFT(x, step, window, length)  t = Transpose(f)  y = Transpose(t) }}"""
    model = parse(text, 17, step=np.int64(5), window=(20,), length=np.int64(20))
    onnx.save(model, tmp_path / "in.onnx")
    report = optimize(tmp_path / "in.onnx")
    assert (report.after.copies, report.checked_runs) == (0, 1)


def random_sizing_node(dice):
    """An operator whose output's last size takes arithmetic, and its constants."""
    op = dice.choice(["MaxPool", "AveragePool", "Conv", "ConvTranspose", "Slice", "Resize"])
    if op == "Slice":
        ends = [dice.choice([-99, -3, 0, 2, 99, 2**63 - 1]) for _ in range(2)]
        return "Slice(x, a, b, c, d)", {
            "a": ends[:1],
            "b": ends[1:],
            "c": [2],
            "d": [dice.choice([-2, -1, 1, 3])],
        }
    if op == "Resize":
        return "Resize(x, , a)", {"a": np.float32([1, 1, dice.choice([0.7, 1.1, 1.3, 2])])}
    kernel = dice.randint(1, 3)
    options = [f"kernel_shape=[{kernel}]", f"strides=[{dice.randint(1, 3)}]"]
    pads = f"pads=[{dice.randrange(kernel)},{dice.randrange(kernel)}]"
    options.append(dice.choice([pads, pads, 'auto_pad="SAME_UPPER"', 'auto_pad="VALID"']))
    options += [f"dilations=[{dice.randint(1, 2)}]"] * (op != "AveragePool")
    options += [f"ceil_mode={dice.randint(0, 1)}"] * ("Pool" in op)
    return f"{op}<{', '.join(options)}>(x{'' if 'Pool' in op else ', w'})", {"w": (2, 2, kernel)}


@pytest.mark.skipif(OLD_RUNTIME, reason="its poolings round in another way")
def test_inferred_sizes_are_the_runtimes(tmp_path):
    dice, compared = random.Random(0), 0
    for _ in range(400):
        (node, constants), length = random_sizing_node(dice), dice.randint(1, 10)
        declared = dice.choice(["s", length])
        text = f"(float[1,2,{declared}] x) => (float[?,?,?] y) {{ y = {node} }}"
        model = parse(text, 17, **constants)
        try:
            actual = session(model).run(None, random_feeds(model, {"s": length}))[0].shape[2]
        except Exception:
            continue
        size = str(_shapes.Shapes(_model.validated(model, tmp_path)).shapes["y"][2])
        if not size.startswith(("y[", "(windows", "(strided")):
            assert eval(size.replace("±", ""), {"s": length}) == actual, text
            compared += 1
    assert compared > 200


def test_a_pooling_whose_last_window_is_dropped(tmp_path):
    model = parse(
        """(float[1,4,5,5] x) => (float[?,?,?] y) {
            p = MaxPool<ceil_mode=1, kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1]>(x)
            t = Transpose<perm=[0,2,3,1]>(p)  r = Reshape(t, tokens)  a = Relu(r)
            y = Transpose<perm=[0,2,1]>(a) }""",
        17,
        tokens=[1, -1, 4],
    )
    result = assert_same_at_extremes(tmp_path, onnx.shape_inference.infer_shapes(model), model)
    assert "Transpose" not in [node.op_type for node in result.graph.node]


@pytest.mark.parametrize("seed", range(120))
def test_random_symbolic_chains(tmp_path, seed):
    chain = SymbolicChain(seed)
    model = chain.model()
    # As an exporter leaves them: the sizes of its example. Runtimes reuse memory by these, so the
    # original is run without them.
    stale = onnx.ModelProto()
    stale.CopyFrom(model)
    for name, shape in chain.example_shapes().items():
        stale.graph.value_info.append(helper.make_tensor_value_info(name, 1, shape))
    assert_same_at_extremes(tmp_path, stale if seed % 2 else model, model, extremes_of(chain))


@pytest.mark.parametrize("seed", range(120, 160))
def test_random_symbolic_chains_in_subgraphs(tmp_path, seed):
    chain = SymbolicChain(seed)
    model = chain.model(inside=("If", "Loop")[seed % 2])
    assert_same_at_extremes(tmp_path, model, extremes=extremes_of(chain))
    report = optimize(tmp_path / "in.onnx")
    assert (report.checked_runs, report.exact) == (2, False)


def extremes_of(chain):
    """With both symbols at 0, a computed Reshape gives its empty result a shape by accident."""
    is_computed = any(node.op_type == "Shape" for node in chain.nodes)
    return [sizes for sizes in EXTREMES if any(sizes.values()) or not is_computed]
