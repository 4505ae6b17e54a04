"""The places where tokens meet, each with its adapter from Transformers to an operator."""

from treefold.models._model import Model
from treefold.models.mixers._attention import (
    ATTENTION,
    attention_functions,
    attention_obstacle,
    attention_overrides,
    calls_attention,
)
from treefold.models.mixers._convolution import CONVOLUTION
from treefold.models.mixers._delta_rule import DELTA_RULE
from treefold.models.mixers._layers import recurrent_overrides
from treefold.models.mixers._mixer import Context, Fold, Inputs, Mixer, Options, Override, TwoWay

__all__ = [
    "MIXERS",
    "Context",
    "Fold",
    "Inputs",
    "Mixer",
    "Options",
    "Override",
    "TwoWay",
    "attention_functions",
    "attention_obstacle",
    "calls_attention",
    "stand_ins",
]

MIXERS = {mixer.name: mixer for mixer in (ATTENTION, CONVOLUTION, DELTA_RULE)}


def stand_ins(model: Model, fold: Fold) -> list[Override]:
    """What leads all of a model's mixers that we know to `fold`."""
    return [*attention_overrides(model, fold), *recurrent_overrides(model, fold)]
