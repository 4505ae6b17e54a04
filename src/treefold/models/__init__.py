"""Runs Transformers models on folded batches. The public names are in `treefold`."""

from treefold.models._backward import backward
from treefold.models._score import Scores, score

__all__ = ["Scores", "backward", "score"]
