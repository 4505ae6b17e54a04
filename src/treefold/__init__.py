"""Compute each distinct token of a batch once."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treefold import dualkv
    from treefold.attention import attention
    from treefold.forest import Forest, Packed, pack, split
    from treefold.models import Scores, backward, fold, score, unfold
    from treefold.recurrence import convolve, delta_rule

__version__ = "0.1.0"

__all__ = [
    "Forest",
    "Packed",
    "Scores",
    "attention",
    "backward",
    "convolve",
    "delta_rule",
    "dualkv",
    "fold",
    "pack",
    "score",
    "split",
    "unfold",
]

_HOMES = {
    "Forest": "forest",
    "Packed": "forest",
    "Scores": "models",
    "attention": "attention",
    "backward": "models",
    "convolve": "recurrence",
    "delta_rule": "recurrence",
    "fold": "models",
    "pack": "forest",
    "score": "models",
    "split": "forest",
    "unfold": "models",
}


def _load(name: str) -> object:
    """Imports a public name on first use, so that the tools and `--help` never wait for torch."""
    if name not in (*__all__, "trl"):  # which needs an extra, and so is not for `import *`
        raise AttributeError(f"module 'treefold' has no attribute {name!r}")
    module = importlib.import_module(f"treefold.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        # Importing the subpackage `attention` would hide the function of that name.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


globals().update(__getattr__=_load, __dir__=lambda: sorted({*globals(), *__all__}))
sys.modules[__name__].__class__ = _Package
