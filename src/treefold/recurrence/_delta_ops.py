"""The operators treefold::delta_rule and treefold::delta_rule_backward.

They take a forest as its table, and read it only when they run, so that one compiled graph serves
every forest. `_plans` explains `entering`, `exits` and `leaving`; a state is float32, of shape
[heads, value size, key size]. Without `correct` a token's error is v itself, which is Mamba-2.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treefold._operators import checks, dispatch
from treefold._operators.tensors import aligned, given
from treefold.recurrence import _plans
from treefold.recurrence._delta_call import Call, Gradients

_MAX_HEAD_SIZE = 256
_BACK_ENDS = "treefold.recurrence._delta_"

# Kernels take key and value sizes that are multiples of these. Zeros added change no result.
_SIZE_STEP = {"cpu": 1, "cuda": 8}


@dispatch.operator("delta_rule")
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    entering: Tensor | None,
    table: Tensor,
    exits: Tensor | None,
    scale: float | None,
    normalize: bool,
    correct: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, `leaving`, and bytes for `backward`, which have no gradient."""
    back_end = dispatch.back_end(_BACK_ENDS, "q", q.device)
    planned = _checked_plan(q, k, v, g, beta, entering, table, exits, scale)
    saved = q.new_empty(_saved_shape(v), dtype=torch.uint8)
    call = _call(planned, saved, q, k, v, g, beta, entering, scale, normalize, correct)
    call.out = out = v.new_empty(call.v.shape)
    if planned.tokens > 0:
        back_end.forward(call)
    leaving = _copy_states(call.forks, planned.entries, planned.exits, _state_shape(q, v))
    return _cropped(out, v), leaving, saved


def _check_backward(d_out: Tensor, d_leaving: Tensor | None, saved: Tensor, *inputs: Any) -> None:
    q, _, v, *_ = inputs
    planned = _checked_plan(*inputs[:-2])
    checks.check_devices("q", q, d_out=d_out, d_leaving=d_leaving, saved=saved)
    checks.check_exactly("d_out", d_out, v.shape, v.dtype)
    checks.check_exactly("saved", saved, _saved_shape(v), torch.uint8)
    _plans.check_d_leaving(d_leaving, planned, _state_shape(q, v), torch.float32)


@dispatch.operator("delta_rule_backward", _check_backward)
def backward(
    d_out: Tensor,
    d_leaving: Tensor | None,
    saved: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    entering: Tensor | None,
    table: Tensor,
    exits: Tensor | None,
    scale: float | None,
    normalize: bool,
    correct: bool,
) -> list[Tensor]:
    """Returns a gradient for each of `q` to `entering` that is given."""
    back_end = dispatch.back_end(_BACK_ENDS, "q", q.device)
    planned, state = _plans.look_up(table, exits), _state_shape(q, v)
    saved = aligned(saved.contiguous())
    call = _call(planned, saved, q, k, v, g, beta, entering, scale, normalize, correct)
    dq, dk, dv = (x.new_empty(x.shape) for x in (call.q, call.k, call.v))
    dg, d_beta = call.forks.new_empty(g.shape), call.forks.new_empty(g.shape)
    d_forks = torch.zeros_like(call.forks)
    _write_states(d_forks, planned.entries, d_leaving)
    if planned.tokens > 0:
        back_end.backward(call, Gradients(_padded(d_out), dq, dk, dv, dg, d_beta, d_forks))
    d_entering = None if entering is None else _copy_states(d_forks, 0, planned.entries, state)
    d_qkv = _cropped(dq, q), _cropped(dk, k), _cropped(dv, v)
    return given(*d_qkv, dg.to(g.dtype), d_beta.to(beta.dtype), d_entering)


def _check_tensors(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    entering: Tensor | None,
    table: Tensor,
    exits: Tensor | None,
    *_options: Any,
) -> None:
    """Tracing checks this too: one tensor on the meta device sends a real call there."""
    _plans.check_lists(table, exits)
    checks.check_devices("q", q, k=k, v=v, g=g, beta=beta, entering=entering)
    checks.check_kernel_dtype("q", q)
    checks.check_three_axes("q", q)
    checks.check_three_axes("v", v)


