"""Time, peak memory and attention kernels, observed while an update runs."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Usage:
    seconds: float = 0.0
    peak_bytes: int = 0  # of tensors: the weights, and all that the update allocates


@contextlib.contextmanager
def metered(model: Any) -> Iterator[Usage]:
    usage, device = Usage(), model.device
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        start = time.perf_counter()
        yield usage
        torch.cuda.synchronize(device)
        usage.seconds = time.perf_counter() - start
        usage.peak_bytes = torch.cuda.max_memory_allocated(device)
        return
    # The process's own peak would charge the second way for the heap that the first left.
    with _events(memory=True) as events:
        start = time.perf_counter()
        yield usage
        usage.seconds = time.perf_counter() - start
    changes = sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns())
    weights = sum(t.nbytes for t in itertools.chain(model.parameters(), model.buffers()))
    usage.peak_bytes = max(itertools.accumulate((e.nbytes() for e in changes), initial=weights))


@contextlib.contextmanager
def operators() -> Iterator[set[str]]:
    """On exit, the set holds the name of every operator that ran."""
    names: set[str] = set()
    with _events(memory=False) as events:
        yield names
    names.update(event.name() for event in events)


@contextlib.contextmanager
def _events(*, memory: bool) -> Iterator[list[Any]]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs a missing GPU as an error
    events: list[Any] = []
    with torch.autograd.profiler.profile(profile_memory=memory, use_kineto=True) as profile:
        yield events
    events += profile.kineto_results.events()
