"""Finds out whether the unfolded model, given a layout, computes each sequence as if alone.

It may not. GPT-2 counts padding on the left as positions, and the sequences of a padding-free
batch see one another unless `use_cache` is off. Such a call must keep its unfolded result.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treefold.models._obstacle import Obstacle
from treefold.models._undo import restoring
from treefold.models.calls._backbone import Backbone
from treefold.models.calls._batch import Layout
from treefold.models.calls._caches import CACHES, holds_only_attention
from treefold.models.calls._spread import FIELDS
from treefold.models.checks._probe import _TOLERANCE, _jitter_second_half, _rows
from treefold.models.checks._spot_passes import as_it_is

_HOLE = 3  # tokens before it


@dataclass(frozen=True)
class Finding:
    obstacle: Obstacle | None = None
    cache_name: str | None = None  # in the outputs
    caches_only_attention: bool = False


@restoring
def probe_layout(model: Backbone, layout: Layout) -> Finding:
    from transformers import DynamicCache

    rows = _rows(model)
    is_plain = not (layout.pads_left or layout.has_holes or layout.jumps or layout.packs)
    with as_it_is(model):
        inputs, positions, slots = _example(rows[:1, :2] if is_plain else rows, layout)
        outputs = model.forward(**_on(model, inputs), use_cache=layout.caches, return_dict=True)
        if not is_plain:
            ids, positions = rows.repeat(2, 1), positions.repeat(2 * len(rows), 1)
            with _jitter_second_half(model):
                alone = model(ids, torch.ones_like(ids), position_ids=positions.to(model.device))
            plain, jittered = alone.logits.chunk(2)
            laid_out = outputs.last_hidden_state[slots.to(plain.device)][: rows.numel()]
            if not _gap(laid_out.view_as(plain), plain) <= _TOLERANCE * _gap(jittered, plain):
                return Finding(_obstacle(layout))

    if others := sorted(outputs.keys() - {*FIELDS, *CACHES}):
        return Finding(Obstacle(f"it returns {', '.join(others)}, which treefold cannot unfold"))
    name = next((name for name in CACHES if name in outputs), None)
    if name is None:
        return Finding()
    if type(outputs[name]) is not DynamicCache:
        kind = type(outputs[name]).__name__
        return Finding(Obstacle(f"it returns a cache of type {kind}", "pass use_cache=False"))
    return Finding(None, name, holds_only_attention(outputs[name]))


def _example(rows: Tensor, layout: Layout) -> tuple[dict[str, Any], Tensor, Tensor]:
    """A call with these sequences, the positions that we would give each, and where they are."""
    count, length = rows.shape
    depths = torch.arange(length)
    columns = depths + layout.has_holes * (depths >= _HOLE)
    positions = depths + layout.jumps * (depths >= _HOLE) if layout.has_positions else columns
    columns = columns + 2 * layout.pads_left

    def laid_out(x: Tensor) -> Tensor:
        wide = rows.new_zeros(count, int(columns[-1]) + 1).index_copy(1, columns, x.expand_as(rows))
        return wide.view(1, -1).repeat(2 - layout.has_one_row, 1) if layout.packs else wide

    real = laid_out(torch.ones_like(rows))
    inputs: dict[str, Any] = {"input_ids": laid_out(rows)}
    if layout.has_mask:
        inputs["attention_mask"] = real
    if layout.has_positions:
        inputs["position_ids"] = laid_out(positions)
    bounds = torch.arange(0, real.numel() + 1, length, dtype=torch.int32)
    for name in layout.boundaries:
        inputs[name] = length if name.startswith("max") else bounds
    if "seq_idx" in layout.boundaries:
        inputs["seq_idx"] = laid_out(torch.arange(count)[:, None]).int()
    return inputs, positions, real.bool()


def _on(model: Backbone, inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: x.to(model.device) if isinstance(x, Tensor) else x for name, x in inputs.items()}


def _gap(x: Tensor, reference: Tensor) -> float:
    """At the worst depth, as a leak may fade. The median is over rows: rounding reroutes a few."""
    gaps = (x - reference).float().norm(dim=-1) / reference.float().norm(dim=-1).clamp(min=1e-30)
    return float(gaps.median(0).values.max())


def _obstacle(layout: Layout) -> Obstacle:
    if layout.packs:
        cure = "pass use_cache=False and no attention_mask"
        cause = "the sequences that a batch packs into one row change one another's results"
        return Obstacle(cause, cure if layout.caches or layout.has_mask else "pad them instead")
    if layout.jumps and not (layout.pads_left or layout.has_holes):
        return Obstacle("it takes a jump in position_ids for the start of a sequence")
    cure = "pad on the right" + ", or pass position_ids" * (not layout.has_positions)
    return Obstacle("the padding before a batch's tokens changes their results", cure)
