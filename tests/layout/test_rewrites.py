"""Each kind of rewrite, with the bytes that must remain, and the look-alikes that must stay."""

import numpy as np
import pytest
from random_chains import Chain
from rewrite_models import floats, parse, rewrite

from treefold.layout import _optimize

END = 2**63 - 1


@pytest.fixture
def run(tmp_path):
    return lambda text, opset=18, **given: rewrite(tmp_path, parse(text, opset, **given))


def test_inverse_transposes_cancel_across_views(run):
    result = run(
        """(float[2,3,4] x) => (float[2,3,4] y) {
            a = Transpose<perm=[2,0,1]>(x)  b = Reshape(a, flat)  c = Transpose<perm=[1,0]>(b)
            d = Reshape(c, back)  y = Relu(d) }""",
        flat=[4, 6],
        back=[2, 3, 4],
    )
    assert [node.op_type for node in result.model.graph.node] == ["Relu"]
    assert not result.model.graph.initializer


def test_moving_an_axis_of_size_one_copies_nothing(run):
    result = run("(float[5,1,7] x) => (float[1,5,7] y) {t = Transpose<perm=[1,0,2]>(x) y = Abs(t)}")
    assert result.ops == ["Abs"]


@pytest.mark.parametrize(("perm", "flag"), [("0,1", 0), ("1,0", 1)])
def test_a_gemm_takes_the_flag_of_a_real_transpose_only(run, perm, flag):
    text = f"(float[5,5] x) => (float[5,2] y) {{t = Transpose<perm=[{perm}]>(x) y = Gemm(t, w)}}"
    result = run(text, w=(5, 2))
    assert result.ops == ["Gemm"]
    assert sum(a.i for a in result.model.graph.node[0].attribute if a.name == "transA") == flag


@pytest.mark.parametrize("mode", ["CRD", "DCR"])
def test_depth_to_space_and_a_transpose_are_one_copy(run, mode):
    result = run(f"""(float[1,12,3,2] x) => (float[1,6,4,3] y) {{
        d = DepthToSpace<blocksize=2, mode="{mode}">(x)  y = Transpose<perm=[0,2,3,1]>(d) }}""")
    assert result.after.copied == floats(12, 3, 2)


@pytest.mark.parametrize(
    ("reader", "value", "absorbed"),
    [
        ("Conv(p, w)", 0, True),
        ("Conv(p, w)", 1, False),
        ("AveragePool<kernel_shape=[3,3]>(p)", 0, True),
        ("MaxPool<kernel_shape=[3,3]>(p)", 0, False),
    ],
)
def test_only_zeros_are_the_padding_of_a_window(run, reader, value, absorbed):
    result = run(
        f"""(float[1,2,5,5] x) => (float[1,2,5,4] y) {{
            e = Exp(x)  negative = Neg(e)  p = Pad(negative, pads, value)  y = {reader} }}""",
        pads=[0, 0, 1, 0, 0, 0, 1, 1],
        value=np.float32(value),
        w=(2, 2, 3, 3),
    )
    assert ("Pad" not in result.ops) == absorbed


def test_a_causal_convolution_needs_no_pad_and_no_crop(run):
    result = run(
        """(float[1,2,9] x) => (float[1,3,9] y) {
            p = Pad(x, pads)  c = Conv<pads=[1,1], dilations=[2]>(p, w)
            y = Slice(c, zero, nine, two) }""",
        pads=[0, 0, 1, 0, 0, 0],
        w=(3, 2, 2),
        zero=[0],
        nine=[9],
        two=[2],
    )
    assert result.ops == ["Conv"]


@pytest.mark.parametrize("batch", ["1", "n"])
def test_roll_and_window_partition_are_one_gather(run, batch):
    result = run(
        f"""(float[{batch},6,6,16] x) => (float[?,9,16] y) {{
            a = Slice(x, one, end, one)  b = Slice(x, zero, one, one)  r = Concat<axis=1>(a, b)
            c = Slice(r, one, end, two)  d = Slice(r, zero, one, two)  s = Concat<axis=2>(c, d)
            w = Reshape(s, windows)  t = Transpose<perm=[0,1,3,2,4,5]>(w)
            y = Reshape(t, rows) }}""",
        zero=[0],
        one=[1],
        two=[2],
        end=[END],
        windows=[-1, 2, 3, 2, 3, 16],
        rows=[-1, 9, 16],
    )
    assert result.ops == ["Gather"]
    assert result.after.rank <= 4


