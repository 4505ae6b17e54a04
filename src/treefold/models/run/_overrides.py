"""Changes attributes for a while, and puts back what was there."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from treefold.models.mixers import Override

_ABSENT = object()

# For each attribute, by its owner's id and its name: the value before, then those in force. Threads
# may end theirs in any order.
_values: dict[tuple[int, str], dict[object, object]] = {}
_lock = threading.RLock()


@contextmanager
def overriding(overrides: Sequence[Override]) -> Iterator[None]:
    ticket = object()
    try:
        with _lock:
            for owner, name, value in overrides:
                before: dict[object, object] = {None: vars(owner).get(name, _ABSENT)}
                _values.setdefault((id(owner), name), before)[ticket] = value
                vars(owner)[name] = value
        yield
    finally:
        with _lock:
            for owner, name, _ in overrides:
                _withdraw(owner, name, ticket)


def replaced(owner: object, **attributes: object) -> AbstractContextManager[None]:
    """Overrides attributes on one object."""
    return overriding([(owner, name, value) for name, value in attributes.items()])


def _withdraw(owner: object, name: str, ticket: object) -> None:
    values = _values.get((id(owner), name), {})
    if ticket not in values:  # an interrupt came first
        return
    del values[ticket]
    latest = next(reversed(values.values()))
    if latest is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = latest
    if len(values) == 1:
        del _values[id(owner), name]
