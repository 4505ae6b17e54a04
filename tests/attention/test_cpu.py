"""What is particular to the CPU kernel: instruction sets, threads, conversions, any head size."""

import pytest
import torch
from attention_reference import (
    Batch,
    assert_same_bits,
    differentiate,
    group,
    in_each_dtype,
    random_sequences,
)

import treefold
from treefold import _core
from treefold._operators import cpu


@pytest.fixture(params=_core.instruction_sets(), ids=lambda chosen: chosen.name)
def each_instruction_set(request, monkeypatch):
    monkeypatch.setattr(cpu, "INSTRUCTION_SET", request.param)


@pytest.mark.usefixtures("each_instruction_set")
@in_each_dtype
@pytest.mark.parametrize(("size", "value_size"), [(1, 1), (4, 4), (16, 7), (33, 17), (255, 130)])
def test_any_head_size(dtype, size, value_size):
    batch = Batch(random_sequences(size, tokens=200), "cpu")
    batch.check(batch.inputs(dtype, size=size, value_size=value_size))


@pytest.mark.usefixtures("each_instruction_set")
@in_each_dtype
def test_every_option(dtype):
    batch = Batch(group(100, [1, 50, 17]), "cpu")
    batch.check(batch.inputs(dtype, heads=(16, 4), size=24, sinks=True), window=70, softcap=3.0)


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_number_is_read_and_rounded_as_pytorch_does(dtype):
    """With equal logits a second token averages two values: here, each number and a neighbour."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    pairs = torch.cat([torch.stack([bits, bits + step]) for step in range(4)], 1)
    v = pairs.to(torch.int16).view(dtype).view(2, -1, 256)
    zeros = torch.zeros_like(v)
    out = treefold.attention(zeros, zeros, v, treefold.pack([[1, 2]]).forest)
    expected = (v.float().sum(0) / 2).to(dtype)
    torch.testing.assert_close(out[1], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("each_instruction_set")
def test_a_gradient_too_large_for_float16_is_infinite():
    """Loss scaling relies on it."""
    batch = Batch([[1]], "cpu")
    inputs = batch.inputs(torch.float16, heads=(2, 1), size=2)
    d_out = torch.tensor([[[60_000, -60_000]] * 2], dtype=torch.float16)
    dv = differentiate(batch.attention(), inputs, d_out)["v"]
    assert dv.flatten().tolist() == [torch.inf, -torch.inf]


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_a_key_that_is_nan_spoils_the_queries_that_see_it(softcap):
    batch = Batch(group(10, [10, 10]), "cpu")
    inputs = batch.inputs(torch.float32)
    inputs["k"][15] = torch.nan
    out = batch.attention(softcap=softcap)(**inputs)
    assert torch.equal(out.isnan(), batch.visible()[:, 15, None, None].expand_as(out))


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize("heads", [(2, 1), (5, 5)], ids=str)
def test_the_number_of_threads_changes_no_bit(heads, window, monkeypatch):
    batch = Batch(group(400, [350] * 6), "cpu")
    inputs = batch.inputs(torch.float32, heads=heads, size=16)

    def with_threads(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return differentiate(batch.attention(window=window), inputs)

    alone = with_threads(1)
    for threads in 2, 3, 16:
        assert_same_bits(with_threads(threads), alone)
