"""Recurrences over a prefix forest: the delta rule and the convolution."""
