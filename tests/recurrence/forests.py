"""What the tests of both recurrences share."""

import random

import pytest
import torch

import treefold

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
in_each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=lambda dtype: str(dtype)[6:]
)


class Layout:
    """A forest, from its runs in depth-first order: (index of the parent or -1, length)."""

    def __init__(self, runs, device):
        self.runs, self.device = runs, device
        self.tokens = sum(length for _, length in runs)
        self.forest = treefold.Forest(self.table(), device)

    def table(self, context=0):
        numbers = [self.tokens, context, *(number for run in self.runs for number in run)]
        return torch.tensor(numbers, dtype=torch.int32)


def star(prompt, responses):
    return [(-1, prompt), *((0, length) for length in responses)]


def random_runs(seed, count=25):
    """Mostly shorter than a filter, and some longer than a span or a chunk."""
    rng, runs, path = random.Random(seed), [], []
    for index in range(count):
        del path[max(0, len(path) - rng.choice([0, 0, 1, 1, 2, 5])) :]
        runs.append((path[-1] if path else -1, rng.randint(1, rng.choice([2, 2, 12, 12, 150]))))
        path.append(index)
    return runs


def assert_same_bits(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
