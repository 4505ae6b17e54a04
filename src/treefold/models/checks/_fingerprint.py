"""Describes what a model's forward pass depends on, but for the values of its weights.

It is taken at every call, so it never waits for a device. Functions and objects are described by
what they hold, not by their address: one that is made anew for each call then changes nothing.
"""

import functools
from collections.abc import Hashable, Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, nn

from treefold.models._model import Model, is_wrapper
from treefold.models.mixers import attention_functions

# A module's id with the name of an attribute, or with one of the things that a hook holds.
Place: TypeAlias = tuple[int, Hashable]

_DEPTH = 4  # references followed from an attribute
_ITEMS = 256  # a longer container counts by its length
_LOGGED = 2  # items that count of a list that a hook or an object holds, as it is often a log
_SCALARS = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})

# The objects of these packages keep books, which change in every step.
_OPAQUE = {"torch", "accelerate", "deepspeed", "transformers", "logging", "threading"}
_IGNORED = frozenset(vars(nn.Module())) | {
    *("gradient_checkpointing", "_gradient_checkpointing_func", "use_cache"),
    *("_require_grads_hook", "_require_grads_hooks", "_output_capturing_hooks_installed"),
    *("max_seq_len_cached", "rope_deltas", "generation_config", "_treefold_layer"),
}


def settings(model: Model, written: Iterable[Place] = ()) -> dict[Place, Hashable]:
    """All but the training mode. `written` places are those that a forward pass itself changes."""
    describe = _Describer()
    found: dict[Place, Hashable] = {}
    for module in model.modules:
        own, number = vars(module), id(module)
        found[number, "__class__"] = describe(type(module))
        if not is_wrapper(type(module)):
            for name in own.keys() - _IGNORED:
                value = own[name]
                if type(value) in _SCALARS:
                    found[number, name] = value
                elif not isinstance(value, Tensor) or _is_switch(value):
                    found[number, name] = describe(value)
            for name, value in own["_buffers"].items():
                if value is not None and _is_switch(value):
                    found[number, name] = value.item()
        if own["_forward_pre_hooks"] or own["_forward_hooks"]:
            hooks = _hooks(own["_forward_pre_hooks"], own["_forward_hooks"])
            found.update(describe.hooks(number, hooks))

    everywhere = nn.modules.module
    hooks = _hooks(everywhere._global_forward_pre_hooks, everywhere._global_forward_hooks)
    found.update(describe.hooks(0, hooks))
    found[0, "order"] = tuple(map(id, model.modules))
    found[0, "attention"] = tuple(map(describe, attention_functions(model)))
    autocast = torch.is_autocast_enabled(kind := model.device.type)
    found[0, "arithmetic"] = (
        model.device,
        model.first_weight.dtype,
        autocast and torch.get_autocast_dtype(kind),
    )
    for place in written:
        found.pop(place, None)
    return found


def _hooks(*tables: dict[int, Any]) -> list[object]:
    """Without those that Transformers adds when it first needs them, which change no value."""
    hooks = (hook for table in tables for hook in table.values())
    return [hook for hook in hooks if _package(getattr(hook, "__module__", "")) != "transformers"]


def _is_switch(x: Tensor) -> bool:
    """Whether it is one number that can be read at no cost, and is not a weight."""
    return type(x) is Tensor and x.numel() == 1 and x.is_cpu and not x.requires_grad


class _Describer:
    """Its descriptions keep no part of a model alive."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, int], tuple[object, Hashable]] = {}

    def __call__(self, value: Any, depth: int = _DEPTH) -> Hashable:
        if type(value) in _SCALARS:
            scalar: Hashable = value
            return scalar
        key = id(value), depth
        if key not in self._seen:
            self._seen[key] = value, self._describe(value, depth)  # the value keeps its id taken
        return self._seen[key][1]

    def hooks(self, owner: int, hooks: list[object]) -> Iterator[tuple[Place, Hashable]]:
        """Part by part, so that a hook's notes do not hide its switches."""
        for order, hook in enumerate(hooks):
            whole = self(hook)
            parts = whole if isinstance(whole, tuple) else (whole,)  # a hook may be a module
            yield from (((owner, (order, parts[0], n)), part) for n, part in enumerate(parts))

    def _describe(self, value: Any, depth: int) -> Hashable:
        if isinstance(value, nn.Module | ModuleType):
            return id(value)
        if isinstance(value, Tensor):
            return value.item() if _is_switch(value) else None
        if isinstance(value, int | float | str):  # of a subclass, such as an enumeration
            return value
        kind = value.__code__ if isinstance(value, FunctionType) else id(type(value))
        if isinstance(value, type):
            kind = id(value)
        if depth == 0:
            return kind
        return kind, *(self(part, depth - 1) for part in _parts(value, depth == _DEPTH))


def _parts(value: Any, outermost: bool) -> Iterator[object]:
    if isinstance(value, list) and not outermost:
        yield from value[:_LOGGED]
    elif isinstance(value, dict | list | tuple | set | frozenset):
        yield len(value)
        if len(value) <= _ITEMS:
            yield from tuple(value)
            yield from tuple(value.values()) if isinstance(value, dict) else ()
    elif isinstance(value, FunctionType):
        yield from value.__defaults__ or ()
        for cell in value.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # not assigned yet
                yield None
        own = _package(value.__globals__.get("__name__")) not in _OPAQUE
        for name in _names(value.__code__):
            found = value.__globals__.get(name)
            if own and found is not None:
                yield found
            elif isinstance(found, FunctionType):  # which a user may have replaced
                yield id(found.__code__)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, type):
        if outermost:
            yield getattr(value, "forward", None)
        for base in value.__mro__[:-1]:
            if _package(base.__module__) not in _OPAQUE:
                for name, x in vars(base).items():
                    if type(x) in _SCALARS and not name.startswith("__"):
                        yield x
                    elif isinstance(x, FunctionType):  # by its code alone, as there are many
                        yield id(x.__code__)
    elif _is_open(cast(Hashable, type(value))):
        for name, x in tuple(getattr(value, "__dict__", {}).items()):
            if name not in _IGNORED:
                yield x
    elif isinstance(value, BuiltinFunctionType):
        yield value.__name__


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


@functools.lru_cache(maxsize=1024)
def _is_open(kind: Any) -> bool:
    """Whether the attributes of such an object are settings."""
    if hasattr(kind, "_attn_implementation"):  # a config
        return True
    opaque = any(_package(base.__module__) in _OPAQUE for base in kind.__mro__)
    return not opaque and kind is not BuiltinFunctionType


def _package(module: object) -> str:
    return str(module).partition(".")[0]
