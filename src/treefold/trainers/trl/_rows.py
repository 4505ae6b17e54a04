"""TRL's prompts and completions, as `score` and `backward` take them."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from treefold.models import (
    TOKEN_TYPES,
    Job,
    Model,
    Obstacle,
    Ranks,
    read_rows,
    replaced,
    try_folding,
)

MicroBatch: TypeAlias = dict[str, Any]

# What TRL hands from a micro-batch to the model, besides ids, masks and token types.
IMAGE_INPUTS = (
    *("pixel_values", "pixel_attention_mask", "spatial_shapes"),
    *("image_grid_thw", "image_sizes", "image_position_ids"),
)
IMAGE_COUNTS = "num_images", "num_tiles"  # by which TRL shares those out; we go by placeholders


@dataclass(frozen=True)
class PaddedRows:
    """Prompts padded on the left, then completions padded on the right; on the CPU."""

    ids: Tensor
    mask: Tensor
    prompt_width: int
    rows_at_once: int  # that the stock trainer would give the model
    inputs: Sequence[Mapping[str, Any]]  # the images and token types, as `read_rows` takes them

    @classmethod
    def of(cls, batches: Sequence[MicroBatch]) -> "PaddedRows":
        before = max(batch["prompt_ids"].shape[1] for batch in batches)
        after = max(batch["completion_ids"].shape[1] for batch in batches)

        def joined(rows: Sequence[Tensor]) -> Tensor:
            """From one tensor a micro-batch, which spans its prompts and completions."""
            lefts = (before - batch["prompt_ids"].shape[1] for batch in batches)
            wide = [
                pad(x.long(), (left, before + after - left - x.shape[1]))
                for x, left in zip(rows, lefts, strict=True)
            ]
            return torch.cat(wide).cpu()

        ids, masks = (
            [
                torch.cat([batch[f"prompt_{kind}"], batch[f"completion_{kind}"]], 1)
                for batch in batches
            ]
            for kind in ("ids", "mask")
        )
        types = {
            name: joined([b.get(name, x * 0) for b, x in zip(batches, ids, strict=True)])
            for name in TOKEN_TYPES
            if any(name in batch for batch in batches)
        }
        images = [{name: batch.get(name) for name in IMAGE_INPUTS} for batch in batches]
        return cls(joined(ids), joined(masks), before, max(map(len, ids)), [*images, types])

    @functools.cached_property
    def max_tokens(self) -> int:
        """A piece and the prompt that it follows are together about one stock micro-batch."""
        width = self.ids.shape[1]
        return max(width, self.rows_at_once * width - self.prompt_width)

    def try_folding(
        self, model: Model, temperature: float, share_dropout: bool, bounded: bool = True
    ) -> Job | Obstacle:
        """Scores the completions, in pieces of `max_tokens` if `bounded`."""
        loss_mask = self.mask.clone()
        loss_mask[:, : self.prompt_width] = 0
        ranks = Ranks(model)
        with ranks.failing_together():
            rows = read_rows(model, self.ids, self.mask, loss_mask, temperature, *self.inputs)
            max_tokens = self.max_tokens if bounded else None
            return try_folding(model, ranks, rows, max_tokens, share_dropout)


@contextlib.contextmanager
def as_trl_runs_it(trainer: Any, model: Model, aux_loss: bool) -> Iterator[None]:
    """Sets on the model, for a while, what TRL passes to its own calls of it."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(trainer.accelerator.autocast())
        if hasattr(model.config, "output_router_logits"):
            stack.enter_context(replaced(model.config, output_router_logits=aux_loss))
        if trainer.args.cast_lm_head_to_fp32 and (layer := model.output_layer) is not None:
            in_float32 = torch.autocast(model.device.type, enabled=False)(layer.forward)
            stack.enter_context(replaced(layer, forward=in_float32))
        yield
