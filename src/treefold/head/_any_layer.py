"""The head of any output layer: it is called on each chunk, and again in the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from treefold.head import _kernels
from treefold.head._checkpoints import closing_checkpoints
from treefold.head._chunk import Chunk, take_rows, upload
from treefold.head._kernels import FusedChunk


def score_chunks(
    project: Callable[[Tensor], Tensor], hidden: Tensor, chunks: list[Chunk], verify: bool
) -> Tensor:
    needed = upload(torch.cat([chunk.states for chunk in chunks]), hidden.device)
    parts = take_rows(hidden, needed).split([len(chunk.states) for chunk in chunks])
    scores = []
    for states, chunk in zip(parts, chunks, strict=True):
        scorer = _Scorer(project, chunk, verify and torch.is_grad_enabled())
        if torch.is_grad_enabled():
            with closing_checkpoints():
                scores.append(checkpoint(scorer, states, use_reentrant=False))
        else:
            scores.append(scorer(states))
    return torch.cat(scores, dim=1)


class _Scorer:
    """One chunk. It keeps its scores, so that a recomputation only repeats the projection."""

    def __init__(self, project: Callable[[Tensor], Tensor], chunk: Chunk, verify: bool) -> None:
        self.verify = verify
        self.sample: Tensor | None = None
        self.project = project
        self.chunk = chunk
        self.done: tuple[FusedChunk, Tensor] | None = None

    def __call__(self, states: Tensor) -> Any:
        logits = self.project(states[None]).squeeze(0)
        self.chunk.check(logits)
        if self.verify:
            self._compare(logits.detach()[-1].clone())
        if not _kernels.exist_for(logits.device, logits.dtype):
            return self.chunk.to(logits.device).score_unfused(logits)
        if self.done is None:
            fused = FusedChunk(self.chunk, logits.device)
            self.done = fused, fused.forward(_kernels.dense(logits.detach()))
        return _Attach.apply(logits, *self.done)  # type: ignore[no-untyped-call]

    def _compare(self, sample: Tensor) -> None:
        if self.sample is None:
            self.sample = sample
            return
        before, now = (x.float().nan_to_num(0, 0, 0) for x in (self.sample, sample))
        rounding = max(2 * torch.finfo(sample.dtype).eps, 1e-5)
        if (now - before).norm() > rounding * before.norm():
            raise RuntimeError(
                "model: its output layer gives other logits now than in the forward pass, so its "
                "gradients cannot be recomputed; call backward() before changing what it reads"
            )


class _Attach(torch.autograd.Function):
    """Joins a chunk's scores to the graph of its logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, fused: FusedChunk, scores: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.fused = fused
        return scores.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_scores: Tensor) -> Any:
        logits = _kernels.dense(ctx.saved_tensors[0])
        # Not in place: the layer, or a hook on it, may still need its result.
        return ctx.fused.backward(logits, d_scores, out=torch.empty_like(logits)), None, None
