"""One call of a model with its mixers replaced, which they are again in each recomputation."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from treefold.attention._kept import KeepingLayer, keeping_contexts
from treefold.head._chunk import upload
from treefold.models._model import Model
from treefold.models._undo import restoring
from treefold.models.mixers import Fold, Override, stand_ins
from treefold.models.run._overrides import overriding

# Where Transformers' layers and torch's CheckpointWrapper keep their checkpoint function.
_CHECKPOINT_FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")


class Tokens(Protocol):
    """A packed batch, or one rank's slice of it."""

    input_ids: Tensor
    position_ids: Tensor


@restoring
def call_folded(model: Model, packed: Tokens, fold: Fold, keep_attention: bool = False) -> Any:
    """The model's outputs for the packed tokens, as one row."""
    mixers = stand_ins(model, fold)
    fold.expects_graph = torch.is_grad_enabled()
    fold.trains = model.needs_gradients()
    keep = keep_attention and fold.expects_graph
    recomputed = [*mixers, (fold, "expects_graph", False)]
    checkpoints = [
        (module, name, functools.partial(_checkpoint, own, recomputed, keep))
        for module in model.modules
        for name in _CHECKPOINT_FUNCTIONS
        if (own := vars(module).get(name))
    ]
    with overriding([*mixers, *checkpoints]):
        ids = packed.input_ids[None]
        # Without a mask, Transformers would take every fork for the start of a new sequence.
        return model(
            ids,
            torch.ones_like(ids),
            position_ids=upload(packed.position_ids[None], model.device),
            treefold=fold,
        )


def _checkpoint(
    own: Callable[..., Any],
    mixers: list[Override],
    keep: bool,
    layer: Callable[..., Any],
    /,
    *args: Any,
    **kw: Any,
) -> Any:
    if keep and not torch.compiler.is_compiling():
        layer = KeepingLayer(layer)
    elif keep and "context_fn" not in getattr(own, "keywords", ()):
        kw["context_fn"] = keeping_contexts

    def run(*args: Any, **keywords: Any) -> Any:
        # Asked anew: a graph break in the layer makes the whole checkpoint run uncompiled.
        if torch.compiler.is_compiling():  # the recomputation is then part of the compiled graph
            return layer(*args, **keywords)
        return _call_with(mixers, layer, args, keywords)

    return own(run, *args, **kw)


@restoring
def _call_with(
    mixers: list[Override], layer: Callable[..., Any], args: Any, keywords: dict[str, Any]
) -> Any:
    with overriding(mixers):
        return layer(*args, **keywords)
