"""Finds what keeps a model from folding: in its settings, and by probing it."""

from treefold.models.checks._probe import Verdict
from treefold.models.checks._spot import spot_check
from treefold.models.checks._structure import noise_obstacle, rotary_kinds
from treefold.models.checks._undisturbed import undisturbed
from treefold.models.checks._verdicts import fingerprint, history, needs_probe, verdict

__all__ = [
    "Verdict",
    "fingerprint",
    "history",
    "needs_probe",
    "noise_obstacle",
    "rotary_kinds",
    "spot_check",
    "undisturbed",
    "verdict",
]
