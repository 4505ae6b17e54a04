"""Sizes a step's pieces by the memory that a GPU has left.

Each piece casts the weights and launches every kernel anew, so few large ones are faster.
"""

import contextlib
from collections.abc import Iterator

import torch

from treefold.models import Job

_GROWS_INTO = 0.5  # of the free memory; the rest is for fragments, and for what a measure misses


class Room:
    """Learns a token's memory from the steps so far. Until then, and on a CPU, it sizes nothing.

    The measure errs high: it counts the gradients, and any higher peak from before the step, since
    resetting that would spoil the user's own statistics.
    """

    def __init__(self) -> None:
        self._bytes_per_token: dict[bool, float] = {}  # by whether there are images

    def max_tokens(self, device: torch.device, images: bool, usual: int, width: int) -> int:
        """`usual` takes about a stock micro-batch's memory. A piece follows at most one row."""
        if images not in self._bytes_per_token:
            return usual
        fitting = _free(device) / self._bytes_per_token[images]
        return int(max(width, min(usual, fitting - width), _GROWS_INTO * fitting - width))

    @contextlib.contextmanager
    def measuring(self, job: Job, images: bool) -> Iterator[None]:
        device = job.model.device
        # Hooks may spread one process's model over several cards, of which we would see one.
        if not _is_measurable(device) or len(getattr(job.model.causal_lm, "hf_device_map", ())) > 1:
            yield
            return
        before = torch.cuda.memory_allocated(device)
        yield
        found = max(torch.cuda.max_memory_allocated(device) - before, 1) / job.plan.open_tokens
        self._bytes_per_token[images] = min(found, self._bytes_per_token.get(images, found))


def _is_measurable(device: torch.device) -> bool:
    return device.type == "cuda"


def _free(device: torch.device) -> float:
    """What the card has free or torch has cached, within any limit on this process."""
    free, total = torch.cuda.mem_get_info(device)
    limit = torch.cuda.get_per_process_memory_fraction(device) * total
    return min(free + torch.cuda.memory_reserved(device), limit) - torch.cuda.memory_allocated(
        device
    )
