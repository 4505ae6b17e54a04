"""What a rewrite gained, and what is left."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from treefold import _layout

_EXPLAINED = 10


@dataclass(frozen=True)
class Totals:
    """Bytes and multiply-adds are those of one run, with every symbolic size at 1."""

    operators: int
    copies: int
    copied_bytes: int
    written_bytes: int
    multiply_adds: int
    copied_bytes_by_operator: dict[str, int]


@dataclass(frozen=True)
class Copy:
    node: str
    operator: str
    bytes: int
    blocker: str


@dataclass(frozen=True)
class Report:
    before: Totals
    after: Totals
    largest_copies: list[Copy]
    not_avoided: dict[str, int]  # how many nodes of each operator to avoid remain
    proofs: int
    checked_runs: int  # 0 if the result was not checked
    largest_difference: float
    notes: list[str]
    checked_tensors: int = 0
    exact: bool = False  # whether only rewrites that keep every bit were made


def totals(graph: _layout.Graph, operators: int) -> Totals:
    survey, nodes = _layout.survey(graph, set(), 0), graph.nodes
    copied: Counter[str] = Counter()
    for copy in survey.copies:
        copied[nodes[copy.node].op] += copy.bytes
    return Totals(
        operators,
        len(survey.copies),
        copied.total(),
        survey.written_bytes,
        survey.multiply_adds,
        dict(copied.most_common()),
    )


def largest_copies(result: _layout.Rewritten, names: Sequence[str]) -> list[Copy]:
    nodes = result.graph.nodes
    copies = _layout.survey(result.graph, result.unproved, _EXPLAINED).copies[:_EXPLAINED]
    return [Copy(names[c.node], nodes[c.node].op, c.bytes, c.blocker) for c in copies]
