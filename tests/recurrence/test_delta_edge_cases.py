"""The delta rule at the edges of chunks, tensors and float32. Small enough for a sanitizer."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from delta_reference import Batch, differentiate, noise_like, rounded
from forests import assert_same_bits, in_each_dtype, on_each_device, star

import treefold

pytestmark = on_each_device

with_each_key_size = pytest.mark.parametrize("sizes", [(16, 72), (136, 8)], ids=str)


@pytest.fixture
def batch(device):
    return Batch(star(70, [66, 5]), device)


@with_each_key_size
@pytest.mark.parametrize("length", [1, 31, 33, 63, 64, 65, 129])
def test_runs_near_the_size_of_a_chunk(device, length, sizes):
    batch = Batch([*star(length, [length, 7]), (-1, 9)], device)
    batch.check(batch.inputs(sizes=sizes))


@pytest.mark.parametrize("sizes", [(1, 1), (3, 250), (255, 5)], ids=str)
def test_odd_sizes(batch, sizes):
    inputs = batch.inputs(sizes=sizes)
    inputs["k"] /= 4  # keys of size 1 are all parallel, which is test_nearly_equal_keys' subject
    batch.check(inputs)


def test_a_sequence_that_is_a_prefix_of_another(device):
    forest = treefold.pack([[1] * 40, [1] * 40 + [2] * 30, [1] * 9]).forest.to(device)
    batch = Batch([(-1, 70)], device)
    batch.check(batch.inputs(), partial(treefold.delta_rule, forest=forest))


def test_no_tokens(device):
    batch = Batch([], device)
    inputs = batch.placed(batch.inputs(sizes=(20, 12)))
    results = differentiate(partial(treefold.delta_rule, forest=batch.forest), inputs)
    assert_same_bits(results, {"out": inputs["v"], **inputs})


@pytest.mark.parametrize("correct", [True, False])
@pytest.mark.parametrize("sudden", [-90, -math.inf])
def test_sudden_decays_among_tiny_ones(batch, sudden, correct):
    """At both ends of a run and of a chunk, and several in a row."""
    inputs = batch.inputs()
    inputs["g"] /= 64
    inputs["g"][[0, 10, 11, 12, 13, 63, 69], 0] = sudden
    inputs["g"][[5, 64, 70, 100, 101, 135, 138], 1] = sudden
    batch.check(inputs, correct=correct)


@pytest.mark.parametrize("beta", [0, 2])
def test_the_ends_of_betas_range(batch, beta):
    inputs = batch.inputs(normalize=True)
    inputs["beta"][:, 0] = beta
    inputs["beta"][::3, 1] = beta
    batch.check(inputs, normalize=True)


def test_nearly_equal_keys(batch):
    """Each token then corrects all those before it, and the triangular system is full."""
    inputs = batch.inputs(sizes=(64, 24), normalize=True)
    inputs["k"] = rounded(inputs["k"][0] + inputs["k"] / 10)
    batch.check(inputs, normalize=True)


def test_queries_and_keys_of_zeros(batch):
    inputs = batch.inputs(normalize=True)
    inputs["q"][3::16] = inputs["k"][::16] = 0
    batch.check(inputs, normalize=True)


@pytest.mark.parametrize("length", [2**-8, 2**8])
def test_short_and_long_vectors(batch, length):
    inputs = batch.inputs(normalize=True)
    for name in "qk":
        inputs[name] = rounded(inputs[name] * length)
    batch.check(inputs, normalize=True)


@with_each_key_size
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.usefixtures("deterministic")
def test_nan_does_not_reach_a_sibling(device, dtype, sizes):
    batch = Batch(star(20, [5, 6, 7]), device)
    inputs = batch.placed(batch.inputs(sizes=sizes, normalize=True), dtype)
    function = partial(batch.delta_rule, normalize=True)
    expected = differentiate(function, inputs)
    d_out = noise_like(inputs["v"])
    for tensor in *inputs.values(), d_out:
        tensor[25:31] = math.nan
    results = differentiate(function, inputs, d_out)
    assert results["out"][25:31].isnan().all()
    assert_same_bits(results["out"][:20], expected["out"][:20])
    for sibling in slice(20, 25), slice(31, 38):
        assert_same_bits(
            *({name: x[sibling] for name, x in r.items()} for r in (results, expected))
        )


def among_nans(tensor):
    """A view with NaN before, after and, if it has rows, between them; the rows stay aligned."""
    if tensor.ndim == 2:
        return F.pad(tensor, (0, 0, 64, 64), value=math.nan)[64:-64]
    return F.pad(tensor, (8, 8, 1, 1, 64, 64), value=math.nan)[64:-64, 1:-1, 8:-8]


LAYOUTS = {
    "among NaNs": among_nans,
    "heads first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "tokens last": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    "not aligned": lambda x: F.pad(x, (1, 2))[..., 1:-2],
}


@in_each_dtype
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.usefixtures("deterministic")
def test_any_strides(batch, dtype, layout):
    inputs = batch.placed(batch.inputs(heads=(2, 4), normalize=True), dtype)
    function = partial(batch.delta_rule, normalize=True)
    views = {name: layout(tensor) for name, tensor in inputs.items()}
    results = differentiate(function, views, layout(noise_like(inputs["v"])))
    assert_same_bits(results, differentiate(function, inputs))


@pytest.mark.usefixtures("deterministic")
def test_strides_of_zero(batch):
    """As from `expand`, and in the gradient of `out.sum()`."""
    inputs = batch.placed(batch.inputs(heads=(2, 2)))
    views = {name: tensor[:, :1].expand_as(tensor) for name, tensor in inputs.items()}
    ones = inputs["v"].new_ones(()).expand_as(inputs["v"])
    dense = {name: tensor.contiguous() for name, tensor in views.items()}
    assert_same_bits(
        differentiate(batch.delta_rule, views, ones),
        differentiate(batch.delta_rule, dense, ones.contiguous()),
    )
