"""Recurrences over a prefix forest: the delta rule and the convolution."""

from treefold.recurrence._convolve import convolve
from treefold.recurrence._delta_rule import delta_rule

__all__ = ["convolve", "delta_rule"]
