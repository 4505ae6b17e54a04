"""Cuts a batch into pieces, each one call of the model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from treefold import _core
from treefold.forest import Forest, Packed, pack
from treefold.head._head import Targets
from treefold.models.plan._images import Images
from treefold.models.plan._rows import Rows
from treefold.recurrence._plans import entries

_NO_LIMIT = 2**31 - 1
# A large piece of padded rows has at most this many slots for each token.
_SLOTS_PER_TOKEN, _LARGE_PIECE = 16, 2**16
# Images that several pieces need are held, up to `max_tokens` of their tokens or this many.
_HELD_IMAGE_TOKENS = 4096


def _nothing() -> Tensor:
    return torch.zeros(0, dtype=torch.int64)


def _no_targets() -> Targets:
    return Targets(_nothing(), _nothing(), _nothing().float())


@dataclass(frozen=True)
class Piece:
    """See csrc/forest/pieces.h. A piece of padded rows has depth 0, and so no context."""

    tokens: Packed | tuple[Tensor, Tensor]  # or ids padded on the right, and their mask
    rows: Tensor  # that end in it
    depth: int = 0
    path: Tensor = field(default_factory=_nothing)
    held: bool = False  # whether the next piece is below it
    exits: Tensor = field(default_factory=_nothing)  # its tokens from which pieces below fork
    entries: tuple[Tensor, ...] = ()  # for each piece above, which of its exits this one forks from
    targets: Targets = field(default_factory=_no_targets)  # all that its hidden states predict
    counts: Tensor = field(default_factory=_nothing)  # for each of those, the rows that it serves
    sources: Tensor = field(default_factory=_nothing)  # for each input, a token of the rows, or -1
    holds: tuple[int, ...] = ()  # the images that it encodes for the pieces below it

    @property
    def is_folded(self) -> bool:
        return isinstance(self.tokens, Packed)

    @property
    def packed(self) -> Packed:
        assert isinstance(self.tokens, Packed)
        return self.tokens

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the model's input."""
        if isinstance(self.tokens, Packed):
            return 1, len(self.tokens.input_ids)
        return tuple(self.tokens[0].shape)

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def reach(self) -> int:
        """One more than its largest position."""
        if isinstance(self.tokens, Packed):
            return int(self.tokens.position_ids.max()) + 1
        return self.shape[1]


# The pieces and, for every token of the rows, the index of its hidden state among all of theirs.
Cut = tuple[list[Piece], Tensor]


def folded_pieces(rows: Rows, max_tokens: int | None) -> Cut:
    """Every distinct token is in exactly one piece."""
    packed = pack(rows.keys())
    lengths = torch.tensor(rows.lengths, dtype=torch.int64)
    last_tokens = torch.full_like(lengths, -1)
    last_tokens[lengths > 0] = packed._index[lengths.cumsum(0)[lengths > 0] - 1]
    table = packed.forest._table
    sources = torch.empty_like(packed.input_ids)
    sources[packed._index] = torch.arange(len(rows.ids))  # any one of those that share it
    whole = _nothing().int() if rows.images is None else rows.images.spans_in(sources).flatten()
    cuts = _core.cut_into_pieces(
        _core.Forest(table.data_ptr(), len(table)),
        last_tokens.int().numpy(),
        min(max_tokens or _NO_LIMIT, _NO_LIMIT),
        whole.numpy(),
    )

    pieces, states, done = [], torch.empty_like(packed.input_ids), 0
    no_sequences = np.zeros(0, dtype=np.int32)
    for number, (depth, *arrays) in enumerate(cuts, 1):
        table, tokens, path, ending = map(torch.from_numpy, arrays)
        ids, positions = rows.ids[sources[tokens]], packed.position_ids[tokens]
        own = Packed(ids, positions, Forest(table, "cpu"), no_sequences, no_sequences)
        held = number < len(cuts) and cuts[number][0] > depth
        pieces.append(Piece(own, ending, depth, path, held, sources=sources[tokens][None]))
        states[tokens] = torch.arange(done, done := done + len(tokens))
    pieces, states = _with_forks(pieces), states[packed._index]
    if rows.images is None or not (common := _common_images(rows.images, pieces, max_tokens)):
        return pieces, states
    # A filler above all others encodes those. Its backward pass is the last, and has their sums.
    holder = replace(filler(folded=True), holds=common)
    return [holder, *(replace(p, depth=p.depth + 1) for p in pieces)], states + holder.size


