"""`treefold.delta_rule`: what has to happen before PyTorch's dispatcher sees a call."""

from torch import Tensor

from treefold._operators.arguments import as_bool, as_float, autocast, check_tensor, table_of
from treefold.forest import Forest
from treefold.recurrence import _delta_ops


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    forest: Forest,
    *,
    scale: float | None = None,
    normalize: bool = False,
) -> Tensor:
    """The gated delta rule, along every path of `forest`.

    Each head has a state S, [key size, value size], which is zero before a root. A token takes the
    state of its parent, and computes

        S' = exp(g) S;    S = S' + beta k (v - S'^T k)^T;    out = scale S^T q

    Args:
        q: [tokens, key heads, key size], in float32, bfloat16 or float16.
        k: Likewise. Each key head serves a group of neighbouring heads.
        v: [tokens, heads, value size].
        g: [tokens, heads]; the logarithm of the decay, so at most 0.
        beta: [tokens, heads]; how strongly a token writes.
        forest: `treefold.pack(...).forest`.
        scale: By default 1 / sqrt(key size).
        normalize: First divide q and k by sqrt(their sum of squares + 1e-6).

    Returns:
        [tokens, heads, value size], differentiable in all five tensors.
    """
    q, k, v = autocast("q", q), autocast("k", k), autocast("v", v)
    check_tensor("g", g)
    check_tensor("beta", beta)
    table = table_of(forest, "q", q)
    scale, normalize = as_float("scale", scale), as_bool("normalize", normalize)
    out: Tensor = _delta_ops.run(q, k, v, g, beta, None, table, None, scale, normalize, True)[0]
    return out
