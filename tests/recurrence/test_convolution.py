"""The convolution's values, whole and in pieces."""

import random

import pytest
import torch
from convolution_reference import Runs, assert_rounded, differentiate
from forests import assert_same_bits, in_each_dtype, on_each_device, random_runs, star

import treefold
from treefold import _core
from treefold._operators import cpu
from treefold.recurrence import _convolution_ops, _plans


@on_each_device
@in_each_dtype
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("width", range(1, 9))
def test_each_width(device, dtype, activation, width):
    runs = Runs(random_runs(width), device)
    runs.check(runs.inputs(dtype, width=width), activation)


@on_each_device
@pytest.mark.parametrize("seed", range(30))
def test_random_forests(device, seed):
    rng = random.Random(seed)
    runs = Runs(random_runs(seed, rng.randint(1, 40)), device)
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    inputs = runs.inputs(dtype, rng.choice([8, 64, rng.randint(1, 100)]), rng.randint(1, 8))
    if rng.random() < 0.5:
        del inputs["bias"]
    runs.check(inputs, rng.choice([None, "silu"]))


@on_each_device
def test_packed_sequences_get_what_each_would_alone(device):
    sequences = torch.tensor([[1, 2, 3, 4, 5], [1, 2, 3, 6, 7], [1, 8, 9, 4, 5]])
    packed = treefold.pack(sequences).to(device)
    torch.manual_seed(0)
    embed = torch.nn.Embedding(10, 6, device=device, dtype=torch.float64)
    layer = torch.nn.Conv1d(6, 6, 4, groups=6, padding=3, device=device, dtype=torch.float64)
    x = embed(packed.input_ids).float()
    out = treefold.convolve(x, layer.weight[:, 0], packed.forest, bias=layer.bias)
    expected = layer(embed(sequences.to(device)).mT).mT[:, :5]
    torch.testing.assert_close(torch.stack(packed.unpack(out)), expected.float())


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16], ids=str)
def test_weights_keep_their_own_dtype(device, dtype):
    runs = Runs(star(40, [5, 9]), device)
    inputs = runs.inputs(dtype)
    runs.check(inputs | {"x": inputs["x"].bfloat16()})


@on_each_device
def test_every_call_gives_the_same_bits(device):
    runs = Runs(star(500, [300, 1, 2, 200]), device)
    inputs = runs.inputs(torch.bfloat16, channels=1024)
    runs.check(inputs)
    assert_same_bits(differentiate(runs.convolve(), inputs), differentiate(runs.convolve(), inputs))


@on_each_device
def test_tokens_beyond_32_bit_offsets(device):
    runs = Runs(star(1, [1, 1]), device)
    inputs = runs.inputs(torch.bfloat16)
    x = torch.empty_strided((3, 24), (2**30 + 8, 1), dtype=torch.bfloat16, device=device)
    runs.check(inputs | {"x": x.copy_(inputs["x"])})


@pytest.mark.gpu
def test_many_leaves_need_little_scratch_and_no_wait():
    runs = Runs(star(64, [2] * 4096), "cuda")
    x = torch.randn(runs.tokens, 8192, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(8192, 4, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = runs.convolve()(x, weight)
        torch.autograd.grad(out, x, out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before - 2 * x.nbytes < 32 * 2**20


@in_each_dtype
@pytest.mark.parametrize("instruction_set", _core.instruction_sets(), ids=lambda set: set.name)
def test_each_instruction_set_whatever_the_threads(monkeypatch, dtype, instruction_set):
    monkeypatch.setattr(cpu, "INSTRUCTION_SET", instruction_set)
    runs = Runs(star(700, [300] * 6), "cpu")
    inputs = runs.inputs(dtype, channels=270)
    runs.check(inputs)
    results = []
    for threads in 1, 3:
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(differentiate(runs.convolve(), inputs))
    assert_same_bits(*results)


def in_pieces(runs, cuts):
    """Convolves a piece at a time. Each cut is a number of runs, which become the context."""
    edges = [0, *(sum(length for _, length in runs.runs[:cut]) for cut in cuts), runs.tokens]
    tables = [
        Runs(runs.runs[:stop], "cpu").table(context)
        for stop, context in zip([*cuts, None], edges, strict=False)
    ]
    wanted = sorted({token for table in tables for token in _plans.entries(table)})

    def convolve(x, weight, bias):
        states, outs = {}, []
        for table, begin, end in zip(tables, edges, edges[1:], strict=False):
            entering = [states[token] for token in _plans.entries(table)]
            exits = [token for token in wanted if begin <= token < end]
            out, leaving = _convolution_ops.run(
                x[begin:end],
                weight,
                bias,
                torch.stack(entering) if entering else None,
                table,
                torch.tensor(exits, dtype=torch.int32) - begin,
                "silu",
            )
            states.update(zip(exits, leaving, strict=True))
            outs.append(out)
        return torch.cat(outs)

    return convolve


@on_each_device
@pytest.mark.parametrize("seed", range(16))
def test_a_forest_in_pieces_equals_the_whole(device, seed):
    rng = random.Random(seed)
    runs = Runs(random_runs(seed), device)
    inputs = runs.inputs(channels=rng.choice([7, 16]), width=1 + seed % 8)
    cuts = sorted(rng.sample(range(1, len(runs.runs)), rng.choice([1, 2, 12])))
    assert_rounded(
        differentiate(in_pieces(runs, cuts), inputs), differentiate(runs.convolve(), inputs)
    )
