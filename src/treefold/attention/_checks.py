"""What only attention's kernels take for granted about its arguments."""

import torch
from torch import Tensor

from treefold._operators.checks import (
    check_dtype,
    check_exactly,
    check_floating,
    check_heads,
    check_kernel_dtype,
    check_shape,
    check_three_axes,
)

_MAX_HEAD_SIZE = 512


def check_queries(q: Tensor) -> None:
    check_kernel_dtype("q", q)
    _check_axes("q", q)
    check_heads("q", q, _MAX_HEAD_SIZE)


def check_keys_values(q: Tensor, k: Tensor, v: Tensor, names: tuple[str, str] = ("k", "v")) -> None:
    k_name, v_name = names
    for name, tensor in (k_name, k), (v_name, v):
        check_dtype(name, tensor, q.dtype)
        _check_axes(name, tensor)
    (tokens, heads, size), (k_tokens, k_heads, k_size) = q.shape, k.shape
    v_tokens, v_heads, v_size = v.shape
    if k_tokens != tokens:
        raise ValueError(f"{k_name}: has {k_tokens} tokens, but q has {tokens}")
    if k_heads == 0 or heads % k_heads != 0:
        raise ValueError(f"{k_name}: has {k_heads} heads, which do not divide the {heads} of q")
    if k_size != size:
        raise ValueError(f"{k_name}: has head size {k_size}, but q has {size}")
    if v_tokens != tokens or v_heads != k_heads:
        raise ValueError(
            f"{v_name}: has {v_tokens} tokens and {v_heads} heads, "
            f"but {k_name} has {tokens} and {k_heads}"
        )
    if not 1 <= v_size <= size:
        raise ValueError(f"{v_name}: the head size must be from 1 to q's {size}, not {v_size}")


def check_context(name: str, context: Tensor | None, tokens: int, like: Tensor) -> None:
    if context is not None:
        check_exactly(name, context, (tokens, *like.shape[1:]), like.dtype)
        _check_axes(name, context)
    elif tokens > 0:
        raise ValueError(f"{name}: is missing, but the forest has a context of {tokens} tokens")


def check_sinks(sinks: Tensor, q: Tensor) -> None:
    check_floating("sinks", sinks)
    check_shape("sinks", sinks, (q.shape[1],))


def check_window(window: int | None) -> None:
    if window is not None and window < 1:
        raise ValueError(f"window: must be at least 1, or None for no window, not {window}")


def checked_spans(two_way: Tensor | None) -> tuple[tuple[int, int], ...]:
    """The native mask checks them against the forest."""
    if two_way is None:
        return ()
    if not (two_way.dtype == torch.int32 and two_way.is_cpu and two_way.shape[1:] == (2,)):
        raise TypeError("two_way: must be an int32 CPU tensor of shape [spans, 2]")
    return tuple(map(tuple, two_way.tolist()))


def _check_axes(name: str, tensor: Tensor) -> None:
    check_three_axes(name, tensor)
    if tensor.stride(2) != 1 and tensor.shape[2] > 1 and tensor.numel() > 0:
        raise ValueError(
            f"{name}: the last axis must be contiguous, but has stride {tensor.stride(2)}"
        )
