"""Finds the native forest, and the plans made for it, from the table that an op receives."""

import ctypes
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from treefold import _core


@dataclass(slots=True)
class Planned:
    table: bytes
    forest: _core.Forest
    plans: dict[Any, Any] = field(default_factory=dict)


# By storage, which outlives the Python objects that autograd and torch.compile make around it.
_planned: WeakKeyDictionary[torch.UntypedStorage, Planned] = WeakKeyDictionary()


def look_up(table: Tensor) -> Planned:
    """`table` must have passed `check_integers`."""
    # Comparing a few bytes a run is cheap, and catches every way of rewriting a storage.
    content = ctypes.string_at(table.data_ptr(), table.nbytes)
    storage = table.untyped_storage()
    planned = _planned.get(storage)
    if planned is None or planned.table != content:
        planned = _planned[storage] = Planned(content, _core.Forest(table.data_ptr(), len(table)))
    return planned
