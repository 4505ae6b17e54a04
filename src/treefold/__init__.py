"""Compute each distinct token of a batch once."""

from treefold import dualkv
from treefold.attention import attention
from treefold.forest import Forest, Packed, pack
from treefold.models import Scores, backward, score

__version__ = "0.1.0"

__all__ = ["Forest", "Packed", "Scores", "attention", "backward", "dualkv", "pack", "score"]
