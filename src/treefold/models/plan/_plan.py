"""A batch's pieces, and the way from their results back to its rows."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from treefold import _core
from treefold.head._head import Targets
from treefold.models.plan import _pieces
from treefold.models.plan._pieces import Piece
from treefold.models.plan._rows import Rows


@dataclass(frozen=True)
class Plan:
    """Which calls of a model a batch takes.

    Attributes:
        pieces: depth first; at least one.
        states: for every token of the rows, the index of its hidden state among all pieces'.
        targets: for every scored token, the index of its target among all pieces'.
    """

    rows: Rows
    max_tokens: int | None
    folded: bool
    pieces: list[Piece]
    states: Tensor
    targets: Tensor

    @property
    def computed_tokens(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def saving(self) -> float:
        tokens = len(self.rows.ids)
        return tokens / self.computed_tokens if self.folded and tokens else 1.0

    @property
    def depths(self) -> list[int]:
        return [piece.depth for piece in self.pieces]

    def in_step_with(self, ranks: list[list[int]]) -> list[Piece]:
        """The pieces, with fillers wherever a rank with one of these `depths` has more to do."""
        own = self.pieces[::-1]
        return [
            own.pop() if own and own[-1].depth == depth else self.filler(depth)
            for depth in _core.merge_depths(ranks)
        ]

    def filler(self, depth: int = 0) -> Piece:
        return _pieces.filler(self.folded, depth)


def folded_plan(rows: Rows, max_tokens: int | None) -> Plan:
    return _plan(rows, max_tokens, True, *_pieces.folded_pieces(rows, max_tokens))


def padded_plan(rows: Rows, kinds: Sequence[object], max_tokens: int | None) -> Plan:
    """Only rows of one kind share a piece."""
    return _plan(rows, max_tokens, False, *_pieces.padded_pieces(rows, kinds, max_tokens))


def _plan(
    rows: Rows, max_tokens: int | None, folded: bool, pieces: list[Piece], states: Tensor
) -> Plan:
    # With nothing to score the model still runs, for the sake of the graph and of other ranks.
    pieces = pieces or [_pieces.filler(folded)]
    empty = torch.tensor(rows.lengths).eq(0).nonzero()[:, 0]
    pieces[-1] = replace(pieces[-1], rows=torch.cat([pieces[-1].rows, empty]))

    sizes = [piece.size for piece in pieces]
    starts = [0, *itertools.accumulate(sizes)]
    all_counts = states.bincount(minlength=starts[-1]).split(sizes)
    target_of, all_targets = _distinct_targets(rows, states, starts)
    pieces = [
        replace(piece, targets=targets, counts=counts)
        for piece, targets, counts in zip(pieces, all_targets, all_counts, strict=True)
    ]
    return Plan(rows, max_tokens, folded, pieces, states, target_of)


def _distinct_targets(
    rows: Rows, states: Tensor, starts: list[int]
) -> tuple[Tensor, list[Targets]]:
    """Rows that share a token and a temperature share a target. `starts` bound pieces' states."""
    at = rows.scored.nonzero()[:, 0]
    temperatures, kind = rows.temperature[at].unique(return_inverse=True)
    distinct, target_of = (states[at] * len(temperatures) + kind).unique(return_inverse=True)
    at = at.new_empty(len(distinct)).scatter_(0, target_of, at)  # any one of a target's tokens
    sources, order = states[at - 1].sort(stable=True)
    at = at[order]

    sizes = torch.searchsorted(sources, torch.tensor(starts)).diff().tolist()
    columns = (x.split(sizes) for x in (sources, rows.ids[at], rows.temperature[at]))
    targets = [
        Targets(source - start, ids, temperature)
        for start, source, ids, temperature in zip(starts[:-1], *columns, strict=True)
    ]
    return order.argsort()[target_of], targets