def test_patch_merging_is_one_transpose(run):
    result = run(
        """(float[n,4,6,3] x) => (float[n,2,3,12] y) {
            a = Slice(x, s00, end, axes, two)  b = Slice(x, s10, end, axes, two)
            c = Slice(x, s01, end, axes, two)  d = Slice(x, s11, end, axes, two)
            y = Concat<axis=-1>(a, b, c, d) }""",
        **{f"s{i}{j}": [i, j] for i in (0, 1) for j in (0, 1)},
        end=[END, END],
        axes=[1, 2],
        two=[2, 2],
    )
    assert result.ops == ["Transpose"]


ATTENTION = """(float[{batch},{length},8] x) => (float[{batch},{length},8] y) {{
    size = Shape<end=2>(x)  heads = Concat<axis=0>(size, split)  back = Concat<axis=0>(size, eight)
    m = MatMul(x, w)  all = Add(m, b)  r = Reshape(all, heads)  t = Transpose<perm=[2,0,3,1,4]>(r)
    q = Gather(t, i0)  k = Gather(t, i1)  v = Gather(t, i2)  kt = Transpose<perm=[0,1,3,2]>(k)
    s = MatMul(q, kt)  p = Softmax(s)  o = MatMul(p, v)  u = Transpose<perm=[0,2,1,3]>(o)
    y = Reshape(u, back) }}"""
ATTENTION_CONSTANTS = {"w": (8, 24), "b": (24,), "split": [3, 2, 4], "eight": [8]}
ATTENTION_CONSTANTS |= {f"i{k}": np.int64(k) for k in range(3)}


