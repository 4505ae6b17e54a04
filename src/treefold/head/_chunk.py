"""What is asked of one chunk of logits: a row for each hidden state, with any number of targets."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Transform:
    """What a model does to its output layer's result: cap * tanh(scale * logits / cap)."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        """In float32 at least."""
        z = logits.to(torch.promote_types(logits.dtype, torch.float32)) * self.scale
        return z if self.cap is None else (z / self.cap).tanh() * self.cap


@dataclass(frozen=True)
class Chunk:
    """Its scores are a float32 tensor [2, targets]: the log-probs, then the entropies."""

    vocabulary: int
    transform: Transform
    states: Tensor  # [rows]: the index of each row's hidden state
    temperature: Tensor  # [rows], float32
    first_target: Tensor  # [rows + 1]: row r scores the targets up to first_target[r + 1]
    ids: Tensor  # [targets], ascending within a row

    def to(self, device: torch.device) -> "Chunk":
        return replace(
            self,
            states=upload(self.states, device),
            temperature=upload(self.temperature, device),
            first_target=upload(self.first_target, device),
            ids=upload(self.ids, device),
        )

    def check(self, logits: Tensor) -> None:
        shape = len(self.states), self.vocabulary
        if logits.shape != shape:
            raise ValueError(f"logits: must have shape {list(shape)}, not {list(logits.shape)}")
        if not logits.is_floating_point():
            raise TypeError(f"logits: must be floating-point numbers, not {logits.dtype}")

    def score_unfused(self, logits: Tensor) -> Tensor:
        """With PyTorch's operators, for the dtypes and devices that have no kernel."""
        rows = torch.repeat_interleave(self.first_target.diff(), output_size=len(self.ids))
        logprobs = (self.transform(logits) / self.temperature[:, None]).log_softmax(-1)
        entropy = -(logprobs.exp() * logprobs.clamp(min=-1e3)).sum(-1)  # 0 * -inf would be NaN
        return torch.stack([logprobs[rows, self.ids], entropy[rows]]).float()


def upload(table: Tensor, device: torch.device) -> Tensor:
    """Copies a CPU tensor without waiting for the GPU."""
    if device.type == "cuda" and table.is_cpu:
        return table.contiguous().pin_memory().to(device, non_blocking=True)
    return table.to(device)


# A state with several temperatures has several rows. Each kind of device adds their gradients in
# a fixed order with one operator, and in any order with the other.
def take_rows(source: Tensor, index: Tensor) -> Tensor:
    return source[index] if source.is_cuda else source.index_select(0, index)


def add_rows(total: Tensor, index: Tensor, rows: Tensor) -> None:
    if total.is_cuda:
        total.index_put_((index,), rows, accumulate=True)
    else:
        total.index_add_(0, index, rows)
