"""Finds what keeps a model from folding: in its settings, and by probing it."""

from treefold.models.checks._probe import Verdict
from treefold.models.checks._structure import noise_obstacle, rotary_kinds
from treefold.models.checks._verdicts import history, verdict

__all__ = ["Verdict", "history", "noise_obstacle", "rotary_kinds", "verdict"]
