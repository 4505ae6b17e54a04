"""What a rewrite gained, and what is left."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from treefold import _layout
from treefold.layout._scopes import Scope
from treefold.layout._typical import Typical

_EXPLAINED = 10
_SUMS = _COPIES, _WRITTEN, _PRODUCTS = "copies", "written", "products"


@dataclass(frozen=True)
class Totals:
    """Bytes and multiply-adds are those of one run, at the report's `sizes`.

    Of an If, they are those of the branch that copies more.
    """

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
    sizes: dict[str, list[int]] = field(default_factory=dict)  # of the inputs with symbols


def totals(scope: Scope, typical: Typical, operators: int, is_after: bool) -> Totals:
    counts = _count(scope, typical, is_after)
    copied = Counter({op: counts[op] for op in counts if op not in _SUMS})
    copies, written, multiply_adds = (counts[key] for key in _SUMS)
    return Totals(
        operators, copies, copied.total(), written, multiply_adds, dict(copied.most_common())
    )


def _count(scope: Scope, typical: Typical, is_after: bool) -> Counter[str]:
    """The sums, and the bytes that each operator copies."""
    graph = scope.after if is_after else scope.before
    survey, nodes = _layout.survey(graph, typical.values, set(), 0), graph.nodes
    counts = Counter({_WRITTEN: survey.written_bytes, _PRODUCTS: survey.multiply_adds})
    for copy in survey.copies:
        counts[nodes[copy.node].op] += copy.bytes
    copies = len(survey.copies)
    for index in typical.inner.keys() & {node.origin for node in nodes}:
        pairs = zip(scope.inner[index], typical.inner[index], strict=True)
        branches = [_count(inner, sizes, is_after) for inner, sizes in pairs]
        copies += sum(branch.pop(_COPIES) for branch in branches)
        counts.update(
            max(branches, key=lambda branch: branch.total() - branch[_WRITTEN] - branch[_PRODUCTS])
        )
    return Counter({key: n * typical.repeats for key, n in counts.items()} | {_COPIES: copies})


def largest_copies(scope: Scope, typical: Typical, outer_repeats: int = 1) -> list[Copy]:
    nodes, repeats = scope.after.nodes, outer_repeats * typical.repeats
    survey = _layout.survey(scope.after, typical.values, scope.unproved, _EXPLAINED)
    copies = [
        Copy(scope.node_names[c.node], nodes[c.node].op, repeats * c.bytes, c.blocker)
        for c in survey.copies[:_EXPLAINED]
    ]
    for index in sorted(typical.inner.keys() & {node.origin for node in nodes}):
        for inner, sizes in zip(scope.inner[index], typical.inner[index], strict=True):
            copies += largest_copies(inner, sizes, repeats)
    return sorted(copies, key=lambda copy: -copy.bytes)[:_EXPLAINED]
