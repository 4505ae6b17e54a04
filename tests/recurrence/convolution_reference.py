"""The convolution as conv1d on each path, in float64, and how to compare with it."""

from functools import partial

import torch
import torch.nn.functional as F
from forests import Layout

import treefold


class Runs(Layout):
    def paths(self):
        """For each run, the tokens from its root to its end."""
        paths, begin = [], 0
        for parent, length in self.runs:
            paths.append([*(paths[parent] if parent >= 0 else []), *range(begin, begin + length)])
            begin += length
        return paths

    def inputs(self, dtype=torch.float32, channels=24, width=4):
        generator = torch.Generator().manual_seed(0)
        shapes = {"x": (self.tokens, channels), "weight": (channels, width), "bias": (channels,)}
        return {
            name: torch.randn(shape, generator=generator).to(self.device, dtype)
            for name, shape in shapes.items()
        }

    def convolve(self, activation="silu"):
        return partial(treefold.convolve, forest=self.forest, activation=activation)

    def plain(self, x, weight, bias=None, activation="silu"):
        """All paths lie in one row, each after zeros, and cut to the part that its run can see."""
        reach, row, own = weight.shape[1] - 1, [], []
        for path, (_, length) in zip(self.paths(), self.runs, strict=True):
            row += [self.tokens] * reach + path[-length - reach :]
            own += range(len(row) - length - reach, len(row) - reach)
        row = F.pad(x, (0, 0, 0, 1))[row]
        out = F.conv1d(row.T, weight[:, None], bias, groups=len(weight)).T[own]
        return F.silu(out) if activation else out

    def check(self, inputs, activation="silu"):
        results = differentiate(self.convolve(activation), inputs)
        exact = {name: tensor.cpu().double() for name, tensor in inputs.items()}
        expected = differentiate(partial(self.plain, activation=activation), exact)
        assert results["out"].dtype == inputs["x"].dtype
        assert_rounded(results, expected)


def differentiate(function, inputs):
    """The output and each input's gradient, by name."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    out = function(**leaves)
    # Exact in every dtype. Mostly positive, or the bias's gradient could cancel to nearly nothing.
    d_out = torch.randint(-32, 97, out.shape, generator=torch.Generator().manual_seed(1)) / 64
    gradients = torch.autograd.grad(out, list(leaves.values()), d_out.to(out))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_rounded(results, expected):
    """Each number is rounded once to its dtype, after sums in float32."""
    for name, result in results.items():
        exact = expected[name].cpu().double()
        torch.testing.assert_close(
            result.cpu().double(),
            exact,
            rtol=torch.finfo(result.dtype).eps / 2,
            atol=4e-6 * float(exact.abs().max()) if exact.numel() else 0,
            msg=lambda message, name=name: f"{name}: {message}",
        )
