"""What a folded model keeps between calls."""

import threading
from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass(eq=False)
class Folding:
    """Shared by a head and its backbone, which each have it as their attribute `FOLDING`."""

    head: nn.Module  # the Transformers model, which may be its own backbone
    strict: bool = False
    share_dropout: bool = True
    is_on: bool = False
    is_asked_for: bool = True  # if not, its warning is not one that users make an error
    paused: bool = False  # while treefold itself calls the model
    for_the_head: dict[str, Any] = field(default_factory=dict)  # the arguments of its present call
    spread: Any = None  # of the backbone's outputs in that call, if it has folded
    tokens: int = 0  # in all batches so far, without their padding
    computed: int = 0  # of those
    turn: Any = field(default_factory=threading.RLock)  # a folded call changes the modules

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"turn": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, turn=threading.RLock())
