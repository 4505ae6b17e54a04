"""`treefold.attention`: what has to happen before PyTorch's dispatcher sees a call."""

from torch import Tensor

from treefold._operators.arguments import (
    as_bool,
    as_float,
    as_int,
    autocast,
    check_tensor,
    table_of,
)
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
    q, k, v = autocast("q", q), autocast("k", k), autocast("v", v)
    table = table_of(forest, "q", q)
    if sinks is not None:
        check_tensor("sinks", sinks)
    if window is not None:
        window = min(as_int("window", window), _INT64_MAX)
        _checks.check_window(window)
    deterministic = as_bool("deterministic", deterministic)
    scale, softcap = as_float("scale", scale), as_float("softcap", softcap)
    return _ops.attend(q, k, v, None, None, sinks, table, scale, window, softcap, deterministic)
