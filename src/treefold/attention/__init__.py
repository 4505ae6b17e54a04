"""Attention over a prefix forest. The public name is `treefold.attention`, the function."""

from treefold.attention._function import attention

__all__ = ["attention"]
