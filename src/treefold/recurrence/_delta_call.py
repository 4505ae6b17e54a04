"""What every back end of the delta rule takes: csrc/recurrence/delta_rule.h, as torch tensors.

A back end is a module with `forward(call)` and `backward(call, gradients)`. By the time it is
called, everything is checked and allocated, and there is at least one token.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from treefold import _core
from treefold._operators.tensors import DTYPES, view


@dataclass(slots=True)
class Call:
    """`q`, `k` and `v` have passed `aligned`; all others but `g` and `beta` are contiguous.

    On a GPU the key size and the value size are multiples of 8.
    """

    stretches: _core.Stretches
    plans: dict[Any, Any]  # the back ends' own; lives as long as `stretches`
    deterministic: bool
    scale: float
    normalize: bool
    correct: bool
    q: Tensor  # [tokens, key heads, key size]
    k: Tensor  # likewise
    v: Tensor  # [tokens, heads, value size]
    g: Tensor  # [tokens, heads]
    beta: Tensor  # likewise
    forks: Tensor  # [forks, heads, value size, key size], float32; the entries are filled in
    saved: Tensor  # [tokens, heads, bytes]; written forward, read backward
    out: Tensor | None = None  # like `v`; only the forward pass has it

    def native(self, reads_gates: bool = True) -> _core.DeltaRule:
        """The same call as addresses, which are valid while this object lives."""
        if reads_gates:
            self.g, self.beta = self.g.float().contiguous(), self.beta.float().contiguous()
        _, key_heads, key_size = self.q.shape
        _, heads, value_size = self.v.shape
        return _core.DeltaRule(
            DTYPES[self.q.dtype],
            (heads, key_heads, key_size, value_size),
            self.scale,
            self.normalize,
            self.correct,
            (view(self.q), view(self.k), view(self.v), view(self.out)),
            self.g.data_ptr(),
            self.beta.data_ptr(),
            self.forks.data_ptr(),
            self.saved.data_ptr(),
        )


@dataclass(slots=True)
class Gradients:
    """The backward pass reads `out`, adds to `forks`, and writes every element of the rest."""

    out: Tensor  # has passed `aligned`; the rest are contiguous
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor  # float32
    beta: Tensor  # float32
    forks: Tensor  # the exits' gradients, and zero elsewhere

    def native(self) -> _core.DeltaGradients:
        """The same gradients as addresses, which are valid while this object lives."""
        return _core.DeltaGradients(
            (view(self.q), view(self.k), view(self.v), view(self.out)),
            self.g.data_ptr(),
            self.beta.data_ptr(),
            self.forks.data_ptr(),
        )
