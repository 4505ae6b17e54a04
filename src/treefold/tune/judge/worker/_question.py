"""What the referee hands to a runner."""

from dataclasses import dataclass
from typing import Any

import torch

from treefold.tune.judge.worker._memory import Slot


@dataclass(frozen=True)
class Question:
    seed: int
    """For a model that draws random numbers. It says nothing of the inputs."""
    shape: int
    size: int
    handle: bytes
    inputs: list[Any]
    """The arguments, the model's state and the outputs' gradients, with a slot for each tensor."""
    differentiated: list[str]
    results: dict[str, Slot | None]
    """Where each result goes, by name; None for one that is no tensor."""
    narrowest: torch.dtype
    """The narrowest type that may go into a matrix product."""