def _checked_plan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    entering: Tensor | None,
    table: Tensor,
    exits: Tensor | None,
    scale: float | None,
) -> _plans.Planned:
    _check_tensors(q, k, v, g, beta, entering, table, exits)
    planned = _plans.look_up(table, exits)
    for name, tensor in ("q", q), ("v", v):
        checks.check_tokens(name, tensor, planned.tokens)
        checks.check_heads(name, tensor, _MAX_HEAD_SIZE)
    checks.check_exactly("k", k, q.shape, q.dtype)
    checks.check_dtype("v", v, q.dtype)
    heads, key_heads = v.shape[1], q.shape[1]
    if heads % key_heads != 0:
        raise ValueError(f"v: has {heads} heads, which is not a multiple of the {key_heads} of q")
    for name, tensor in ("g", g), ("beta", beta):
        checks.check_floating(name, tensor)
        checks.check_shape(name, tensor, (planned.tokens, heads))
    checks.check_factor("scale", scale)
    _plans.check_entering(entering, planned, _state_shape(q, v), torch.float32)
    return planned


def _call(
    planned: _plans.Planned,
    saved: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    entering: Tensor | None,
    scale: float | None,
    normalize: bool,
    correct: bool,
) -> Call:
    if scale is None:
        scale = q.shape[2] ** -0.5
    q, k, v = _padded(q), _padded(k), _padded(v)
    forks = q.new_empty((planned.forks, *_state_shape(q, v)), dtype=torch.float32)
    _write_states(forks, 0, entering)
    return Call(
        stretches=planned.stretches,
        plans=planned.plans,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        scale=scale,
        normalize=normalize,
        correct=correct,
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        forks=forks,
        saved=saved,
    )


def _state_shape(q: Tensor, v: Tensor) -> tuple[int, int, int]:
    return v.shape[1], v.shape[2], q.shape[2]


def _saved_shape(v: Tensor) -> tuple[int, int, int]:
    on_gpu = 128 * v.itemsize + (32 if v.dtype == torch.float32 else 16)
    return v.shape[0], v.shape[1], on_gpu if v.is_cuda else 0


def _padded(x: Tensor) -> Tensor:
    if missing := -x.shape[2] % _SIZE_STEP["cuda" if x.is_cuda else "cpu"]:
        x = torch.nn.functional.pad(x, (0, missing))
    return aligned(x)


def _cropped(x: Tensor, like: Tensor) -> Tensor:
    size = like.shape[2]
    return x if x.shape[2] == size else x[..., :size].clone(memory_format=torch.contiguous_format)


def _write_states(forks: Tensor, first: int, states: Tensor | None) -> None:
    if states is None:
        return
    count, _, values, keys = states.shape
    target = forks[first : first + count]
    if target.shape != states.shape:
        target = target.zero_()[..., :values, :keys]
    target.copy_(states)


def _copy_states(forks: Tensor, first: int, count: int, shape: tuple[int, int, int]) -> Tensor:
    _, values, keys = shape
    states = forks.new_empty((count, *shape))
    return states.copy_(forks[first : first + count, :, :values, :keys]) if count else states


@forward.register_fake
def _trace_forward(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, _k, v, _g, _beta, _entering, _table, exits, *_ = inputs
    _check_tensors(*inputs)
    leaving = q.new_empty((_plans.count(exits), *_state_shape(q, v)), dtype=torch.float32)
    return v.new_empty(v.shape), leaving, q.new_empty(_saved_shape(v), dtype=torch.uint8)


@backward.register_fake
def _trace_backward(
    d_out: Tensor, d_leaving: Tensor | None, saved: Tensor, *inputs: Any
) -> list[Tensor]:
    q, k, v, g, beta, entering, *_ = inputs
    _check_tensors(*inputs)
    checks.check_devices("q", q, d_out=d_out, d_leaving=d_leaving, saved=saved)
    return [x.new_empty(x.shape) for x in given(q, k, v, g, beta, entering)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    q, k, v, g, beta, entering, *lists_and_options = inputs
    saved = output[2]
    ctx.save_for_backward(saved, q, k, v, g, beta, entering)
    # Saved as a tensor, the table would be copied by offloading hooks, and planned anew each layer.
    ctx.lists_and_options = lists_and_options
    ctx.mark_non_differentiable(saved)
    ctx.set_materialize_grads(False)


def _differentiate(
    backward: Callable[..., list[Tensor]],
    ctx: Any,
    d_out: Tensor | None,
    d_leaving: Tensor | None,
    _: None,
) -> tuple[Tensor | None, ...]:
    saved, q, k, v, g, beta, entering = ctx.saved_tensors
    if d_out is None:
        d_out = torch.zeros_like(v)
    gradients = backward(
        d_out, d_leaving, saved, q, k, v, g, beta, entering, *ctx.lists_and_options
    )
    return *gradients, *(None for _ in ctx.needs_input_grad[len(gradients) :])


run = dispatch.differentiable("treefold.delta_rule", forward, backward, _save, _differentiate)
