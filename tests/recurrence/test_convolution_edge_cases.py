"""Odd forests, odd layouts and odd numbers."""

import pytest
import torch
import torch.nn.functional as F
from convolution_reference import Runs, assert_rounded, differentiate
from forests import assert_same_bits, in_each_dtype, on_each_device, star

from treefold.recurrence import _convolution_ops

pytestmark = on_each_device

FORESTS = {
    "one token": [(-1, 1)],
    "roots of one token": [(-1, 1)] * 50,
    "a deep chain": [(parent, 1) for parent in range(-1, 999)],
    "a comb": [(-1, 1), *((tooth, 1) for tooth in range(0, 200, 2) for _ in range(2))],
    "many children": star(1, [1] * 4096),
    "every length": star(9, range(1, 36)),
}


@pytest.mark.parametrize("width", [4, 8])
@pytest.mark.parametrize("name", FORESTS)
def test_forests(device, name, width):
    runs = Runs(FORESTS[name], device)
    runs.check(runs.inputs(torch.bfloat16, channels=8, width=width))


@pytest.mark.parametrize(("shape", "channels"), [([], 8), (star(3, [2, 2]), 0)])
def test_nothing_to_convolve(device, shape, channels):
    runs = Runs(shape, device)
    inputs = runs.inputs(channels=channels)
    zeros = {name: torch.zeros_like(tensor) for name, tensor in inputs.items()}
    assert_same_bits(differentiate(runs.convolve(), inputs), zeros | {"out": zeros["x"]})


@in_each_dtype
@pytest.mark.parametrize("channels", [1, 4, 33, 129, 516, 1032])
def test_channels(device, dtype, channels):
    runs = Runs(star(37, [2, 20]), device)
    runs.check(runs.inputs(dtype, channels))


@in_each_dtype
@pytest.mark.parametrize(("left", "right"), [(8, 16), (4, 4), (1, 7), (0, 3)])
def test_slices_of_wider_tensors(device, dtype, left, right):
    runs = Runs(star(37, [2, 20]), device)
    x, *others = runs.inputs(dtype, channels=16).values()
    d_out, others = x.flip(0), [*others, None, runs.table(), None, "silu"]

    def sliced(tensor):
        return F.pad(tensor, (left, right), value=torch.nan)[:, left:-right]

    def both_passes(x, d_out):
        out, _ = _convolution_ops.forward(x, *others)
        return [out, *_convolution_ops.backward(d_out, None, x, *others)]

    expected = both_passes(x, d_out)
    torch.testing.assert_close(both_passes(sliced(x), d_out), expected)
    torch.testing.assert_close(both_passes(x, sliced(d_out)), expected)


def test_transposed_and_repeated_tensors(device):
    runs = Runs(star(37, [2, 20]), device)
    inputs = runs.inputs()
    runs.check({name: tensor.t().contiguous().t() for name, tensor in inputs.items()})
    runs.check(inputs | {"x": inputs["x"][:1].expand(runs.tokens, -1)})


@pytest.mark.parametrize("width", [3, 4, 6])
def test_nan_reaches_only_the_tokens_that_see_it(device, width):
    runs = Runs(star(5, [20, 20, 20]), device)
    inputs = runs.inputs(torch.bfloat16, width=width)
    clean = differentiate(runs.convolve(), inputs)
    inputs["x"][[14, 24]] = torch.nan  # in the middle of the first response, and at its end
    results = differentiate(runs.convolve(), inputs)
    clean["out"][[*range(14, 14 + width), 24]] = torch.nan
    clean["x"][[*range(15 - width, 14 + width), *range(25 - width, 25)]] = torch.nan
    for name in "out", "x":
        torch.testing.assert_close(results[name], clean[name], rtol=0, atol=0, equal_nan=True)


def test_silu_far_from_zero(device):
    x = torch.tensor([[-1e30, -200, -88, -20, -8, 20, 200, 1e30]], device=device)
    results = differentiate(Runs([(-1, 1)], device).convolve(), {"x": x, "weight": x.T**0})
    expected = differentiate(F.silu, {"input": x.double()})
    torch.testing.assert_close(results["out"].double(), expected["out"], rtol=1e-5, atol=1e-30)
    torch.testing.assert_close(results["x"].double(), expected["input"], rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("width", [1, 4, 8])
def test_leaving_reaches_back_into_entering(device, width):
    runs = Runs([(-1, 9), (0, 1), (1, 12), (1, 1), (-1, 2)], device)
    inputs = runs.inputs(channels=8, width=width)
    x, weight = inputs["x"][9:], inputs["weight"]
    tensors = {"x": x, "entering": inputs["x"][None, 10 - width : 9]}
    exits = torch.tensor([0, 2, 3, 12, 13, 15], dtype=torch.int32)
    paths = [[0], range(3), range(4), range(13), [0, 13]]

    def leaving(x, entering):
        return _convolution_ops.run(x, weight, None, entering, runs.table(9), exits, "silu")[1]

    def plain(x, entering):
        rows = [torch.cat([entering[0], x[list(path)]]) for path in paths]
        rows.append(torch.cat([0 * entering[0], x[14:]]))
        return torch.stack([row[len(row) - width + 1 :] for row in rows])

    assert_rounded(differentiate(leaving, tensors), differentiate(plain, tensors))
