"""Serves the calls that a folded model's backbone gets, in the caller's own layout."""

from treefold.models.calls._arguments import parameters_of
from treefold.models.calls._backbone import find_parts
from treefold.models.calls._caches import CACHES, has_content
from treefold.models.calls._folding import Folding
from treefold.models.calls._head import serve_head
from treefold.models.calls._serve import serve

__all__ = ["CACHES", "Folding", "find_parts", "has_content", "parameters_of", "serve", "serve_head"]
