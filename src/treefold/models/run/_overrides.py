"""Changes attributes for a while, and puts back what was there."""

import functools
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager

from treefold.models._undo import Change
from treefold.models.mixers import Override

_ABSENT = object()

# For each attribute, by its owner's id and its name: the value before, then those in force. Threads
# may end theirs in any order.
_values: dict[tuple[int, str], dict[object, object]] = {}
_lock = threading.RLock()


def overriding(overrides: Sequence[Override]) -> AbstractContextManager[None]:
    ticket = object()
    return Change(*(functools.partial(step, overrides, ticket) for step in (_impose, _withdraw)))


def replaced(owner: object, **attributes: object) -> AbstractContextManager[None]:
    """Overrides attributes on one object."""
    return overriding([(owner, name, value) for name, value in attributes.items()])


def _impose(overrides: Sequence[Override], ticket: object) -> None:
    with _lock:
        for owner, name, value in overrides:
            before = {None: vars(owner).get(name, _ABSENT), ticket: value}
            _values.setdefault((id(owner), name), before)[ticket] = value
            vars(owner)[name] = value


def _withdraw(overrides: Sequence[Override], ticket: object) -> None:
    with _lock:
        for owner, name, _ in overrides:
            values = _values.get((id(owner), name))
            if values is None:  # an interrupt came first
                continue
            values.pop(ticket, None)
            latest = next(reversed(values.values()))
            if latest is _ABSENT:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = latest
            if len(values) == 1:
                del _values[id(owner), name]
