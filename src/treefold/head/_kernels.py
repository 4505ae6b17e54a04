"""The native passes over a chunk of logits. PyTorch owns all memory."""

from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from treefold import _core
from treefold._operators import cpu
from treefold._operators.machine import explaining_faults
from treefold._operators.tensors import ALIGNMENT, DTYPES
from treefold.head._chunk import Chunk

_AMPERE = (8, 0)


@cache
def exist_for(device: torch.device, dtype: torch.dtype) -> bool:
    if dtype not in DTYPES:
        return False
    if device.type == "cuda" and torch.version.cuda and find_spec("treefold._cuda"):
        return torch.cuda.get_device_capability(device) >= _AMPERE
    return device.type == "cpu"


def dense(logits: Tensor) -> Tensor:
    """Laid out as `torch.empty_like` lays out their gradient; copied only if they are not."""
    # A subclass may stand for a result that is yet to come, as from an all-gather.
    if type(logits) is Tensor and logits.is_contiguous() and logits.data_ptr() % ALIGNMENT == 0:
        return logits
    return logits.clone(memory_format=torch.contiguous_format)


class FusedChunk:
    """A chunk on a device, with the few numbers that its forward pass leaves for the backward."""

    def __init__(self, chunk: Chunk, device: torch.device) -> None:
        self.chunk = chunk.to(device)
        self._distributions = self.chunk.temperature.new_empty(len(chunk.states), 3)
        self._target_values = self.chunk.temperature.new_empty(len(chunk.ids))

    @explaining_faults
    def forward(self, logits: Tensor) -> Tensor:
        scores = self._target_values.new_empty(2, len(self.chunk.ids))
        arguments = self._native(logits), _native_scores(scores)
        if logits.is_cuda:
            from treefold._cuda import head_forward

            with torch.cuda.device(logits.device):
                head_forward(*arguments, torch.cuda.current_stream().cuda_stream)
        else:
            _core.head_forward(*arguments, *cpu.resources())
        return scores

    @explaining_faults
    def backward(self, logits: Tensor, d_scores: Tensor, out: Tensor) -> Tensor:
        """Writes the logits' gradient to `out`, which is laid out as they are and may be them."""
        d_scores = d_scores.contiguous()
        gradients = _core.HeadGradients(_native_scores(d_scores), _address(out))
        arguments = self._native(logits), gradients
        if logits.is_cuda:
            from treefold._cuda import head_backward

            with torch.cuda.device(logits.device):
                head_backward(*arguments, torch.cuda.current_stream().cuda_stream)
        else:
            _core.head_backward(*arguments, *cpu.resources())
        return out

    def _native(self, logits: Tensor) -> _core.HeadChunk:
        chunk = self.chunk
        chunk.check(logits)
        if logits.device != chunk.ids.device:
            raise ValueError(f"logits: must be on {chunk.ids.device}, not {logits.device}")
        return _core.HeadChunk(
            dtype=DTYPES[logits.dtype],
            rows=len(logits),
            vocabulary=chunk.vocabulary,
            stride=logits.stride(0),
            logits=_address(logits),
            scale=chunk.transform.scale,
            cap=chunk.transform.cap or 0.0,
            temperature=chunk.temperature.data_ptr(),
            first_target=chunk.first_target.data_ptr(),
            ids=chunk.ids.data_ptr(),
            distributions=self._distributions.data_ptr(),
            target_values=self._target_values.data_ptr(),
        )


def _native_scores(scores: Tensor) -> _core.HeadScores:
    return _core.HeadScores(_address(scores[0]), _address(scores[1]))


def _address(x: Tensor) -> int:
    if x.numel() > 0 and x.data_ptr() == 0:
        raise TypeError(f"logits: must be a plain tensor, not a {type(x).__name__}")
    return x.data_ptr()
