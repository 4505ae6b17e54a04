"""Finds what keeps a model from folding: in its settings, and by probing it."""

from treefold.models.checks._image_probe import image_obstacle
from treefold.models.checks._noise import Noise, find_noise, noise_obstacle
from treefold.models.checks._probe import Verdict
from treefold.models.checks._spot import spot_check
from treefold.models.checks._structure import rotary_kinds
from treefold.models.checks._undisturbed import undisturbed
from treefold.models.checks._verdicts import fingerprint, history, needs_probe, verdict

__all__ = [
    "Noise",
    "Verdict",
    "find_noise",
    "fingerprint",
    "history",
    "image_obstacle",
    "needs_probe",
    "noise_obstacle",
    "rotary_kinds",
    "spot_check",
    "undisturbed",
    "verdict",
]
