"""Torch's tensors as the native code takes them: csrc/tensor.h."""

import torch
from torch import Tensor

from treefold import _core

DTYPES = {
    torch.float32: _core.DType.FLOAT32,
    torch.bfloat16: _core.DType.BFLOAT16,
    torch.float16: _core.DType.FLOAT16,
}

ALIGNMENT = 16  # bytes


def aligned(tensor: Tensor) -> Tensor:
    """The tensor itself if vector loads can read its rows, else a contiguous copy."""
    rows_aligned = tensor.is_contiguous() or (
        tensor.stride(-1) == 1
        and all(s > 0 and s * tensor.itemsize % ALIGNMENT == 0 for s in tensor.stride()[:-1])
    )
    if rows_aligned and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def view(tensor: Tensor | None) -> tuple[int, int, int]:
    """The address, token stride and head stride of a [tokens, heads, size] tensor."""
    if tensor is None:
        return 0, 0, 0
    token_stride, head_stride, _ = tensor.stride()
    return tensor.data_ptr(), token_stride, head_stride


def given(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]
