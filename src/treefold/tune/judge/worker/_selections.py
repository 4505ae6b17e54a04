"""Finds the values from which the reference chose its indices, so that ties can be told."""

from dataclasses import dataclass
from typing import Any

import torch

from treefold.tune.judge.worker._operators import Mode

_SELECTING = ("argmax", "argmin", "kthvalue", "max", "median", "min", "sort", "topk")


@dataclass(frozen=True)
class Selection:
    scores: torch.Tensor
    axis: int
    indices: torch.Tensor

    def gave(self, result: torch.Tensor) -> bool:
        """Whether a result is these indices, in any shape or type."""
        return result.dtype != torch.bool and torch.equal(
            result.flatten().to(self.indices), self.indices.flatten()
        )

    def _shaped(self, indices: torch.Tensor) -> torch.Tensor:
        shape = list(self.scores.shape)
        shape[self.axis] = -1
        return indices.to(self.indices).reshape(shape)

    def fault(self, indices: torch.Tensor) -> str | None:
        """What no tie could cause."""
        size = self.scores.shape[self.axis]
        ordered = self._shaped(indices).sort(self.axis).values
        if len(outside := ordered[(ordered < 0) | (ordered >= size)]):
            return f"It holds the index {int(outside[0])}, which is not in 0 to {size - 1}."
        if (ordered.diff(dim=self.axis) == 0).any():
            return "It picks an element twice."
        return None

    def picked(self, indices: torch.Tensor) -> torch.Tensor:
        return self.scores.gather(self.axis, self._shaped(indices)).reshape(indices.shape)


class Selections(Mode):
    def __init__(self, wanted: bool) -> None:
        super().__init__()
        self._selecting = _SELECTING if wanted else ()
        self.made: list[Selection] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        gives_indices = func._opname.startswith("arg") or isinstance(result, tuple)
        if func._opname in self._selecting and gives_indices and args[0].dim() and args[0].numel():
            given = {each.name: each.default_value for each in func._schema.arguments}
            given |= dict(zip(given, args, strict=False)) | (kwargs or {})
            scores, axis = args[0].detach().clone(), given["dim"]
            if axis is None:
                scores, axis = scores.flatten(), 0
            if not given.get("stable"):  # which leaves no choice among ties
                indices = result[1] if isinstance(result, tuple) else result
                self.made.append(Selection(scores, axis, indices.clone()))
        return result
