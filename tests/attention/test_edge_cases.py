"""Odd forests, extreme numbers and awkward memory. Also meant for compute-sanitizer."""

import importlib

import pytest
import torch
from attention_reference import (
    Batch,
    assert_same_bits,
    converted,
    differentiate,
    group,
    in_each_dtype,
    noise_like,
    on_each_device,
    plain_attention,
    random_sequences,
    rms,
    sequences_of,
)

import treefold

pytestmark = on_each_device

# For each tile length of a kernel, head sizes that are likely to use it.
TILES = [(64, 128), (80, 256), (128, 64), (128, 128), (176, 128), (192, 64)]


@pytest.fixture(autouse=True)
def results_start_as_nan(device, monkeypatch):
    """So that every test here fails if a kernel reads a result or leaves a part unwritten."""
    back_end = importlib.import_module(f"treefold.attention._{device}")
    forward, backward = back_end.forward, back_end.backward

    def spoil(*tensors):
        for tensor in tensors:
            if tensor is not None:
                tensor.fill_(torch.nan)

    def spoiled_forward(call):
        spoil(call.out, call.lse)
        forward(call)

    def spoiled_backward(call, d):
        spoil(d.q, d.k, d.v, d.context_k, d.context_v, d.sinks)
        backward(call, d)

    monkeypatch.setattr(back_end, "forward", spoiled_forward)
    monkeypatch.setattr(back_end, "backward", spoiled_backward)


@pytest.mark.parametrize("excess", [-1, 0, 1])
@pytest.mark.parametrize(("tile", "size"), TILES)
def test_runs_as_long_as_a_tile(device, tile, size, excess):
    length = tile + excess
    runs = [(None, length), (0, length), (0, 1), (0, length), (None, length)]
    batch = Batch(sequences_of(runs), device)
    batch.check(batch.inputs(torch.bfloat16, heads=(2, 1), size=size))


@in_each_dtype
@pytest.mark.parametrize(
    "sequences",
    [
        pytest.param([[a, b, c] for a in range(5) for b in range(5) for c in range(6)], id="ones"),
        pytest.param([[7] * 150, [7] * 40], id="prefix"),
        pytest.param([[7] * 70] * 3, id="identical"),
        pytest.param([[row] * (row + 1) for row in range(20)], id="unshared"),
    ],
)
def test_small_forests(device, dtype, sequences):
    batch = Batch(sequences, device)
    batch.check(batch.inputs(dtype))


@pytest.mark.parametrize("leaf_first", [False, True])
@pytest.mark.parametrize("window", [None, 100])
def test_a_chain_1000_runs_deep(device, leaf_first, window):
    sequences = [[0] * depth + [1] for depth in range(1, 1001)]
    batch = Batch(sequences if leaf_first else sequences[::-1], device)
    batch.check(batch.inputs(torch.bfloat16, heads=(1, 1)), window=window)


def test_4096_children(device):
    batch = Batch(group(3, [1] * 4096), device)
    batch.check(batch.inputs(torch.bfloat16, heads=(1, 1), size=16))


@in_each_dtype
def test_9_heads_on_3_with_5_tokens(device, dtype):
    batch = Batch([[1, 2, 3, 4, 5]], device)
    batch.check(batch.inputs(dtype, heads=(9, 3)))


@in_each_dtype
@pytest.mark.parametrize("magnitude", [1, 1000])
@pytest.mark.parametrize(
    ("sequences", "window"),
    [([[1]], None), ([[row] for row in range(70)], None), (group(70, [70, 1]), 1)],
    ids=["one token", "one token each", "window of one"],
)
def test_queries_with_a_single_key(device, dtype, magnitude, sequences, window):
    """The softmax is 1 whatever q and k are, so their gradients are 0."""
    batch = Batch(sequences, device)
    inputs = {name: x * magnitude for name, x in batch.inputs(dtype, heads=(2, 2)).items()}
    results = differentiate(batch.attention(window=window), inputs)
    torch.testing.assert_close(results["out"], inputs["v"])
    assert results["v"].isfinite().all()
    if device == "cpu" or magnitude == 1:  # a GPU's weights carry the rounding of a huge lse
        torch.testing.assert_close(results["v"], noise_like(inputs["v"], seed=1))
    # A GPU sums dO . V and dO . O in different orders, so there they cancel to within rounding.
    rounding = 64 * torch.finfo(torch.float32).eps * magnitude**2 if device == "cuda" else 0
    assert rms(results["q"]) <= rounding
    assert rms(results["k"]) <= rounding


@in_each_dtype
def test_no_tokens(device, dtype):
    batch = Batch([], device)
    inputs = batch.inputs(dtype, value_size=32, sinks=True)
    results = differentiate(batch.attention(), inputs)
    assert results.pop("out").shape == (0, 4, 32)
    assert_same_bits(results, {name: torch.zeros_like(x) for name, x in inputs.items()})


