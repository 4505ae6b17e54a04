"""The operators treefold::attention and treefold::attention_backward.

They take a forest as its table, and read it only when they run, so that one compiled graph serves
every forest. The first `context` tokens of that forest have their keys and values in `context_k`
and `context_v`, and no queries. Each row of `two_way` is the begin and end, context included, of an
unbranched stretch whose tokens see one another both ways, as far back as the window reaches.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treefold._operators import checks, dispatch, plans
from treefold._operators.tensors import aligned, given
from treefold.attention import _checks, _kept
from treefold.attention._call import NO_WINDOW, Call, Gradients, Mask

_BACK_ENDS = "treefold.attention._"


@dispatch.operator("attention")
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    context_k: Tensor | None,
    context_v: Tensor | None,
    sinks: Tensor | None,
    table: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    deterministic: bool,
    two_way: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and log2 of each softmax's denominator, which has no gradient."""

    def compute() -> tuple[Tensor, Tensor]:
        back_end = dispatch.back_end(_BACK_ENDS, "q", q.device)
        call = _checked_call(
            q,
            k,
            v,
            context_k,
            context_v,
            sinks,
            table,
            scale,
            window,
            softcap,
            deterministic,
            two_way,
        )
        if q.shape[0] > 0:
            back_end.forward(call)
        return call.out, call.lse

    return _kept.kept_or(compute)


@dispatch.operator("attention_backward")
def backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    context_k: Tensor | None,
    context_v: Tensor | None,
    sinks: Tensor | None,
    table: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    deterministic: bool,
    two_way: Tensor | None = None,
) -> list[Tensor]:
    """Returns a gradient for each of `q` to `sinks` that is given; the context's in float32."""
    back_end = dispatch.back_end(_BACK_ENDS, "q", q.device)
    call = _checked_call(
        q,
        k,
        v,
        context_k,
        context_v,
        sinks,
        table,
        scale,
        window,
        softcap,
        deterministic,
        two_way,
        (out, lse),
    )
    checks.check_devices("q", q, d_out=d_out, out=out, lse=lse)
    checks.check_exactly("d_out", d_out, out.shape, q.dtype)
    dq, dk, dv, d_context_k, d_context_v = _allocate_gradients(q, k, v, context_k, context_v)
    shares = None if sinks is None else torch.empty_like(call.lse)
    if q.shape[0] > 0:
        d_context = (None, None) if call.context_k is None else (d_context_k, d_context_v)
        back_end.backward(call, Gradients(aligned(d_out), dq, dk, dv, *d_context, shares))
    else:
        for unseen in given(d_context_k, d_context_v):
            unseen.zero_()
    d_sinks = None if sinks is None or shares is None else shares.sum(0).to(sinks.dtype)
    return given(dq, dk, dv, d_context_k, d_context_v, d_sinks)


def _check_placement(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    context_k: Tensor | None,
    context_v: Tensor | None,
    sinks: Tensor | None,
    table: Tensor,
    *_options: Any,
) -> None:
    """Tracing checks this too: one tensor on the meta device sends a real call there."""
    checks.check_integers("table", table)
    checks.check_devices("q", q, k=k, v=v, context_k=context_k, context_v=context_v, sinks=sinks)


def _checked_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    context_k: Tensor | None,
    context_v: Tensor | None,
    sinks: Tensor | None,
    table: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    deterministic: bool,
    two_way: Tensor | None,
    results: tuple[Tensor, Tensor] | None = None,
) -> Call:
    _check_placement(q, k, v, context_k, context_v, sinks, table)
    planned = plans.look_up(table)
    forest = planned.forest
    _checks.check_queries(q)
    checks.check_tokens("q", q, forest.tokens - forest.context)
    _checks.check_keys_values(q, k, v)
    _checks.check_context("context_k", context_k, forest.context, like=k)
    _checks.check_context("context_v", context_v, forest.context, like=v)
    checks.check_factor("scale", scale)
    checks.check_factor("softcap", softcap)
    _checks.check_window(window)
    if sinks is not None:
        _checks.check_sinks(sinks, q)
        sinks = sinks.float().contiguous()
    if results is None:
        out, lse = _allocate_results(q, v)
    else:
        out, lse = results
        tokens, heads, _ = q.shape
        checks.check_exactly("out", out, (tokens, heads, v.shape[2]), q.dtype)
        checks.check_exactly("lse", lse, (tokens, heads), torch.float32)
        out, lse = aligned(out.contiguous()), lse.contiguous()
    if window is None or window >= forest.tokens:
        window = NO_WINDOW
    if forest.context == 0:
        context_k = context_v = None
    return Call(
        forest=forest,
        plans=planned.plans,
        mask=Mask(window, _checks.checked_spans(two_way)),
        deterministic=deterministic or torch.are_deterministic_algorithms_enabled(),
        scale=q.shape[2] ** -0.5 if scale is None else scale,
        softcap=softcap or 0.0,
        sinks=sinks,
        q=q,
        k=k,
        v=v,
        context_k=context_k,
        context_v=context_v,
        out=out,
        lse=lse,
    )


def _allocate_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    rows = q.shape[:2]
    return q.new_empty((*rows, *v.shape[2:])), q.new_empty(rows, dtype=torch.float32)


def _allocate_gradients(
    q: Tensor, k: Tensor, v: Tensor, context_k: Tensor | None, context_v: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    return (
        q.new_empty(q.shape),
        k.new_empty(k.shape),
        v.new_empty(v.shape),
        None if context_k is None else k.new_empty(context_k.shape, dtype=torch.float32),
        None if context_v is None else v.new_empty(context_v.shape, dtype=torch.float32),
    )


@forward.register_fake
def _trace_forward(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    _check_placement(q, k, v, *others)
    return _allocate_results(q, v)


@backward.register_fake
def _trace_backward(d_out: Tensor, out: Tensor, lse: Tensor, *inputs: Any) -> list[Tensor]:
    q, k, v, context_k, context_v, sinks, *_ = inputs
    _check_placement(*inputs)
    checks.check_devices("q", q, d_out=d_out, out=out, lse=lse)
    d_sinks = None if sinks is None else sinks.new_empty(sinks.shape)
    return given(*_allocate_gradients(q, k, v, context_k, context_v), d_sinks)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, context_k, context_v, sinks, *table_and_options = inputs
    out, lse = output
    ctx.save_for_backward(out, lse, q, k, v, context_k, context_v, sinks)
    # Saved as a tensor, the table would be copied by offloading hooks, and planned anew each layer.
    ctx.table_and_options = table_and_options
    ctx.mark_non_differentiable(lse)
    ctx.set_materialize_grads(False)


def _differentiate(
    backward: Callable[..., list[Tensor]], ctx: Any, d_out: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * len(ctx.needs_input_grad)
    out, lse, *tensors = ctx.saved_tensors
    gradients = iter(backward(d_out, out, lse, *tensors, *ctx.table_and_options))
    return (
        *(None if tensor is None else next(gradients) for tensor in tensors),
        *(None for _ in ctx.needs_input_grad[len(tensors) :]),
    )


_run = dispatch.differentiable("treefold.attention", forward, backward, _save, _differentiate)


def attend(*inputs: Any) -> Tensor:
    """The output of `forward`."""
    out: Tensor = _run(*inputs)[0]
    return out
