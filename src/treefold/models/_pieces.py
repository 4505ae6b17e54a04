"""Cuts a batch into pieces of whole rows, each one call of the model."""

import itertools
from collections import deque
from collections.abc import Sequence

import torch

from treefold.forest import Packed


def folded_pieces(packed: Packed, max_tokens: int) -> list[list[int]]:
    """The cuts of the rows' depth-first order that repeat the fewest tokens. No row is empty."""
    ends = packed._index[torch.tensor(packed._lengths).cumsum(0) - 1] + 1
    order = ends.argsort(stable=True).tolist()
    end = ends[order].tolist()
    # In this order the rows a to b fold to end[b] - origin[a] tokens.
    origin = [end[i] - packed._lengths[row] for i, row in enumerate(order)]

    # best[b] is the least (tokens, pieces) for the first b rows. `starts` holds the rows at which
    # the last piece may begin, cheapest first.
    best, start_of = [(0, 0)], []
    starts: deque[tuple[int, int, int]] = deque()
    for b in range(len(order)):
        start = (best[b][0] - origin[b], best[b][1] + 1, b)
        while starts and starts[-1][:2] >= start[:2]:
            starts.pop()
        starts.append(start)
        while end[b] - origin[starts[0][2]] > max_tokens:
            starts.popleft()
        tokens, count, a = starts[0]
        best.append((tokens + end[b], count))
        start_of.append(a)

    cuts = [len(order)]
    while cuts[-1] > 0:
        cuts.append(start_of[cuts[-1] - 1])
    return [order[a:b] for a, b in itertools.pairwise(reversed(cuts))]


def padded_pieces(
    lengths: list[int], kinds: Sequence[object], max_tokens: int | None
) -> list[list[int]]:
    """Rows of similar length and one kind, shortest first. Padding counts against the budget."""
    pieces: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        if (
            not pieces
            or kinds[row] != kinds[pieces[-1][0]]
            or (max_tokens is not None and (len(pieces[-1]) + 1) * lengths[row] > max_tokens)
        ):
            pieces.append([])
        pieces[-1].append(row)
    return pieces
