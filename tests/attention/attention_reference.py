"""Attention as plain mathematics, worked out from the sequences alone, and how to compare with it.

The tolerance: in the output and in each gradient, the error against float64 is at most twice that
of the same plain mathematics in the tensors' own dtype.
"""

import math
import random
from functools import partial

import pytest
import torch

import treefold

DTYPES = [torch.float32, torch.bfloat16, torch.float16]

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
in_each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])


class Batch:
    """Sequences, with treefold's forest for them and an independent account of who sees whom."""

    def __init__(self, sequences, device):
        self.device = device
        self.forest = treefold.pack(sequences).forest.to(device)
        trie = {}
        for sequence in sequences:
            node = trie
            for token in sequence:
                node = node.setdefault(token, {})
        parents, positions = [], []
        stack = [(child, None) for child in reversed(trie.values())]
        while stack:
            node, parent = stack.pop()
            stack += [(child, len(parents)) for child in reversed(node.values())]
            parents.append(parent)
            positions.append(0 if parent is None else positions[parent] + 1)

        self.tokens = len(parents)
        ancestors = torch.eye(self.tokens, dtype=torch.bool).numpy()
        for token, parent in enumerate(parents):
            if parent is not None:
                ancestors[token] |= ancestors[parent]
        self.ancestors = torch.from_numpy(ancestors).to(device)
        self.positions = torch.tensor(positions, dtype=torch.int32, device=device)

    def visible(self, window=None):
        if window is None:
            return self.ancestors
        return self.ancestors & (self.positions[:, None] - self.positions < window)

    def inputs(self, dtype, heads=(4, 2), size=64, value_size=None, sinks=False, seed=0):
        """q, k, v and perhaps sinks, by name."""
        generator = torch.Generator(self.device).manual_seed(seed)
        shapes = {
            "q": (self.tokens, heads[0], size),
            "k": (self.tokens, heads[1], size),
            "v": (self.tokens, heads[1], value_size or size),
        } | ({"sinks": (heads[0],)} if sinks else {})
        return {
            name: torch.randn(shape, generator=generator, device=self.device).to(dtype)
            for name, shape in shapes.items()
        }

    def check(self, inputs, *, window=None, deterministic=False, **options):
        """Asserts that treefold.attention is within the tolerance."""
        check(
            self.attention(window=window, deterministic=deterministic, **options),
            partial(plain_attention, visible=self.visible(window), **options),
            inputs,
        )

    def attention(self, **options):
        return partial(treefold.attention, forest=self.forest, **options)


def sequences_of(runs):
    """The sequences that end at each run. A run is (index of an earlier run or None, length)."""
    paths = []
    for index, (parent, length) in enumerate(runs):
        paths.append(([] if parent is None else paths[parent]) + [index] * length)
    return paths


def group(prompt, responses):
    return sequences_of([(None, prompt)] + [(0, length) for length in responses])


def random_sequences(seed, tokens=600):
    """A forest with runs that are tiny, near a tile's size, or anything up to a few tiles."""
    rng = random.Random(seed)
    runs = []
    while sum(length for _, length in runs) < tokens:
        anywhere = rng.randrange(len(runs)) if runs else None
        parent = rng.choices([None, anywhere, len(runs) - 1], [1, 6, 3])[0] if runs else None
        lengths = [
            rng.randint(1, 5),
            rng.choice([64, 128]) + rng.randint(-1, 1),
            rng.randint(1, 300),
        ]
        runs.append((parent, rng.choices(lengths, [6, 1, 2])[0]))
    return sequences_of(runs)


def plain_attention(q, k, v, visible, scale=None, softcap=None, sinks=None):
    repeats = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
    logits = torch.einsum("qhd,khd->hqk", q, k) * (scale or 1 / math.sqrt(q.shape[2]))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits.masked_fill(~visible, -math.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.to(q.dtype)[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", logits.softmax(-1)[..., : len(k)], v)


def noise_like(tensor, seed):
    """Random numbers that every dtype holds exactly."""
    generator = torch.Generator(tensor.device).manual_seed(seed)
    noise = torch.randn(tensor.shape, generator=generator, device=tensor.device)
    return noise.half().bfloat16().to(tensor.dtype)


def differentiate(function, inputs, d_out=None, seed=1):
    """The output and each input's gradient, by name."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    out = function(**leaves)
    d_out = noise_like(out, seed) if d_out is None else d_out
    gradients = torch.autograd.grad(out, list(leaves.values()), d_out)
    return {"out": out.detach()} | dict(zip(leaves, gradients, strict=True))


def converted(inputs, dtype):
    return {name: tensor.to(dtype) for name, tensor in inputs.items()}


def check(function, plain_function, inputs):
    """Asserts that `function` is within the tolerance."""
    # The errors of a few numbers, such as the sinks' gradients, are luck: pool several gradients.
    fewest = min(tensor.numel() for tensor in inputs.values() if tensor.numel() > 0)
    seeds = range(1, 1 + math.ceil(48 / fewest))

    def pooled(function, inputs):
        draws = [differentiate(function, inputs, seed=seed) for seed in seeds]
        return {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]}

    plain = pooled(plain_function, inputs)
    exact = pooled(plain_function, converted(inputs, torch.float64))
    for name, result in pooled(function, inputs).items():
        assert (result.shape, result.dtype) == (plain[name].shape, plain[name].dtype), name
        error, plain_error = rms(result - exact[name]), rms(plain[name] - exact[name])
        assert math.isfinite(plain_error), name
        assert error <= 2 * plain_error, f"{name}: {error=:.3g}, {plain_error=:.3g}"


def rms(tensor):
    return tensor.double().norm().item() / math.sqrt(max(tensor.numel(), 1))


def assert_same_bits(results, expected):
    assert results.keys() == expected.keys()
    for name, result in results.items():
        assert torch.equal(result, expected[name]), name
