"""`treefold.convolve`: what has to happen before PyTorch's dispatcher sees a call."""

from torch import Tensor

from treefold._operators.arguments import autocast, check_tensor, table_of
from treefold.forest import Forest
from treefold.recurrence import _convolution_ops


def convolve(
    x: Tensor,
    weight: Tensor,
    forest: Forest,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """A causal depthwise convolution along each path of `forest`, with zeros before a root.

    Args:
        x: [tokens, channels], in float32, bfloat16 or float16.
        weight: [channels, width], of width 1 to 8. As in `Conv1d`, the last column meets the token
            itself.
        forest: `treefold.pack(...).forest`.
        bias: [channels].
        activation: None or "silu".

    Returns:
        [tokens, channels], differentiable in `x`, `weight` and `bias`.
    """
    x = autocast("x", x)
    check_tensor("weight", weight)
    if bias is not None:
        check_tensor("bias", bias)
    _convolution_ops.check_activation(activation)
    table = table_of(forest, "x", x)
    out: Tensor = _convolution_ops.run(x, weight, bias, None, table, None, activation)[0]
    return out
