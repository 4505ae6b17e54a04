"""Why a model, or a batch, cannot be folded."""

from dataclasses import dataclass

import torch

from treefold._operators.machine import MachineError

# These say nothing about a model, so no check may take them for an obstacle.
MACHINE_FAULTS = MachineError, torch.OutOfMemoryError, torch.AcceleratorError


@dataclass(frozen=True)
class Obstacle:
    cause: str  # of the model: "it has ..."
    cure: str | None = None

    def __str__(self) -> str:
        return self.cause if self.cure is None else f"{self.cause}; {self.cure}"


class CannotFold(RuntimeError):
    """An obstacle that shows only while the model runs. Takes the `Obstacle`."""
