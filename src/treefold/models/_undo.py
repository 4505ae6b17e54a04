"""Temporary changes to a model that are undone wherever an interrupt falls.

A `with` statement alone cannot promise that: the interrupt may fall in its own clean-up. So each
change is noted before it is made, and a `@restoring` function around it undoes what is left.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch import nn

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.changes: list[Change] = []


_thread = _Thread()


class Change:
    """A context. `undo` must work after any part of `make`, and after any part of itself."""

    def __init__(self, make: Callable[[], object], undo: Callable[[], object]) -> None:
        self._make, self._undo = make, undo

    def __enter__(self) -> None:
        _thread.changes.append(self)
        try:
            self._make()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        if self in _thread.changes:
            try:
                self._undo()
            except BaseException:
                self._undo()
                raise
            finally:
                _thread.changes.remove(self)


def restoring(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Ends the changes that an exception leaves open in a function."""

    @functools.wraps(function, updated=())
    def run(*args: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        earlier = len(_thread.changes)
        try:
            return function(*args, **keywords)
        except BaseException:
            for change in reversed(_thread.changes[earlier:]):
                change.__exit__()
            raise

    return run


def hooked(
    module: nn.Module, hook: Callable[..., Any], *, before: bool = False, prepend: bool = False
) -> Change:
    """A forward hook, or one that runs `before` the module."""
    hooks = module._forward_pre_hooks if before else module._forward_hooks
    register = module.register_forward_pre_hook if before else module.register_forward_hook

    def remove() -> None:  # not by its handle, which an interrupt may have lost
        for key in [key for key, own in hooks.items() if own is hook]:
            del hooks[key]

    return Change(lambda: register(hook, prepend=prepend), remove)