@pytest.mark.parametrize(("batch", "length", "copies"), [(1, 5, 3), ("n", "s", 4)])
def test_the_split_of_a_projection_goes_into_its_weights(run, batch, length, copies):
    result = run(ATTENTION.format(batch=batch, length=length), **ATTENTION_CONSTANTS)
    assert result.after.copies == {"Transpose": copies * result.before.copied // 8}


def test_with_a_symbolic_batch_each_head_gets_its_own_weights(run):
    result = run(
        """(float[n,s,6] x) => (float[n,2,s,16] y) {
            m = MatMul(x, w)  a = Add(m, b)  r = Reshape(a, heads)
            y = Transpose<perm=[0,2,1,3]>(r) }""",
        11,
        w=(6, 32),
        b=(32,),
        heads=[0, 0, 2, 16],
    )
    assert result.after.copied == 0


def test_a_gate_is_split_in_the_weights_of_both_terms(run):
    result = run(
        """(float[1,3,7] x, float[1,2,7] z) => (float[1,2,7] y) {
            a = Conv(x, w, b)  c = Conv(z, u)  both = Add(a, c)
            value, gate = Split<axis=1, num_outputs=2>(both)  y = Mul(value, gate) }""",
        w=(4, 3, 1),
        b=(4,),
        u=(4, 2, 1),
    )
    assert result.after.copied == 0


def test_a_result_that_is_also_read_whole_is_not_computed_twice(run):
    result = run(
        """(float[3,4] x) => (float[3,2] y, float[3,6] z) {
            m = MatMul(x, w)  y = Slice(m, zero, two, one)  z = Relu(m) }""",
        w=(4, 6),
        zero=[0],
        one=[1],
        two=[2],
    )
    assert result.ops == ["MatMul", "Slice", "Relu"]


def test_a_channel_shuffle_goes_through_a_depthwise_convolution_into_weights(run):
    result = run(
        """(float[n,6,3,3] x) => (float[n,4,2,2] y) {
            g = Reshape(x, groups)  t = Transpose<perm=[0,2,1,3,4]>(g)  s = Reshape(t, back)
            d = Conv<group=6>(s, dw, b)  r = Relu(d)  y = Conv(r, w) }""",
        groups=[-1, 2, 3, 3, 3],
        back=[-1, 6, 3, 3],
        dw=(6, 1, 2, 2),
        b=(6,),
        w=(4, 6, 1, 1),
    )
    assert result.ops == ["Conv", "Relu", "Conv"]


def test_shuffled_halves_are_joined_only_where_they_are_read(run):
    units = [
        f"""kept{k}, read{k} = Split<axis=1, num_outputs=2>(x{k})  c{k} = Conv(read{k}, w)
        j{k} = Concat<axis=1>(kept{k}, c{k})  g{k} = Reshape(j{k}, groups)
        t{k} = Transpose<perm=[0,2,1,3]>(g{k})  x{k + 1} = Reshape(t{k}, back)"""
        for k in range(4)
    ]
    result = run(
        f"(float[1,20,5] x0) => (float[1,3,5] y) {{ {' '.join(units)} y = Conv(x4, last) }}",
        w=(10, 10, 1),
        last=(3, 20, 1),
        groups=[1, 2, 10, 5],
        back=[1, 20, 5],
    )
    assert result.after.copied <= 0.45 * result.before.copied


def test_repeated_keys_are_broadcast(run):
    result = run(
        """(float[n,6,s,4] q, float[n,2,4,s] k) => (float[n,6,s,s] y) {
            u = Unsqueeze(k, two)  e = Expand(u, times)  size = Shape<start=2>(k)
            shape = Concat<axis=0>(heads, size)  r = Reshape(e, shape)  m = Mul(r, scale)
            y = MatMul(q, m) }""",
        two=[2],
        times=[1, 1, 3, 1, 1],
        heads=[0, 6],
        scale=np.float32(0.5),
    )
    assert result.after.copied == 0


@pytest.mark.parametrize("stored", [True, False])
def test_a_rotary_half_swap_is_one_gather(run, stored):
    result = run(
        f"""(float[1,4,3,8] x{"" if stored else ", float[3,8] sin"}) => (float[1,4,3,8] y) {{
            a, b = Split<axis=3, num_outputs=2>(x)  n = Neg(b)  r = Concat<axis=-1>(n, a)
            y = Mul(r, sin) }}""",
        **({"sin": (3, 8)} if stored else {}),
    )
    assert result.after.copies == {"Gather": floats(4, 3, 8)}
    np.testing.assert_array_equal(result.after.outputs[0], result.before.outputs[0])


def test_swapped_factors_absorb_the_transpose_of_a_product(run):
    result = run(
        """(float[1,3,4,5] x) => (float[1,6,3,4] y) {
            m = MatMul(x, w)  a = Add(m, b)  g = Mul(b, a)  y = Transpose<perm=[0,3,1,2]>(g) }""",
        w=(5, 6),
        b=(6,),
    )
    assert result.ops == ["Gemm", "Add", "Mul"]


@pytest.mark.parametrize(
    "middle",
    [
        "u = Softmax(t)",
        "m = ReduceMean(t, spatial)  u = Sub(t, m)",
        "p = Pad(t, pads)  u = Slice(p, one, end, one)",
        "q = QuantizeLinear<axis=3>(t, scale, zero)  u = DequantizeLinear<axis=3>(q, scale, zero)",
        "u = LpNormalization<axis=3>(t)",
        "u = PRelu(t, scale)",
    ],
)
def test_transposes_pass_through(run, middle):
    result = run(
        f"""(float[n,3,4,5] x) => (float[n,3,4,5] y) {{
            t = Transpose<perm=[0,2,3,1]>(x)  {middle}  y = Transpose<perm=[0,3,1,2]>(u) }}""",
        spatial=[1, 2],
        pads=[0, 0, 0, 0, 0, 1, 0, 0],
        one=[1],
        end=[END],
        scale=np.float32([0.1, 0.2, 0.3]),
        zero=np.int8([0, 1, 2]),
    )
    assert "Transpose" not in result.ops


def test_transposes_pass_through_a_norm_over_many_axes(run):
    result = run(
        """(float[5,4,3,2] x) => (float[5,4,3,2] y) {
            t = Transpose(x)  u = LayerNormalization<axis=0>(t, w)  y = Transpose(u) }""",
        w=(2, 3, 4, 5),
    )
    assert result.ops == ["LayerNormalization"]


def test_layouts_are_chosen_for_the_whole_graph(run):
    """Every single step of a Transpose past an Add leaves as many copies as before, or more."""
    result = run("""(float[3,4] a, float[3,4] b, float[4,3] c) => (float[3,4] y, float[3,4] z) {
        ta = Transpose(a)  tb = Transpose(b)  p = Add(ta, c)  q = Add(tb, c)  r = Mul(p, q)
        s = Sub(p, q)  y = Transpose(r)  z = Transpose(s) }""")
    assert result.after.copied == floats(3, 4)


def test_a_transpose_stands_where_the_elements_are_smallest(run):
    result = run("(float[3,4] x) => (int8[4,3] y) { t = Transpose(x)  y = Cast<to=3>(t) }")
    assert result.after.copied == 12


def test_the_shape_of_a_tensor_that_goes_is_still_known(run):
    result = run("""(float[n,3,s] x) => (float[n,3,s] y, int64[3] size) {
        t = Transpose<perm=[2,0,1]>(x)  size = Shape(t)  r = Relu(t)
        y = Transpose<perm=[1,2,0]>(r) }""")
    assert result.after.copied == 0


@pytest.mark.parametrize(
    "source",
    [
        "f = Size(x)  size = Mul(f, first)  all = Max(size, ones)  e = Expand(x, all)",
        "t = Transpose<perm=[1,0,2]>(x)  e = Pad(t, pads)",
    ],
)
def test_the_node_that_finds_a_size_stays(run, source):
    run(
        f"""(float[1,n,3] x) => (float[?,?,?] y) {{
            {source}  a = Transpose<perm=[1,0,2]>(e)  b = Transpose<perm=[2,1,0]>(a)
            c = Slice(b, zero, one, zero)  y = Relu(c) }}""",
        first=[1, 0, 0],
        ones=[1, 1, 1],
        pads=[1, 0, 0, 1, 0, 0],
        zero=[0],
        one=[1],
    )


def test_equal_copies_are_made_once(run):
    result = run("""(float[2,3] a, float[2,3] b) => (float[4,3] y) {
        p = Concat<axis=0>(a, b)  q = Concat<axis=0>(a, b)  r = Softmax<axis=0>(q)
        y = Add(p, r) }""")
    assert result.after.copied == floats(4, 3)


def test_a_long_chain_shrinks_round_by_round(run):
    chain = " ".join(f"x{k + 1} = Transpose<perm=[1,2,0]>(x{k})" for k in range(90))
    assert run(f"(float[2,3,4] x0) => (float[2,3,4] x90) {{ {chain} }}").after.copied == 0


def test_past_the_operation_limit_a_region_stays_as_it_was(tmp_path):
    model = parse("(float[2,3] x) => (float[2,3] y) { t = Transpose(x)  y = Transpose(t) }")
    (tmp_path / "in.onnx").write_bytes(model.SerializeToString())
    options = _optimize.rewrite_options(None, [])
    options.operation_limit = 10
    report = _optimize.run(
        tmp_path / "in.onnx", None, sizes={}, channels_last=[], options=options, check=True
    )
    assert report.after == report.before
    assert "isl" in report.largest_copies[0].blocker


@pytest.mark.parametrize("seed", range(150))
def test_random_chains(tmp_path, seed):
    rewrite(tmp_path, Chain(seed, 6 + seed % 9, symbolic=seed % 3 == 0).model())


@pytest.mark.parametrize("seed", range(1000, 1010))
def test_a_second_pass_finds_nothing(tmp_path, seed):
    first = rewrite(tmp_path, Chain(seed, 12).model())
    assert rewrite(tmp_path, first.model).after.copied == first.after.copied
