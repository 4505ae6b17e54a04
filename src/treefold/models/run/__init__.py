"""Runs a plan's pieces through a model, forward and backward, and leaves the model as it was."""

from treefold.models.run._call import call_folded
from treefold.models.run._overrides import overriding, replaced
from treefold.models.run._update import LossFunction, Update
from treefold.models.run._walk import Walk

__all__ = ["LossFunction", "Update", "Walk", "call_folded", "overriding", "replaced"]
