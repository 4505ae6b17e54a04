"""The operators treefold::convolution and treefold::convolution_backward.

The state at an entry or an exit (see `_plans`) is the last `width - 1` inputs of its path, oldest
first, in float32. Both back ends are always deterministic.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from treefold import _core
from treefold._operators import checks, dispatch
from treefold._operators.tensors import address, given
from treefold.recurrence import _plans
from treefold.recurrence._convolution_call import Call


@dispatch.operator("convolution")
def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    entering: Tensor | None,
    table: Tensor,
    exits: Tensor | None,
    activation: str | None,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the states `leaving`."""
    call = _checked_call(x, weight, bias, entering, table, exits, activation)
    out, leaving = _allocate_results(x, weight, exits)
    _back_end(x).forward(call, _core.ConvolutionResults(out.data_ptr(), leaving.data_ptr()))
    return out, leaving


@dispatch.operator("convolution_backward")
def backward(
    d_out: Tensor,
    d_leaving: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    entering: Tensor | None,
    table: Tensor,
    exits: Tensor | None,
    activation: str | None,
) -> list[Tensor]:
    """Returns a gradient for each of `x` to `entering` that is given."""
    call = _checked_call(x, weight, bias, entering, table, exits, activation)
    state = _state_shape(weight)
    checks.check_devices("x", x, d_out=d_out, d_leaving=d_leaving)
    checks.check_exactly("d_out", d_out, x.shape, x.dtype)
    _plans.check_d_leaving(d_leaving, call.planned, state, torch.float32)
    if d_leaving is None:
        d_leaving = call.taps.new_zeros((call.planned.exits, *state))
    d_out, d_leaving = _with_dense_rows(d_out), d_leaving.contiguous()
    dx, d_weight, d_bias, d_entering = _allocate_gradients(x, weight, bias, entering)
    d_taps = torch.empty_like(call.taps)
    gradients = _core.ConvolutionGradients(
        out=d_out.data_ptr(),
        out_stride=d_out.stride(0),
        leaving=d_leaving.data_ptr(),
        x=dx.data_ptr(),
        taps=d_taps.data_ptr(),
        entering=address(d_entering),
    )
    _back_end(x).backward(call, gradients)
    d_weight.copy_(d_taps[:-1].T)
    if d_bias is not None:
        d_bias.copy_(d_taps[-1])
    return given(dx, d_weight, d_bias, d_entering)


def check_activation(activation: object) -> None:
    if not (activation is None or (isinstance(activation, str) and activation == "silu")):
        raise ValueError(f"activation: must be None or 'silu', not {activation!r}")


def _back_end(x: Tensor) -> ModuleType:
    return dispatch.back_end("treefold.recurrence._convolution_", "x", x.device)


def _check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    entering: Tensor | None,
    table: Tensor,
    exits: Tensor | None,
    activation: str | None,
) -> None:
    """All that can be checked without reading the forest, and so while tracing too."""
    _plans.check_lists(table, exits)
    check_activation(activation)
    checks.check_devices("x", x, weight=weight, bias=bias, entering=entering)
    checks.check_kernel_dtype("x", x)
    if x.ndim != 2:
        raise ValueError(f"x: must have shape [tokens, channels], not {list(x.shape)}")
    channels = x.shape[1]
    checks.check_floating("weight", weight)
    if weight.ndim != 2 or weight.shape[0] != channels:
        raise ValueError(f"weight: must have shape [{channels}, width], not {list(weight.shape)}")
    if not 1 <= weight.shape[1] <= _core.MAX_CONVOLUTION_WIDTH:
        raise ValueError(
            f"weight: the width must be from 1 to {_core.MAX_CONVOLUTION_WIDTH}, "
            f"not {weight.shape[1]}"
        )
    if bias is not None:
        checks.check_floating("bias", bias)
        checks.check_shape("bias", bias, (channels,))


def _checked_call(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    entering: Tensor | None,
    table: Tensor,
    exits: Tensor | None,
    activation: str | None,
) -> Call:
    _check(x, weight, bias, entering, table, exits, activation)
    planned = _plans.look_up(table, exits)
    checks.check_tokens("x", x, planned.tokens)
    _plans.check_entering(entering, planned, _state_shape(weight), torch.float32)
    channels, width = weight.shape
    taps = x.new_empty((width + 1, channels), dtype=torch.float32)
    taps[:-1] = weight.T
    taps[-1] = 0 if bias is None else bias
    entering = None if entering is None else entering.contiguous()
    return Call(planned, _with_dense_rows(x), taps, entering, silu=activation is not None)


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(1) == 1 else tensor.contiguous()


def _state_shape(weight: Tensor) -> tuple[int, int]:
    channels, width = weight.shape
    return width - 1, channels


def _allocate_results(x: Tensor, weight: Tensor, exits: Tensor | None) -> tuple[Tensor, Tensor]:
    leaving = x.new_empty((_plans.count(exits), *_state_shape(weight)), dtype=torch.float32)
    return x.new_empty(x.shape), leaving


def _allocate_gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, entering: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    return (
        x.new_empty(x.shape),
        weight.new_empty(weight.shape),
        None if bias is None else bias.new_empty(bias.shape),
        None if entering is None else entering.new_empty(entering.shape),
    )


@forward.register_fake
def _trace_forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    _check(*inputs)
    x, weight, *_, exits, _ = inputs
    return _allocate_results(x, weight, exits)


@backward.register_fake
def _trace_backward(d_out: Tensor, d_leaving: Tensor | None, *inputs: Any) -> list[Tensor]:
    _check(*inputs)
    checks.check_devices("x", inputs[0], d_out=d_out, d_leaving=d_leaving)
    return given(*_allocate_gradients(*inputs[:4]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4])
    # Saved as a tensor, the table would be copied by offloading hooks, and planned anew each layer.
    ctx.lists_and_options = inputs[4:]
    ctx.set_materialize_grads(False)


def _differentiate(
    backward: Callable[..., list[Tensor]], ctx: Any, d_out: Tensor | None, d_leaving: Tensor | None
) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    if d_out is None:
        d_out = torch.zeros_like(tensors[0])
    gradients = iter(backward(d_out, d_leaving, *tensors, *ctx.lists_and_options))
    return (
        *(None if tensor is None else next(gradients) for tensor in tensors),
        *(None for _ in ctx.lists_and_options),
    )


run = dispatch.differentiable("treefold.convolve", forward, backward, _save, _differentiate)
