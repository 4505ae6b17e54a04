"""Lets a piece that runs again draw the random numbers that it drew at first."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from treefold.models._model import Model
from treefold.models._undo import Change
from treefold.models.plan import Piece

_State = dict[torch.device, Tensor]


class Draws:
    """Of one plan. A second pass must differentiate the function that the first one scored."""

    def __init__(self, model: Model) -> None:
        devices = {model.device, *(p.device for p in model.outermost.parameters())}
        self._gpus = [device for device in devices if device.type == "cuda"]
        self._first: dict[int, tuple[Piece, _State]] = {}  # by id, which the piece keeps taken

    @contextmanager
    def of(self, piece: Piece) -> Iterator[None]:
        now = self._state()
        _, first = self._first.setdefault(id(piece), (piece, now))
        if first is now:
            yield
        else:
            with Change(lambda: _restore(first), lambda: _restore(now)):
                yield

    def _state(self) -> _State:
        on_gpus = {gpu: torch.cuda.get_rng_state(gpu) for gpu in self._gpus}
        return on_gpus | {torch.device("cpu"): torch.get_rng_state()}


def _restore(state: _State) -> None:
    for device, own in state.items():
        if device.type == "cuda":
            torch.cuda.set_rng_state(own, device)
        else:
            torch.set_rng_state(own)
