"""Everything that a kernel takes for granted about its arguments."""

import torch
from torch import Tensor

from treefold import _core
from treefold.attention._call import DTYPES

MAX_HEAD_SIZE = 256

# Kernels multiply and divide by these factors in float32.
_SMALLEST_FACTOR, _LARGEST_FACTOR = 1e-30, 1e30


def check_table(table: Tensor) -> None:
    if not (table.dtype == torch.int32 and table.is_cpu and table.ndim == 1):
        raise TypeError("table: must be a flat int32 CPU tensor")
    if table.stride(0) != 1:
        raise ValueError("table: must be contiguous")


def check_devices(q: Tensor, **others: Tensor | None) -> None:
    device = q.device
    for name, tensor in others.items():
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name}: is on {tensor.device}, but q is on {device}")


def check_queries(q: Tensor) -> None:
    if q.dtype not in DTYPES:
        raise TypeError(f"q: must be float32, bfloat16 or float16, not {q.dtype}")
    _check_axes("q", q)
    _, heads, size = q.shape
    if heads == 0:
        raise ValueError("q: must have at least one head")
    if not 1 <= size <= MAX_HEAD_SIZE:
        raise ValueError(f"q: the head size must be from 1 to {MAX_HEAD_SIZE}, not {size}")


def check_keys_values(q: Tensor, k: Tensor, v: Tensor, names: tuple[str, str] = ("k", "v")) -> None:
    k_name, v_name = names
    for name, tensor in (k_name, k), (v_name, v):
        _check_dtype(name, tensor, q.dtype)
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


def check_tokens(q: Tensor, forest: _core.Forest) -> None:
    queries = forest.tokens - forest.context
    if q.shape[0] != queries:
        raise ValueError(f"q: has {q.shape[0]} tokens, but the forest has {queries}")


def check_context(name: str, context: Tensor | None, tokens: int, like: Tensor) -> None:
    if context is not None:
        check_exactly(name, context, (tokens, *like.shape[1:]), like.dtype)
        _check_axes(name, context)
    elif tokens > 0:
        raise ValueError(f"{name}: is missing, but the forest has a context of {tokens} tokens")


def check_sinks(sinks: Tensor, q: Tensor) -> None:
    if not sinks.is_floating_point():
        raise TypeError(f"sinks: must be floating point, not {sinks.dtype}")
    check_exactly("sinks", sinks, (q.shape[1],), sinks.dtype)


def check_factor(name: str, value: float | None) -> None:
    if value is not None and not _SMALLEST_FACTOR <= value <= _LARGEST_FACTOR:
        raise ValueError(
            f"{name}: must be positive and finite, from {_SMALLEST_FACTOR} to {_LARGEST_FACTOR}, "
            f"not {value}"
        )


def check_window(window: int | None) -> None:
    if window is not None and window < 1:
        raise ValueError(f"window: must be at least 1, or None for no window, not {window}")


def check_exactly(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    _check_dtype(name, tensor, dtype)
    if tensor.shape != shape:
        raise ValueError(f"{name}: must have shape {list(shape)}, not {list(tensor.shape)}")


def _check_dtype(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype != dtype:
        raise TypeError(f"{name}: must be {dtype} to go with q, not {tensor.dtype}")


def _check_axes(name: str, tensor: Tensor) -> None:
    if tensor.ndim != 3:
        raise ValueError(
            f"{name}: must have shape [tokens, heads, head size], not {list(tensor.shape)}"
        )
    if tensor.stride(2) != 1 and tensor.shape[2] > 1 and tensor.numel() > 0:
        raise ValueError(
            f"{name}: the last axis must be contiguous, but has stride {tensor.stride(2)}"
        )
