"""Checks that several ops make. Each error starts with the argument's name."""

import torch
from torch import Tensor

from treefold._operators.tensors import DTYPES

# Kernels multiply and divide by these factors in float32.
_SMALLEST_FACTOR, _LARGEST_FACTOR = 1e-30, 1e30


def check_integers(name: str, tensor: Tensor) -> None:
    """For a table, or another list that the host reads."""
    if not (tensor.dtype == torch.int32 and tensor.is_cpu and tensor.ndim == 1):
        raise TypeError(f"{name}: must be a flat int32 CPU tensor")
    if tensor.stride(0) != 1 and tensor.shape[0] > 1:
        raise ValueError(f"{name}: must be contiguous")


def check_devices(first_name: str, first: Tensor, /, **others: Tensor | None) -> None:
    device = first.device
    for name, tensor in others.items():
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name}: is on {tensor.device}, but {first_name} is on {device}")


def check_kernel_dtype(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name}: must be float32, bfloat16 or float16, not {tensor.dtype}")


def check_floating(name: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point():
        raise TypeError(f"{name}: must be floating point, not {tensor.dtype}")


def check_dtype(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype != dtype:
        raise TypeError(f"{name}: must be {dtype} to go with the other tensors, not {tensor.dtype}")


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name}: must have shape {list(shape)}, not {list(tensor.shape)}")


def check_exactly(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    check_dtype(name, tensor, dtype)
    check_shape(name, tensor, shape)


def check_tokens(name: str, tensor: Tensor, tokens: int) -> None:
    if tensor.shape[0] != tokens:
        raise ValueError(f"{name}: has {tensor.shape[0]} tokens, but the forest has {tokens}")


def check_three_axes(name: str, tensor: Tensor) -> None:
    if tensor.ndim != 3:
        raise ValueError(
            f"{name}: must have shape [tokens, heads, head size], not {list(tensor.shape)}"
        )


def check_heads(name: str, tensor: Tensor, largest: int) -> None:
    """`tensor` has three axes."""
    _, heads, size = tensor.shape
    if heads == 0:
        raise ValueError(f"{name}: must have at least one head")
    if not 1 <= size <= largest:
        raise ValueError(f"{name}: the head size must be from 1 to {largest}, not {size}")


def check_factor(name: str, value: float | None) -> None:
    if value is not None and not _SMALLEST_FACTOR <= value <= _LARGEST_FACTOR:
        raise ValueError(
            f"{name}: must be positive and finite, from {_SMALLEST_FACTOR} to {_LARGEST_FACTOR}, "
            f"not {value}"
        )
