"""Finds recurrent layers by the functions that they call, and stands in for those.

From Transformers 5.15 a layer looks its functions up in its Python module, which all models of a
family share. It passes the keyword `seq_idx` on to them, so that is where its `Site` travels. A
call without one goes to the stock function.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

from treefold.models._model import Model
from treefold.models.mixers import _older_layers
from treefold.models.mixers._convolution import causal_conv1d
from treefold.models.mixers._delta_rule import gated_delta_rule, mamba2_scan
from treefold.models.mixers._key_heads import unrepeated
from treefold.models.mixers._mixer import Fold, Override
from treefold.models.mixers._site import Site

_Function = Callable[..., Any]

_STAND_INS: dict[str, _Function] = {
    "causal_conv1d_fn": causal_conv1d,
    "torch_chunk_gated_delta_rule": gated_delta_rule,
    "mamba2_chunk_scan": mamba2_scan,
    # A fused kernel may decline, and the layer then calls the convolution and the scan.
    "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,
}
# In later versions a layer calls these helpers, which pass its keywords on to those functions.
_BEHIND = {"causal_conv1d_forward": "causal_conv1d_fn", "mamba2_scan_forward": "mamba2_chunk_scan"}


def recurrent_overrides(model: Model, fold: Fold) -> list[Override]:
    by_class = {kind: _functions_of(kind) for kind in set(map(type, model.modules))}
    overrides: list[Override] = [
        (home, name, functools.partial(_dispatch, getattr(home, name), _STAND_INS[name]))
        for home, name in {function for functions in by_class.values() for function in functions}
    ]
    for layer in model.modules:
        if _older_layers.is_one(layer):
            overrides += _older_layers.overrides(Site(fold, layer))
        elif functions := by_class[type(layer)]:
            overrides.append(_passing(layer, "seq_idx", Site(fold, layer)))
            if any(_STAND_INS[name] is gated_delta_rule for _, name in functions):
                overrides += unrepeated(layer)
    return overrides


def _passing(layer: nn.Module, name: str, value: object) -> Override:
    """Adds a keyword to a layer's calls. With a partial, torch.compile would make a graph each."""
    own = layer.forward

    def forward(*args: Any, **keywords: Any) -> Any:
        return own(*args, **{**keywords, name: value})

    return layer, "forward", forward


def _functions_of(kind: type[nn.Module]) -> list[tuple[ModuleType, str]]:
    """The known functions that a class's forward pass looks up, and where."""
    forwards = (vars(base).get("forward") for base in kind.__mro__)
    return [found for forward in forwards for found in _looked_up_by(forward)]


@functools.lru_cache(maxsize=1024)
def _looked_up_by(forward: Any) -> list[tuple[ModuleType, str]]:
    function = inspect.unwrap(forward)
    if not inspect.isfunction(function):
        return []
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    names = _STAND_INS.keys() & {_BEHIND.get(name, name) for name in function.__code__.co_names}
    return [(home, name) for name in names if home and callable(getattr(home, name, None))]


def _dispatch(stock: _Function, stand_in: _Function, /, *args: Any, **keywords: Any) -> Any:
    site = keywords.get("seq_idx")
    return stand_in(site, *args, **keywords) if isinstance(site, Site) else stock(*args, **keywords)
