"""Runs a plan's pieces through a model, forward and backward, and leaves the model as it was."""

from treefold.models.run._call import call_folded
from treefold.models.run._draws import Draws
from treefold.models.run._encoder import Encoder, two_way_of
from treefold.models.run._overrides import overriding, replaced
from treefold.models.run._update import LossFunction, Update
from treefold.models.run._walk import Walk

__all__ = [
    "Draws",
    "Encoder",
    "LossFunction",
    "Update",
    "Walk",
    "call_folded",
    "overriding",
    "replaced",
    "two_way_of",
]
