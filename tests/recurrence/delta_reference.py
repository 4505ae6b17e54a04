"""The delta rule token by token, in float64, and how to compare with it."""

from collections import defaultdict
from functools import partial
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from forests import Layout

from treefold.recurrence import _delta_ops, _plans

# Of the output and of each gradient: the error's norm over the norm of the exact result.
BOUNDS = {torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}


def rounded(tensor):
    """To numbers that every dtype holds exactly, so that one reference serves them all."""
    return tensor.half().bfloat16().float()


class Batch(Layout):
    def inputs(self, heads=(1, 2), sizes=(16, 24), normalize=False):
        """In float32, on the CPU. `heads` and `sizes` are those of the keys and of the values."""
        generator = torch.Generator().manual_seed(0)
        q, k = torch.randn(2, self.tokens, heads[0], sizes[0], generator=generator)
        v = torch.randn(self.tokens, heads[1], sizes[1], generator=generator)
        g, beta = torch.rand(2, self.tokens, heads[1], generator=generator)
        inputs = {
            "q": q,
            "k": k if normalize else F.normalize(k, dim=-1),  # longer keys make states explode
            "v": v,
            "g": -g * torch.logspace(-2, 0, heads[1]),
            "beta": beta,
        }
        return {name: rounded(tensor) for name, tensor in inputs.items()}

    def placed(self, inputs, dtype=torch.bfloat16):
        return {
            name: tensor.to(self.device, dtype if name in ("q", "k", "v") else None)
            for name, tensor in inputs.items()
        }

    def delta_rule(self, q, k, v, g, beta, scale=None, normalize=False, correct=True):
        table = self.forest._table
        return _delta_ops.run(q, k, v, g, beta, None, table, None, scale, normalize, correct)[0]

    def levels(self):
        """For each position, its tokens: {token: its parent, or None}."""
        levels, ends, token = defaultdict(dict), [], 0
        for parent, length in self.runs:
            before, first = (None, 0) if parent < 0 else ends[parent]
            for position in range(first, first + length):
                levels[position][token] = before
                before, token = token, token + 1
            ends.append((before, first + length))
        return list(levels.values())

    def plain(self, q, k, v, g, beta, scale=None, normalize=False, correct=True):
        """Each step takes one token of every path. Vectors are rows."""
        if normalize:
            q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        q = q * (scale or q.shape[2] ** -0.5)
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
        levels = self.levels()
        order = torch.tensor([token for level in levels for token in level])
        columns = [
            x[order, :, None].split([len(level) for level in levels])
            for x in (q, k, v, g.exp()[..., None], beta[..., None])
        ]
        states, rows, outs = v.new_zeros(1, v.shape[1], k.shape[2], v.shape[2]), {None: 0}, []
        for level, q, k, v, decay, beta in zip(levels, *columns, strict=True):
            parents = [rows[parent] for parent in level.values()]
            states = decay * (states if parents == list(range(len(states))) else states[parents])
            error = v - k @ states if correct else v
            states = states + (beta * k).mT @ error
            outs.append(q @ states)
            rows = {token: row for row, token in enumerate(level)}
        return torch.cat(outs)[order.argsort(), :, 0]

    def check(self, inputs, function=None, **options):
        """Asserts that, in each dtype, the output and all gradients are within their bound."""
        exact = {name: tensor.double() for name, tensor in inputs.items()}
        expected = differentiate(partial(self.plain, **options), exact)
        too_large = {}
        for dtype, bound in BOUNDS.items():
            placed = self.placed(inputs, dtype)
            results = differentiate(partial(function or self.delta_rule, **options), placed)
            assert results["out"].dtype == dtype
            errors = {name: relative_error(x, expected[name]) for name, x in results.items()}
            over = {name: error for name, error in errors.items() if not error <= bound}
            if over and results["out"].is_cuda and dtype != torch.float32:
                # Tensor cores take rounded operands. Where the inputs magnify that, the rule is
                # attention's: at most twice the error of the plain form in the same dtype.
                narrow = {name: tensor.to(dtype) for name, tensor in inputs.items()}
                for name, plain in differentiate(partial(self.plain, **options), narrow).items():
                    if errors[name] <= 2 * relative_error(plain, expected[name]):
                        over.pop(name, None)
            too_large |= {f"{name} in {dtype}": f"{error:.2e}" for name, error in over.items()}
        assert not too_large, str(too_large)


def in_pieces(batch, cuts, q, k, v, g, beta, correct):
    """Each piece is some runs, with all runs before them as its context."""
    begins = [0, *accumulate(length for _, length in batch.runs)]
    pieces = list(pairwise([0, *cuts, len(batch.runs)]))
    tables = [Batch(batch.runs[:last], "cpu").table(begins[first]) for first, last in pieces]
    wanted = {token for table in tables for token in _plans.entries(table)}
    wanted |= set(range(5, batch.tokens, 90))  # these cut runs, and nothing reads their states
    states, outs = {}, []
    for (first, last), table in zip(pieces, tables, strict=True):
        begin, end = begins[first], begins[last]
        entering = [states[token] for token in _plans.entries(table)]
        exits = sorted(token for token in wanted if begin <= token < end)
        out, leaving, _ = _delta_ops.run(
            *(x[begin:end] for x in (q, k, v, g, beta)),
            torch.stack(entering) if entering else None,
            table,
            torch.tensor(exits, dtype=torch.int32) - begin,
            *(None, False, correct),
        )
        states |= zip(exits, leaving, strict=True)
        outs.append(out)
    return torch.cat(outs)


def relative_error(result, exact):
    assert result.shape == exact.shape
    result, exact = result.cpu().double(), exact.cpu().double()
    return float((result - exact).norm() / exact.norm().clamp(min=1e-300))


def noise_like(tensor):
    return rounded(torch.randn(tensor.shape, generator=torch.Generator().manual_seed(1))).to(tensor)


def differentiate(function, inputs, d_out=None):
    """The output and each input's gradient, by name."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    out = function(**leaves)
    d_out = noise_like(out) if d_out is None else d_out
    gradients = torch.autograd.grad(out, list(leaves.values()), d_out)
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}
