"""The maths of one chunk of logits: `forward` and `backward` are all that a native head replaces.

With z = cap(scale * logits) / temperature and p = softmax(z), all in float32:

    log-prob = z[target] - logsumexp(z)        entropy = -sum(p log p)
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Transform:
    """What a model does to its output layer's result: cap * tanh(scale * logits / cap)."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        """Always a new float32 tensor."""
        z = logits.to(torch.float32, copy=True)
        if self.cap is not None:
            return z.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return z if self.scale == 1 else z.mul_(self.scale)


@dataclass(frozen=True)
class Chunk:
    """What is asked of logits [states, vocabulary]. A state may have several targets."""

    transform: Transform
    temperature: Tensor | None  # [states], float32; None for 1
    states: Tensor  # [targets]: the row of logits that scores each target
    ids: Tensor  # [targets]
    entropy: bool

    def to(self, device: torch.device) -> "Chunk":
        moved: dict[str, Any] = {
            name: value.to(device, non_blocking=device.type == "cuda")
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
        }
        return replace(self, **moved)


class Statistics(NamedTuple):
    logprobs: Tensor  # [targets]
    entropy: Tensor | None  # [states]


def forward(logits: Tensor, chunk: Chunk) -> Statistics:
    logprobs = _temper(chunk.transform(logits), chunk).log_softmax(-1)
    picked = logprobs[chunk.states, chunk.ids]
    if not chunk.entropy:
        return Statistics(picked, None)
    p = logprobs.exp_()
    return Statistics(picked, torch.special.entr(p, out=p).sum(-1))  # entr is 0 where p is


def backward(logits: Tensor, chunk: Chunk, result: Statistics, grad: Statistics) -> Tensor:
    """The gradient of the logits, in their dtype."""
    scale, cap = chunk.transform.scale, chunk.transform.cap
    z = chunk.transform(logits)
    slope = None if cap is None else z.div(cap).square_().neg_().add_(1)
    p = _temper(z, chunk).softmax(-1)

    # dz = onehot * d_logprob - p * sum(d_logprob) + (-p log p - p * entropy) * d_entropy
    weight = p.new_zeros(len(p)).index_add_(0, chunk.states, grad.logprobs)
    if result.entropy is None or grad.entropy is None:
        dz = p.mul_(-weight[:, None])
    else:
        weight += grad.entropy * result.entropy
        dz = torch.special.entr(p, out=z).mul_(grad.entropy[:, None])
        dz.addcmul_(p, weight[:, None], value=-1)
    dz.index_put_((chunk.states, chunk.ids), grad.logprobs, accumulate=True)

    dz = _temper(dz, chunk)
    if slope is not None:
        dz *= slope
    if scale != 1:
        dz *= scale
    return dz.to(logits.dtype)


def _temper(z: Tensor, chunk: Chunk) -> Tensor:
    return z if chunk.temperature is None else z.div_(chunk.temperature[:, None])
