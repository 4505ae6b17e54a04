"""`treefold.attention`: what has to happen before PyTorch's dispatcher sees a call."""

from numbers import Integral, Real

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from treefold.attention import _checks, _ops
from treefold.forest import Forest

_INT64_MAX = 2**63 - 1


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forest: Forest,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
) -> Tensor:
    """Causal attention in which each packed token sees itself and its ancestors in `forest`.

    Args:
        q: [tokens, heads, size], in float32, bfloat16 or float16.
        k: [tokens, key/value heads, size]. Each head serves a group of neighbouring query heads.
        v: [tokens, key/value heads, value size], no wider than `k`.
        forest: `treefold.pack(...).forest`.
        scale: Multiplies q . k; by default 1 / sqrt(size).
        window: A query sees only this many last positions of its sequence, itself included.
        softcap: Each logit x becomes softcap * tanh(x / softcap).
        sinks: [heads]; a logit for each head that joins every softmax and has no value.
        deterministic: The same bits on every run, on a GPU too.

    Returns:
        [tokens, heads, value size], differentiable in `q`, `k`, `v` and `sinks`.
    """
    if not isinstance(forest, Forest):
        raise TypeError(f"forest: must be a treefold.Forest, not {type(forest).__name__}")
    q, k, v = autocast("q", q), autocast("k", k), autocast("v", v)
    if q.device != forest.device:
        raise ValueError(f"forest: is for {forest.device}, but q is on {q.device}; use forest.to()")
    if sinks is not None:
        check_tensor("sinks", sinks)
    if window is not None:
        window = min(as_int("window", window), _INT64_MAX)
        _checks.check_window(window)
    if not isinstance(deterministic, bool):
        raise TypeError(f"deterministic: must be True or False, not {deterministic!r}")
    scale, softcap = as_float("scale", scale), as_float("softcap", softcap)
    return _ops.attend(
        q, k, v, None, None, sinks, forest._table, scale, window, softcap, deterministic
    )


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: must be a tensor, not {type(value).__name__}")
    # PyTorch would let a custom op drop the tangent without a word.
    if unpack_dual(value).tangent is not None:
        raise NotImplementedError(f"{name}: treefold's attention has no forward-mode derivative")


def autocast(name: str, tensor: Tensor) -> Tensor:
    """The tensor as autocast, if it is on, would hand it to PyTorch's own attention."""
    check_tensor(name, tensor)
    device = "cuda" if tensor.is_cuda else "cpu"
    if (
        torch.is_autocast_enabled(device)
        and tensor.is_floating_point()
        and tensor.dtype != torch.float64
    ):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def as_int(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name}: must be an integer, not {type(value).__name__}")
    return int(value)


def as_float(name: str, value: float | None) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, (float, Real)):
        raise TypeError(f"{name}: must be a number or None, not {type(value).__name__}")
    return float(value)
