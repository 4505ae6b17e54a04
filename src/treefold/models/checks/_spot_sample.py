"""Chooses the part of a batch that the spot check runs."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from treefold.forest import pack
from treefold.models._model import Model
from treefold.models.checks._probe import CHUNK
from treefold.models.plan import Images, Piece, Plan, Rows, folded_plan, place, read_rows

SHORTEST = 8  # a median of fewer tokens is at the mercy of one that is rerouted
_AHEAD = 16  # tokens, at most, that are put before all others
_TARGETS = 64  # tokens whose log-probs are compared
_ROW_SHARE = 0.8  # of a sample, at most; the rest moves the row away from its positions

# Nothing is cut to save less than these.
_FEW_TOKENS, _FEW_BYTES = 256, 2**25


@dataclass(frozen=True)
class Sample:
    """A stretch of one row, and a forest in which it comes after other rows."""

    row: int
    start: int  # of the stretch, in the row
    rows: Rows  # of the forest; the stretch is the last
    tokens: Tensor  # the stretch's, among theirs
    piece: Piece
    states: Tensor  # for each of `tokens`, its index in the piece
    scored: Tensor  # the indices in `tokens` of the piece's targets


def longest_stretch(rows: Rows, size: int) -> int:
    return min(max(rows.lengths, default=0), int(size * _ROW_SHARE))


def wanted_size(plan: Plan) -> int:
    """Of a thorough sample: the longest row, and half of the batch or all of a small one."""
    return max(4 * _FEW_TOKENS, plan.computed_tokens // 2, _size_for(plan.rows))


def affordable_size(plan: Plan, slices: int) -> int:
    """The most tokens that fit without gradients where the plan does, in `slices` ranks."""
    size = max(_FEW_TOKENS, max(plan.computed_tokens, _size_for(plan.rows)) // slices)
    if plan.max_tokens is None:
        return size
    return min(size, plan.max_tokens, max(_FEW_TOKENS, plan.max_tokens // slices))


def affordable_length(model: Model, size: int, whole_logits: bool) -> int:
    """The longest row that the model's own code runs in about the memory of `size` folded."""
    width = getattr(model.config, "hidden_size", 0)
    memory = max(_FEW_BYTES, 64 * size * width)  # a layer's activations
    kind = str(model.config._attn_implementation)
    halves = model.first_weight.itemsize == 2 or torch.is_autocast_enabled(model.device.type)
    fused = kind == "sdpa" and (halves or model.device.type == "cpu")
    heads = getattr(model.config, "num_attention_heads", 1)
    per_pair = 0 if "flash" in kind else 6 if fused else 12 * heads  # a mask, or all scores
    per_token = [12 * model.vocabulary * whole_logits]
    for module in model.modules:
        if state := vars(module).get("ssm_state_size"):  # Mamba-2's scan, without its kernels
            per_token.append(8 * CHUNK * state * vars(module).get("num_heads", 1))
    lengths = size, math.isqrt(memory // max(per_pair, 1)), memory // max(*per_token, 1)
    return max(2 * CHUNK, min(lengths))


def draw(model: Model, rows: Rows, size: int, length: int) -> Sample | None:
    """At most `size` tokens, with at most `length` of one row, around its last fork.

    That row is the longest, of those with images if there are any. Here a row is the indices of its
    tokens. There is no sample if the row has next to nothing but images that do not fit.
    """
    keys, images = torch.cat(rows.keys()), rows.images
    others = list(torch.arange(len(keys)).split(rows.lengths))
    rank = [(images is not None and bool(images.among(x)), len(x)) for x in others]
    number = rank.index(max(rank))
    length, latest = min(length, longest_stretch(rows, size)), len(keys)
    first_token = int(others[number][0])
    if images is not None and len(others[number]) > length:
        others, latest = _with_one_image(images, others, number, length)
    row = others.pop(number)

    def shared(other: Tensor) -> int:
        return _shared(keys[row], keys[other])

    fork = max((n for other in others if (n := shared(other)) < len(other)), default=0)
    start = max(0, min(fork - length // 2, len(row) - length, latest))
    row, *others = (_whole(images, x[start : start + length]) for x in (row, *others))
    if len(row) < SHORTEST:
        return None

    # A tree of its own comes first, so that even the row's shared prefix leaves its positions.
    text = row if images is None else row[images.features[row] < 0]
    ahead = text[keys[text] != keys[row[0]]][: min(_AHEAD, (size - len(row)) // 2)]
    size -= len(ahead)

    # Packed depth first, the row's nearest relatives come right after it.
    packed = pack([keys[x] for x in (row, *others)])
    places = packed.unpack(torch.arange(len(packed.input_ids)))[1:]
    kept = [_whole(images, x[at < size]) for x, at in zip(others, places, strict=True)]
    batch = [*sorted(filter(len, [ahead, *kept]), key=shared), row]

    part = read_rows(model, [rows.ids[x] for x in batch], None, None, 1.0)
    if images is not None:
        where = images.family, part.ids, part.lengths, images.distinct
        order = images.in_order(torch.cat(batch))
        part = replace(part, images=place(*where, order, typed=images.typed))
    return last_row_of(part, number, int(row[0]) - first_token)


def last_row_of(rows: Rows, number: int, start: int) -> Sample:
    length = rows.lengths[-1]
    tokens = torch.arange(len(rows.ids) - length, len(rows.ids))
    allowed = rows.scored[tokens].nonzero()[:, 0]
    scored = allowed[
        torch.linspace(0, len(allowed) - 1, min(_TARGETS, len(allowed))).round().long()
    ]
    rows = replace(rows, scored=torch.zeros_like(rows.scored).index_fill(0, tokens[scored], True))
    plan = folded_plan(rows, None)
    return Sample(number, start, rows, tokens, plan.pieces[0], plan.states[-length:], scored)


def _with_one_image(
    images: Images, rows: list[Tensor], number: int, length: int
) -> tuple[list[Tensor], int]:
    """The rows without any image but the last of one row that fits; and where that begins in it."""
    own = images.in_order(rows[number])
    fitting = [n for n in own if images.distinct[n].tokens + SHORTEST <= length]
    kept = torch.tensor([-1, *fitting[-1:]])
    rows = [x[torch.isin(images.owners(x), kept)] for x in rows]
    begins = images.spans[rows[number]].nonzero()[:, 0].tolist()
    return rows, begins[-1] if begins else len(rows[number])


def _whole(images: Images | None, tokens: Tensor) -> Tensor:
    """Without what is left of an image at either end."""
    if images is None:
        return tokens
    features, firsts = images.features[tokens], images.first_features
    is_text = features < 0
    has_begun = torch.isin(features, firsts).cumsum(0) > 0
    will_end = (~is_text & torch.isin(features + 1, firsts)).flip(0).cumsum(0).flip(0) > 0
    return tokens[is_text | (has_begun & will_end)]


def _size_for(rows: Rows) -> int:
    return math.ceil(max(rows.lengths, default=0) / _ROW_SHARE) + 1


def _shared(a: Tensor, b: Tensor) -> int:
    length = min(len(a), len(b))
    return int((a[:length] == b[:length]).cumprod(0).sum())
