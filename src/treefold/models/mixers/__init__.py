"""The places where tokens meet, each with its adapter from Transformers to an operator."""

from treefold.models.mixers._attention import ATTENTION, attention_overrides
from treefold.models.mixers._mixer import Context, Fold, Inputs, Mixer, Options, Override

MIXERS = (ATTENTION,)

__all__ = [
    "MIXERS",
    "Context",
    "Fold",
    "Inputs",
    "Mixer",
    "Options",
    "Override",
    "attention_overrides",
]
