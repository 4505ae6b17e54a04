"""What every back end takes: csrc/attention/attention.h, as torch tensors.

A back end is a module with `forward(call)` and `backward(call, gradients)`. By the time it is
called, everything is checked and allocated, and there is at least one query.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from treefold import _core
from treefold._operators.tensors import DTYPES, address, view

NO_WINDOW = 0


class Mask(NamedTuple):
    """What decides, beside the forest, which keys a query sees."""

    window: int  # less than the forest's tokens, or NO_WINDOW
    two_way: tuple[tuple[int, int], ...]


@dataclass(slots=True)
class Call:
    """Inputs have a contiguous last axis and any other strides; `out` and `lse` are contiguous."""

    forest: _core.Forest
    plans: dict[Any, Any]  # the back ends' own; lives as long as the forest's table
    mask: Mask
    deterministic: bool
    scale: float
    softcap: float  # 0 for none
    sinks: Tensor | None  # [heads], float32, contiguous
    q: Tensor  # [queries, heads, key size]
    k: Tensor  # [queries, key/value heads, key size]
    v: Tensor  # [queries, key/value heads, value size]
    context_k: Tensor | None  # None exactly when the forest has no context
    context_v: Tensor | None
    out: Tensor  # [queries, heads, value size]; written forward, read backward
    lse: Tensor  # likewise; [queries, heads], float32, in base 2

    def native(self) -> _core.Attention:
        """The same call as addresses, which are valid while this object lives."""
        _, heads, key_size = self.q.shape
        _, key_heads, value_size = self.v.shape
        return _core.Attention(
            DTYPES[self.q.dtype],
            (heads, key_heads, key_size, value_size),
            self.scale,
            self.softcap,
            address(self.sinks),
            view(self.q),
            (view(self.k), view(self.v), view(self.context_k), view(self.context_v)),
            view(self.out),
            address(self.lse),
        )


@dataclass(slots=True)
class Gradients:
    """The backward pass reads `out` and writes every element of the rest, which are contiguous."""

    out: Tensor  # contiguous or with rows aligned to 16 bytes; starts on such a boundary
    q: Tensor
    k: Tensor
    v: Tensor
    context_k: Tensor | None  # float32
    context_v: Tensor | None  # float32
    sinks: Tensor | None  # [queries, heads], float32: each query's share

    def native(self) -> _core.Gradients:
        """The same gradients as addresses, which are valid while this object lives."""
        return _core.Gradients(
            view(self.out),
            view(self.q),
            (view(self.k), view(self.v), view(self.context_k), view(self.context_v)),
            address(self.sinks),
        )
