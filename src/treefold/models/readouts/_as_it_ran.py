"""Recomputes an output layer in the state in which it ran."""

import copy
from typing import Any

from torch import Tensor, nn

from treefold.models._undo import Change, restoring
from treefold.models.readouts._readout import Project


def as_it_is_now(project: Project, layer: nn.Module, sharded: bool) -> Project:
    """`project`, with the attributes, hooks and submodules that `layer` has at present.

    An adapter's scale, say, may have been put back by the time of the backward pass.
    """
    kept = [(vars(module), _state(module, sharded)) for module in layer.modules()]

    @restoring
    def run(states: Tensor) -> Tensor:
        later = [(own, dict(own), _differences(own, state)) for own, state in kept]

        def go_back() -> None:
            for own, _, changed in later:
                for name, value in changed.items():
                    _put(own, name, value)

        def go_forward() -> None:
            for own, now, changed in later:
                for name in changed:
                    _put(own, name, now.get(name, _ABSENT))

        with Change(go_back, go_forward):
            return project(states)

    return run


_ABSENT = object()


def _state(module: nn.Module, sharded: bool) -> dict[str, Any]:
    state = {name: copy.copy(x) if _is_container(x) else x for name, x in vars(module).items()}
    state.setdefault("forward", _ABSENT)
    if sharded:  # FSDP puts the weights in place itself
        return {n: x for n, x in state.items() if n != "_parameters" and not isinstance(x, Tensor)}
    return state


def _differences(own: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in state.items() if not _same(own.get(name, _ABSENT), x)}


def _same(now: Any, kept: Any) -> bool:
    if not _is_container(kept) or type(now) is not type(kept):
        return now is kept
    contents = ([*x, *x.values()] if isinstance(x, dict) else x for x in (now, kept))
    return len(now) == len(kept) and all(a is b for a, b in zip(*contents, strict=True))


def _is_container(x: object) -> bool:
    return isinstance(x, dict | list | set)


def _put(own: dict[str, Any], name: str, value: object) -> None:
    if value is _ABSENT:
        own.pop(name, None)
    else:
        own[name] = value
