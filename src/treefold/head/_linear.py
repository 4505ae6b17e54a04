"""The head of a plain `nn.Linear`, whose matrix products we can run ourselves.

All chunks share one buffer of logits, which their gradient overwrites, and add straight into one
gradient of the weight.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.autocast_mode import is_autocast_available
from torch.autograd.function import once_differentiable

from treefold.head import _kernels
from treefold.head._chunk import Chunk, add_rows
from treefold.head._kernels import FusedChunk

_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
_ROW_ALIGNMENT = 64  # logits; the fast matrix products need aligned rows, which 50,257 are not


def plain_linear(project: Callable[[Tensor], Tensor], hidden: Tensor) -> nn.Linear | None:
    """The layer that `project` calls, if it runs `nn.Linear.forward` and nothing else."""
    forward: Any = project
    if isinstance(project, nn.Module):
        hooked = any(
            getattr(project, f"_{kind}") or getattr(nn.modules.module, f"_global_{kind}")
            for kind in _HOOKS
        )
        if hooked or type(project).__call__ is not nn.Module.__call__:
            return None
        forward = project.forward
    if getattr(forward, "__func__", None) is not nn.Linear.forward:
        return None

    layer: nn.Linear = forward.__self__
    dtype = product_dtype(hidden)
    plain = all(
        type(x) in (Tensor, nn.Parameter)
        and x.layout == torch.strided
        and x.device == hidden.device
        and product_dtype(x) == dtype
        for x in (hidden, layer.weight, layer.bias)
        if x is not None
    )
    return layer if plain and _kernels.exist_for(hidden.device, dtype) else None


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `x` enters a matrix product."""
    kind = x.device.type
    autocast = is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if autocast and x.dtype != torch.float64 else x.dtype


def score_chunks(layer: nn.Linear, hidden: Tensor, chunks: list[Chunk]) -> Tensor:
    fused = [FusedChunk(chunk, hidden.device) for chunk in chunks]
    arguments = hidden, layer.weight, layer.bias, fused
    scores: Tensor = _LinearHead.apply(*arguments)  # type: ignore[no-untyped-call]
    return scores


class _LinearHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, chunks: list[FusedChunk]
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.chunks, ctx.dtype = chunks, product_dtype(hidden)
        projected = _project(hidden, weight.to(ctx.dtype), bias, chunks)
        return torch.cat([chunk.forward(logits) for chunk, _, logits in projected], dim=1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_scores: Tensor) -> Any:
        hidden, weight, bias = ctx.saved_tensors
        weight = weight.to(ctx.dtype)
        # The CPU's chunks are small, and too many to be summed in 16 bits.
        sum_dtype = torch.float32 if hidden.is_cpu and len(ctx.chunks) > 1 else ctx.dtype
        needs_hidden, needs_weight, needs_bias, _ = ctx.needs_input_grad
        d_hidden = hidden.new_zeros(hidden.shape) if needs_hidden else None
        d_weight = torch.empty_like(weight, dtype=sum_dtype) if needs_weight else None
        d_bias = torch.zeros_like(bias, dtype=torch.float32) if needs_bias else None

        parts = d_scores.split([len(fused.chunk.ids) for fused in ctx.chunks], dim=1)
        for index, (fused, states, logits) in enumerate(_project(hidden, weight, bias, ctx.chunks)):
            d_logits = fused.backward(logits, parts[index], out=logits)
            if d_weight is not None:
                beta = min(index, 1)  # the first chunk ignores what the memory held
                d_weight.addmm_(d_logits.to(sum_dtype).T, states.to(sum_dtype), beta=beta)
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            if d_hidden is not None:
                d_states = torch.mm(d_logits, weight, out=states)
                add_rows(d_hidden, fused.chunk.states, d_states.to(hidden.dtype))
        return d_hidden, d_weight, d_bias, None  # autograd casts each to its input's dtype


def _project(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, chunks: list[FusedChunk]
) -> Iterator[tuple[FusedChunk, Tensor, Tensor]]:
    """Each chunk, a copy of its states, and its logits, which the next chunk's overwrite."""
    vocabulary = len(weight)
    rows = max(len(fused.chunk.states) for fused in chunks)
    buffer = weight.new_empty(rows, vocabulary + -vocabulary % _ROW_ALIGNMENT)
    for fused in chunks:
        states = hidden.index_select(0, fused.chunk.states).to(weight.dtype)
        logits = buffer[: len(states), :vocabulary]
        if bias is None:
            torch.mm(states, weight.T, out=logits)
        else:
            torch.addmm(bias.to(weight.dtype), states, weight.T, out=logits)
        yield fused, states, logits
