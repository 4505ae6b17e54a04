"""Keeps a delta net from copying q and k for each value head, which our operator does not need.

The layer repeats them `num_v_heads // num_k_heads` times. So its `forward` is shown equal numbers.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable

from torch import nn

from treefold.models.mixers._mixer import Override

_KEY_HEADS, _VALUE_HEADS = "num_k_heads", "num_v_heads"


def unrepeated(layer: nn.Module) -> list[Override]:
    """Nothing, for a layer that is built otherwise: repeated heads are slower, but right."""
    methods = {
        (name, method)
        for base in type(layer).__mro__
        for name, method in vars(base).items()
        if name != "__init__" and inspect.isfunction(method) and _read_before(method)
    }
    forwards = (_read_before(method) for name, method in methods if name == "forward")
    if set().union(*forwards) != {_VALUE_HEADS}:
        return []
    twin = object.__new__(type(layer))  # shows the true number to the other methods
    vars(twin).update(vars(layer))
    others = {name for name, _ in methods} - {"forward"}
    return [
        (layer, _KEY_HEADS, getattr(layer, _VALUE_HEADS)),
        *((layer, name, getattr(twin, name)) for name in others),
    ]


@functools.lru_cache(maxsize=1024)
def _read_before(method: Callable[..., object]) -> frozenset[str]:
    """The attributes that a method reads just before it reads the number of key heads."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    if code is None or _KEY_HEADS not in code.co_names:
        return frozenset()
    reads = (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_ATTR")
    return frozenset(a for a, b in itertools.pairwise(["", *reads]) if b == _KEY_HEADS)
