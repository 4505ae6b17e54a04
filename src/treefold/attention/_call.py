"""What every back end takes: csrc/attention/attention.h, as torch tensors.

A back end is a module with `forward(call)` and `backward(call, gradients)`. By the time it is
called, everything is checked and allocated, and there is at least one query.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treefold import _core

DTYPES = {
    torch.float32: _core.DType.FLOAT32,
    torch.bfloat16: _core.DType.BFLOAT16,
    torch.float16: _core.DType.FLOAT16,
}
NO_WINDOW = 0

_ALIGNMENT = 16  # bytes


@dataclass(slots=True)
class Call:
    """Inputs have a contiguous last axis and any other strides; `out` and `lse` are contiguous."""

    forest: _core.Forest
    plans: dict[Any, Any]  # the back ends' own; lives as long as the forest's table
    window: int  # less than the forest's tokens, or NO_WINDOW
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
            _address(self.sinks),
            _view(self.q),
            (_view(self.k), _view(self.v), _view(self.context_k), _view(self.context_v)),
            _view(self.out),
            _address(self.lse),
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
            _view(self.out),
            _view(self.q),
            (_view(self.k), _view(self.v), _view(self.context_k), _view(self.context_v)),
            _address(self.sinks),
        )


def aligned(tensor: Tensor) -> Tensor:
    """The tensor itself if vector loads can read its rows, else a contiguous copy."""
    *outer, last = tensor.stride()
    rows_aligned = tensor.is_contiguous() or (
        last == 1 and all(s > 0 and s * tensor.itemsize % _ALIGNMENT == 0 for s in outer)
    )
    if rows_aligned and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _view(tensor: Tensor | None) -> tuple[int, int, int]:
    if tensor is None:
        return 0, 0, 0
    token_stride, head_stride, _ = tensor.stride()
    return tensor.data_ptr(), token_stride, head_stride
