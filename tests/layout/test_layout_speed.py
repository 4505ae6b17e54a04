"""Rewrites that would copy fewer bytes, and yet be slower, are not made."""

import numpy as np
import onnx
import pytest
from rewrite_models import assert_close, floats, parse, random_feeds, rewrite, session, trace

from treefold.layout import optimize

STRIDES = """(float[1,3,{size}] x) => (float[1,?,?,?] y) {{
    even = Slice(x, zero, end, two, two)  odd = Slice(x, one, end, two, two)
    a = Slice(even, zero, end, three, two)  b = Slice(odd, zero, end, three, two)
    c = Slice(even, one, end, three, two)  d = Slice(odd, one, end, three, two)
    joined = Concat<axis=1>(a, b, c, d)  y = {reader} }}"""
NUMBERS = {"zero": [0], "one": [1], "two": [2], "three": [3], "end": [2**63 - 1]}


@pytest.mark.parametrize(("size", "opset"), [("40,70", 17), ("n,s", 17), ("n,s", 11)])
def test_joined_strides_are_space_to_depth(tmp_path, size, opset):
    text = STRIDES.format(size=size, reader="Conv<pads=[1,1,1,1]>(joined, w)")
    model = parse(text, opset, w=(4, 12, 3, 3), **NUMBERS)
    onnx.save(model, tmp_path / "in.onnx")
    report = optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", typical={"x": (1, 3, 40, 70)})
    for sizes in ({"n": 2, "s": 2}, {"n": 40, "s": 70}):
        feeds = random_feeds(model, sizes)
        after = trace(onnx.load(tmp_path / "out.onnx"), feeds)
        assert_close(after.outputs, session(model).run(None, feeds))
    assert after.copies == report.after.copied_bytes_by_operator
    assert after.copies == {"SpaceToDepth": floats(3, 40, 70)}


def test_but_no_transpose_that_goes_element_by_element(tmp_path):
    model = parse(STRIDES.format(size="40,70", reader="Softmax(joined)"), **NUMBERS)
    assert "Transpose" not in rewrite(tmp_path, model).ops


@pytest.mark.parametrize(("rows", "ops"), [(64, ["Gemm"]), (49, ["MatMul", "Transpose"])])
def test_factors_are_swapped_only_if_the_rows_fill_whole_vectors(tmp_path, rows, ops):
    text = f"(float[{rows},8] x) => (float[96,{rows}] y) {{ m = MatMul(x, w)  y = Transpose(m) }}"
    assert rewrite(tmp_path, parse(text, w=(8, 96))).ops == ops


@pytest.mark.parametrize(("length", "copies"), [(None, 1), (12, 2), (128, 1), (512, 0)])
def test_heads_get_weights_only_as_far_as_other_work_hides_their_packing(tmp_path, length, copies):
    head = "{0}_m = MatMul(x, {0}_w)  {0}_r = Reshape({0}_m, heads)"
    head += "  {0} = Transpose<perm=[0,2,1,3]>({0}_r)"
    text = f"""(float[n,s,96] x) => (float[n,3,s,32] q, float[n,3,s,32] v, float[n,s,1536] y) {{
        {head.format("q")}  {head.format("v")}  y = MatMul(x, wide) }}"""
    model = parse(text, q_w=(96, 96), v_w=(96, 96), wide=(96, 1536), heads=[0, 0, 3, 32])
    typical = {"s": length} if length else {}
    assert rewrite(tmp_path, model, typical=typical).report.after.copies == copies


def quantized(*steps):
    """Each step is `NAME = OP`, and reads only dequantised tensors."""
    group = (
        "{0}_f = {1}  {0}_q = QuantizeLinear({0}_f, scale)  {0} = DequantizeLinear({0}_q, scale)"
    )
    return "  ".join(group.format(*step.split(" = ")) for step in steps)


def test_a_quantized_concat_stays_between_its_quantizers(tmp_path):
    body = quantized(
        "a = Relu(x)", "b = Neg(a)", "c = Concat<axis=2>(a, b)", "y = Slice(c, zero, one, one)"
    )
    text = f"(float[1,4,8] x) => (float[1,1,16] y, float[1,4,8] b) {{ {body} }}"
    nodes = rewrite(tmp_path, parse(text, scale=np.float32(0.1), **NUMBERS)).model.graph.node
    writers = {node.output[0]: node.op_type for node in nodes}
    (joined,) = (node for node in nodes if node.op_type == "Concat")
    assert {writers[name] for name in joined.input} == {"DequantizeLinear"}
    assert {node.op_type for node in nodes if joined.output[0] in node.input} == {"QuantizeLinear"}


def test_a_quantized_transpose_that_cannot_go_stays_in_its_place(tmp_path):
    body = quantized("a = Relu(x)", "t = Transpose(a)", "y = Softmax<axis=0>(t)")
    model = parse(f"(float[4,8] x) => (float[8,4] y) {{ {body} }}", scale=np.float32(0.1))
    assert rewrite(tmp_path, model).model.graph.node == model.graph.node


@pytest.mark.parametrize("size", ["40,70", "n,s"])
def test_slices_before_a_quantizer_are_still_merged(tmp_path, size):
    text = STRIDES.format(size=size, reader="Relu(joined)")
    pair = "{0}_q = QuantizeLinear({0}, scale)  {0}2 = DequantizeLinear({0}_q, scale)  "
    text = text.replace("joined =", "".join(map(pair.format, "abcd")) + "joined =")
    text = text.replace("(a, b, c, d)", "(a2, b2, c2, d2)")
    onnx.save(parse(text, scale=np.float32(0.1), **NUMBERS), tmp_path / "in.onnx")
    report = optimize(tmp_path / "in.onnx", typical={"x": (1, 3, 40, 70)})
    assert report.after.copied_bytes_by_operator["Slice"] == floats(3, 40, 70)


def test_quantized_transposes_still_cancel(tmp_path):
    body = quantized("a = Relu(x)", "t = Transpose(a)", "s = Add(t, t)", "y = Transpose(s)")
    text = f"(float[4,8] x) => (float[4,8] y) {{ {body} }}"
    assert rewrite(tmp_path, parse(text, scale=np.float32(0.1))).after.copied == 0
