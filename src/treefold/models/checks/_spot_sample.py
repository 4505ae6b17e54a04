"""Chooses the part of a batch that the spot check runs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from treefold.forest import pack
from treefold.models._model import Model
from treefold.models.checks._probe import CHUNK
from treefold.models.plan import Piece, Plan, Rows, folded_plan, read_rows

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
    ids: Tensor
    piece: Piece
    states: Tensor  # for each of `ids`, its index in the piece
    scored: Tensor  # the indices in `ids` of the piece's targets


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


def draw(model: Model, rows: Rows, size: int, length: int) -> Sample:
    """At most `size` tokens, with at most `length` of the longest row, around its last fork."""
    number = rows.lengths.index(max(rows.lengths))
    others = list(rows.ids.split(rows.lengths))
    row = others.pop(number)
    length = min(length, longest_stretch(rows, size))
    fork = max((n for other in others if (n := _shared(row, other)) < len(other)), default=0)
    start = max(0, min(fork - length // 2, len(row) - length))
    row, others = row[start : start + length], [x[start : start + length] for x in others]

    # A tree of its own comes first, so that even the row's shared prefix leaves its positions.
    ahead = row[row != row[0]][: min(_AHEAD, (size - length) // 2)]
    size -= len(ahead)

    # Packed depth first, the row's nearest relatives come right after it.
    packed = pack([row, *others])
    places = packed.unpack(torch.arange(len(packed.input_ids)))[1:]
    kept = [x[at < size] for x, at in zip(others, places, strict=True)]
    batch = [*sorted(filter(len, [ahead, *kept]), key=lambda other: _shared(row, other)), row]

    scored = torch.linspace(1, length - 1, min(_TARGETS, length - 1)).round().long()
    loss_mask = [torch.zeros_like(x) for x in batch]
    loss_mask[-1][scored] = 1
    plan = folded_plan(read_rows(model, batch, None, loss_mask, 1.0), None)
    return Sample(number, start, row, plan.pieces[0], plan.states[-length:], scored)


def _size_for(rows: Rows) -> int:
    return math.ceil(max(rows.lengths, default=0) / _ROW_SHARE) + 1


def _shared(a: Tensor, b: Tensor) -> int:
    length = min(len(a), len(b))
    return int((a[:length] == b[:length]).cumprod(0).sum())
