"""The delta rule's output and gradients against float64, in every dtype."""

import random
from functools import partial

import pytest
import torch
from delta_reference import BOUNDS, Batch, differentiate, in_pieces, relative_error
from forests import assert_same_bits, on_each_device, random_runs, star

import treefold
from treefold.recurrence import _delta_ops

pytestmark = on_each_device

with_and_without_correction = pytest.mark.parametrize(
    "correct", [True, False], ids=["delta", "mamba"]
)


def test_a_small_example(device):
    """One token stores 4 under a key; its children halve that, and correct it to 6 or leave it."""
    forest = treefold.pack([[7, 1], [7, 2]]).forest.to(device)
    k = torch.ones(3, 1, 1, device=device)
    v = torch.tensor([4.0, 6, 6], device=device)[:, None, None]
    g = torch.tensor([[1], [0.5], [0.5]], device=device).log()
    beta = torch.tensor([[1.0], [1], [0]], device=device)
    out = treefold.delta_rule(k, k, v, g, beta, forest)
    assert out.flatten().tolist() == pytest.approx([4, 6, 2], rel=1e-5)


def test_the_public_function(device):
    batch = Batch(star(70, [20, 3]), device)
    function = partial(treefold.delta_rule, forest=batch.forest)
    batch.check(batch.inputs(normalize=True), function, scale=0.7, normalize=True)


@with_and_without_correction
@pytest.mark.parametrize("normalize", [False, True], ids=["raw", "normalized"])
@pytest.mark.parametrize("sizes", [(64, 32), (136, 16)], ids=str)
def test_options(device, sizes, normalize, correct):
    batch = Batch(star(100, [70, 9]), device)
    inputs = batch.inputs(sizes=sizes, normalize=normalize)
    batch.check(inputs, normalize=normalize, correct=correct)


@pytest.mark.parametrize("heads", [(1, 1), (3, 3), (2, 4), (2, 6), (1, 40)], ids=str)
def test_grouped_heads(device, heads):
    batch = Batch(star(70, [66, 5]), device)
    batch.check(batch.inputs(heads, sizes=(16, 72), normalize=True), normalize=True)


@pytest.mark.parametrize(
    "sizes",
    [
        (8, 20),
        (20, 8),
        (64, 96),
        (96, 64),
        (128, 128),
        (128, 256),
        (256, 64),
        (200, 136),
        (256, 256),
    ],
    ids=str,
)
def test_sizes(device, sizes):
    batch = Batch(star(66, [10, 3]), device)
    batch.check(batch.inputs(sizes=sizes, normalize=True), normalize=True)


def test_slow_decay_over_thousands_of_tokens(device):
    """Writes are faint, so the last tokens still read the first."""
    batch = Batch(star(3000, [40, 70]), device)
    inputs = batch.inputs()
    inputs["g"] = torch.tensor([-1e-4, 0]).repeat(batch.tokens, 1)
    inputs["beta"][100:] /= 1024
    batch.check(inputs)


def test_thousands_of_leaves(device):
    batch = Batch(star(70, [1, 3, 2, 1] * 1024), device)
    batch.check(batch.inputs(sizes=(8, 16)))


def test_a_chain_a_thousand_deep(device):
    """Every run has a leaf, which comes after the rest of the chain."""
    chain = [(run - 1, 1) for run in range(1000)]
    batch = Batch(chain + [(run, 1) for run in reversed(range(1000))], device)
    batch.check(batch.inputs(sizes=(8, 16)))


@pytest.mark.parametrize("seed", range(8))
def test_random_calls(device, seed):
    rng = random.Random(seed)
    batch = Batch(random_runs(seed, count=16), device)
    key_heads, normalize = rng.randint(1, 2), rng.random() < 0.5
    heads = key_heads, key_heads * rng.randint(1, 3)
    inputs = batch.inputs(heads, (rng.randint(4, 80), rng.randint(1, 80)), normalize)
    batch.check(inputs, scale=rng.uniform(0.1, 2), normalize=normalize, correct=seed % 4 != 0)


@with_and_without_correction
@pytest.mark.parametrize("sizes", [(20, 70), (136, 8)], ids=str)
def test_a_forest_in_pieces_equals_the_whole(device, sizes, correct):
    runs = [(-1, 70), (0, 9), (1, 66), (1, 3), (3, 2), (3, 20), (1, 1), (0, 30), (-1, 4), (8, 7)]
    batch = Batch(runs, device)
    batch.check(batch.inputs(sizes=sizes), partial(in_pieces, batch, [2, 5, 8]), correct=correct)


def test_a_leaving_state_is_the_one_that_its_token_reads(device):
    batch = Batch(star(70, [20, 3]), device)
    inputs = batch.placed(batch.inputs(heads=(2, 2)), torch.float32)
    exits = torch.tensor([0, 63, 64, 69, 75, 92], dtype=torch.int32)
    out, leaving, _ = _delta_ops.forward(
        *inputs.values(), None, batch.table(), exits, 1.0, False, True
    )
    read = torch.einsum("thvk,thk->thv", leaving.double(), inputs["q"][exits.tolist()].double())
    assert relative_error(out[exits.tolist()], read) <= BOUNDS[torch.float32]


@pytest.mark.usefixtures("deterministic")
def test_deterministic_mode_is_right(device):
    batch = Batch([(-1, 70), (0, 9), (1, 66), (1, 3), (0, 5), (0, 2)], device)
    batch.check(batch.inputs(heads=(2, 6), sizes=(20, 72)))


@pytest.mark.usefixtures("deterministic")
def test_deterministic_mode_gives_the_same_bits(device):
    """Many children add to each fork, and many heads and slices to each key."""
    batch = Batch(star(200, [3, 70, 1, 20] * 8), device)
    inputs = batch.placed(batch.inputs(heads=(2, 8), sizes=(64, 136)))
    first = differentiate(batch.delta_rule, inputs)
    for _ in range(3):
        assert_same_bits(differentiate(batch.delta_rule, inputs), first)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.usefixtures("deterministic")
def test_g_and_beta_in_any_float_dtype(device, dtype):
    batch = Batch(star(40, [20, 3]), device)
    inputs = batch.placed(batch.inputs())
    expected = differentiate(batch.delta_rule, inputs)
    for name in "g", "beta":
        inputs[name], expected[name] = inputs[name].to(dtype), expected[name].to(dtype)
    assert_same_bits(differentiate(batch.delta_rule, inputs), expected)