def _common_images(images: Images, pieces: list[Piece], max_tokens: int | None) -> tuple[int, ...]:
    """Those in several pieces, the most used first, while there is room to hold them."""
    uses = Counter(number for piece in pieces for number in images.among(piece.sources))
    common, room = [], max(max_tokens or 0, _HELD_IMAGE_TOKENS)
    for number, count in uses.most_common():
        if count > 1 and room > 0:
            common.append(number)
            room -= images.distinct[number].tokens
    return tuple(common)


def _with_forks(pieces: list[Piece]) -> list[Piece]:
    """Fills in `exits` and `entries`."""
    exits: list[set[int]] = [set() for _ in pieces]
    forks: list[dict[int, list[int]]] = []  # for each piece, by the number of each piece above it
    above: list[tuple[int, Tensor]] = []  # those numbers, each with its part of the context
    latest: dict[int, int] = {}  # by depth
    for number, piece in enumerate(pieces):
        latest[piece.depth] = number
        forks.append({})
        if piece.depth == 0:
            continue
        above[piece.depth - 1 :] = [(latest[piece.depth - 1], piece.path)]
        at = torch.tensor(entries(piece.packed.forest._table), dtype=torch.int64)
        for owner, path in above:
            forks[-1][owner] = path[at[(at >= 0) & (at < len(path))]].tolist()
            exits[owner].update(forks[-1][owner])
            at = at - len(path)

    ascending = [torch.tensor(sorted(tokens), dtype=torch.int32) for tokens in exits]
    return [
        replace(
            piece,
            exits=own,
            entries=tuple(
                torch.searchsorted(ascending[owner], own.new_tensor(tokens))
                for owner, tokens in by_owner.items()
            ),
        )
        for piece, own, by_owner in zip(pieces, ascending, forks, strict=True)
    ]


def padded_pieces(rows: Rows, kinds: Sequence[object], max_tokens: int | None) -> Cut:
    """Padded on the right, where padding moves no position and enters no recurrent state."""
    if rows.opaque is not None:
        return _as_given(rows)
    longest = max(rows.lengths, default=0)
    if max_tokens is not None and longest > max_tokens:
        raise ValueError(
            f"max_tokens: is {max_tokens}, but row {rows.lengths.index(longest)} has {longest} "
            "tokens, and shares none while the model runs unfolded"
        )
    pieces, states, done = [], torch.empty_like(rows.ids), 0
    for members in _similar_rows(rows.lengths, kinds, max_tokens):
        ending = torch.tensor(members)
        lengths = torch.tensor([rows.lengths[row] for row in members])
        real = torch.arange(int(lengths.max())) < lengths[:, None]
        tokens = rows.tokens_of(ending)
        ids = rows.ids.new_zeros(real.shape).masked_scatter_(real, rows.ids[tokens])
        sources = torch.full_like(ids, -1).masked_scatter_(real, tokens)
        pieces.append(Piece((ids, real), ending, sources=sources))
        states[tokens] = done + real.flatten().nonzero()[:, 0]
        done += real.numel()
    return pieces, states


def _as_given(rows: Rows) -> Cut:
    """One piece, in the caller's layout, which its other inputs have too."""
    ids, real = rows.ids.new_zeros(rows.shape), torch.zeros(rows.shape, dtype=torch.bool)
    ids.view(-1)[rows.slots], real.view(-1)[rows.slots] = rows.ids, True
    return [Piece((ids, real), real.any(1).nonzero()[:, 0])] if real.any() else [], rows.slots


def filler(folded: bool, depth: int = 0) -> Piece:
    """Runs the model for no row. Two tokens, since torch.compile treats a length of 1 apart."""
    ids = torch.zeros(1, 2, dtype=torch.int64)
    tokens = pack(ids) if folded else (ids, torch.ones_like(ids))
    return Piece(tokens, _nothing(), depth, counts=ids[0], sources=ids - 1)


def _similar_rows(
    lengths: list[int], kinds: Sequence[object], max_tokens: int | None
) -> list[list[int]]:
    """Rows of similar length and one kind, shortest first. Padding counts against the budget."""
    pieces: list[list[int]] = []
    tokens = 0  # in the last piece
    for row in sorted(filter(lengths.__getitem__, range(len(lengths))), key=lengths.__getitem__):
        tokens += lengths[row]
        limit = min(max_tokens or _NO_LIMIT, max(_SLOTS_PER_TOKEN * tokens, _LARGE_PIECE))
        if (
            not pieces
            or kinds[row] != kinds[pieces[-1][0]]
            or (len(pieces[-1]) + 1) * lengths[row] > limit
        ):
            pieces.append([])
            tokens = lengths[row]
        pieces[-1].append(row)
    return pieces