@in_each_dtype
@pytest.mark.parametrize("logit", [-120, -51_200])
def test_every_logit_far_below_zero(device, dtype, logit):
    """A hidden key that merely had a low logit, or a padding key's 0, would win every softmax."""
    batch = Batch(group(37, [5, 41]), device)
    inputs = {name: (2 * x).round() / 2 for name, x in batch.inputs(dtype).items()}
    q_first = 32 if logit == -120 else 640
    inputs["q"][..., 0], inputs["k"][..., 0] = q_first, logit * 8 // q_first
    results = differentiate(batch.attention(), inputs)
    exact = differentiate(
        lambda **tensors: plain_attention(**tensors, visible=batch.visible()),
        converted(inputs, torch.float64),
    )
    assert all(result.isfinite().all() for result in results.values())
    # Plain attention in 16 bits is no yardstick here. Allow for rounding the logits to float32 and
    # the results to the dtype; the first column of dQ is a large sum that cancels to 0.
    rounding = torch.finfo(torch.float32).eps * -logit + torch.finfo(dtype).eps
    results["q"], exact["q"] = results["q"][..., 1:], exact["q"][..., 1:]
    for name, result in results.items():
        assert rms(result - exact[name]) <= 2 * rounding * rms(exact[name]), name


def inside_nan(tensor):
    """The same values, with NaN before, after and between the rows and heads."""
    tokens, heads, size = tensor.shape
    whole = tensor.new_full((tokens + 512, heads + 1, size + 16), torch.nan)
    return whole[256:-256, :heads, 8:-8].copy_(tensor)


@in_each_dtype
@pytest.mark.parametrize("size", [40, 128])
def test_nan_around_the_tensors(device, dtype, size):
    batch = Batch(group(70, [5, 66]), device)
    inputs = batch.inputs(dtype, size=size)
    d_out = noise_like(inputs["q"], seed=1)
    function = batch.attention(deterministic=True)
    surrounded = {name: inside_nan(tensor) for name, tensor in inputs.items()}
    assert_same_bits(
        differentiate(function, surrounded, inside_nan(d_out)),
        differentiate(function, inputs, d_out),
    )


@in_each_dtype
@pytest.mark.parametrize("layout", ["fused", "heads first"])
def test_strided_inputs(device, dtype, layout):
    batch = Batch(random_sequences(3, tokens=300), device)
    inputs = batch.inputs(dtype)
    if layout == "fused":
        views = torch.cat(list(inputs.values()), 1).split([4, 2, 2], 1)
    else:
        views = [x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs.values()]
    function = batch.attention(deterministic=True)
    assert_same_bits(
        differentiate(function, dict(zip(inputs, views, strict=True))),
        differentiate(function, inputs),
    )


@pytest.mark.parametrize(
    "rearranged",
    [
        pytest.param(lambda x: x[0, 0, 0].expand_as(x), id="one number"),
        pytest.param(lambda x: x[0].expand_as(x), id="one row"),
        pytest.param(lambda x: x.transpose(0, 1).contiguous().transpose(0, 1), id="heads first"),
        pytest.param(lambda x: x.transpose(0, 2).contiguous().transpose(0, 2), id="size first"),
        pytest.param(lambda x: torch.cat([x, x[..., :1]], 2)[..., 1:], id="odd strides"),
        pytest.param(lambda x: x.flatten().repeat(2)[1 : 1 + x.numel()].view_as(x), id="odd start"),
    ],
)
def test_an_incoming_gradient_with_any_strides(device, rearranged):
    batch = Batch(group(70, [5, 66]), device)
    inputs = batch.inputs(torch.bfloat16)
    d_out = rearranged(noise_like(inputs["q"], seed=1))
    function = batch.attention(deterministic=True)
    assert_same_bits(
        differentiate(function, inputs, d_out),
        differentiate(function, inputs, d_out.clone(memory_format=torch.contiguous_format)),
    )


def test_offsets_past_32_bits(device, tmp_path):
    """230,000 rows with a stride of 9,728; on the CPU fewer and further apart, in a sparse file."""
    trees, stride = (2300, 9728) if device == "cuda" else (3, 7_458_304)
    tokens = 100 * trees
    assert (tokens - 10) * stride > 2**31
    if device == "cuda":
        memory = torch.empty(tokens * stride, dtype=torch.bfloat16, device=device)
    else:
        path = str(tmp_path / "rows")
        memory = torch.from_file(path, shared=True, size=tokens * stride, dtype=torch.bfloat16)
    fused = memory.view(tokens, -1, 64)[:, :6]
    *views, d_out = fused.copy_(noise_like(fused, seed=0)).split([2, 1, 1, 2], 1)
    inputs = dict(zip("qkv", views, strict=True))
    forest = treefold.pack(torch.arange(trees)[:, None].repeat(1, 100)).forest.to(device)

    def function(q, k, v):
        return treefold.attention(q, k, v, forest, deterministic=True)

    compact = {name: tensor.contiguous() for name, tensor in inputs.items()}
    results = differentiate(function, inputs, d_out)
    assert_same_bits(results, differentiate(function, compact, d_out.contiguous()))
