"""Scores targets from hidden states without ever holding the logits of all of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from treefold.head import _chunk
from treefold.head._chunk import Chunk, Statistics, Transform

# Logits in a chunk. Every chunk adds to the whole weight's gradient, which a GPU would spend too
# much of its time on if chunks were small.
CPU_CHUNK_LOGITS = 2**24
GPU_CHUNK_LOGITS = 2**28


@dataclass(frozen=True)
class Targets:
    """Tokens to score; CPU tensors of one length."""

    states: Tensor  # the index of the hidden state that predicts each
    ids: Tensor
    temperature: Tensor  # float32


def score_targets(
    project: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Targets,
    *,
    vocabulary: int,
    transform: Transform,
    entropy: bool,
) -> tuple[Tensor, Tensor | None]:
    """Each target's log-prob and, if asked for, the entropy of its distribution; float32.

    `project` turns [1, n, size] states into logits. It sees each state of `hidden`, [T, size],
    that some target needs, once for each temperature; and again in the backward pass.
    """
    temperatures, which = targets.temperature.unique(return_inverse=True)
    kinds = max(len(temperatures), 1)
    keys, order = (targets.states * kinds + which).sort(stable=True)
    needed, state_of = keys.unique_consecutive(return_inverse=True)
    if len(needed) == 0:
        needed = needed.new_zeros(1)  # so that the output layer still gets its zero gradient
    tempered = bool((temperatures != 1).any())

    size = _chunk_size(hidden.device, vocabulary)
    counts = torch.bincount(state_of // size, minlength=1).tolist()
    parts = zip(
        hidden.index_select(0, (needed // kinds).to(hidden.device)).split(size),
        needed.split(size),
        (state_of % size).split(counts),
        targets.ids[order].split(counts),
        strict=True,
    )
    results = []
    for states, key, rows, ids in parts:
        temperature = temperatures[key % kinds] if tempered else None
        scorer = _Scorer(project, Chunk(transform, temperature, rows, ids, entropy))
        if torch.is_grad_enabled():
            results.append(checkpoint(scorer, states, use_reentrant=False))
        else:
            results.append(scorer(states))

    logprobs = torch.cat([result[0] for result in results])
    place = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order)))
    logprobs = logprobs[place.to(logprobs.device)]
    if not entropy:
        return logprobs, None
    entropies = torch.cat([result[1] for result in results])
    return logprobs, entropies[state_of[place].to(entropies.device)]


def _chunk_size(device: torch.device, vocabulary: int) -> int:
    states = (CPU_CHUNK_LOGITS if device.type == "cpu" else GPU_CHUNK_LOGITS) // vocabulary
    return states // 128 * 128 or max(states, 1)  # whole tiles of the matrix product


class _Scorer:
    """One chunk. It keeps its result, so that a recomputation only repeats the projection."""

    def __init__(self, project: Callable[[Tensor], Tensor], chunk: Chunk) -> None:
        self.project = project
        self.chunk = chunk
        self.result: Statistics | None = None

    def __call__(self, states: Tensor) -> Any:
        logits = self.project(states[None]).squeeze(0)
        if self.result is None:
            self.chunk = self.chunk.to(logits.device)
            self.result = _chunk.forward(logits.detach(), self.chunk)
        return _Attach.apply(logits, self.chunk, self.result)  # type: ignore[no-untyped-call]


class _Attach(torch.autograd.Function):
    """Joins a chunk's result to the graph of its logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, chunk: Chunk, result: Statistics) -> Any:
        ctx.save_for_backward(logits)
        ctx.set_materialize_grads(False)  # an entropy that is only logged costs no backward pass
        ctx.chunk, ctx.result = chunk, result
        return tuple(None if part is None else part.clone() for part in result)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> Any:
        if d_logprobs is None:
            d_logprobs = torch.zeros_like(ctx.result.logprobs)
        grad = Statistics(d_logprobs, d_entropy)
        return _chunk.backward(ctx.saved_tensors[0], ctx.chunk, ctx.result, grad), None, None
