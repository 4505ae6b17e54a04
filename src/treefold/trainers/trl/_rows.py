"""TRL's prompts and completions, as `score` and `backward` take them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from treefold.models import Job, Model, Obstacle, Ranks, read_rows, replaced, try_folding

MicroBatch: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class PaddedRows:
    """Prompts padded on the left, then completions padded on the right; on the CPU."""

    ids: Tensor
    mask: Tensor
    prompt_width: int
    rows_at_once: int  # that the stock trainer would give the model

    @classmethod
    def of(cls, batches: Sequence[MicroBatch]) -> "PaddedRows":
        def joined(prompt: str, completion: str) -> Tensor:
            rows = [
                torch.cat([_widen(b[prompt], before, left=True), _widen(b[completion], after)], 1)
                for b in batches
            ]
            return torch.cat(rows).cpu()

        before = max(batch["prompt_ids"].shape[1] for batch in batches)
        after = max(batch["completion_ids"].shape[1] for batch in batches)
        ids, mask = joined("prompt_ids", "completion_ids"), joined("prompt_mask", "completion_mask")
        return cls(ids, mask, before, max(len(batch["prompt_ids"]) for batch in batches))

    @functools.cached_property
    def max_tokens(self) -> int:
        """A piece and the prompt that it follows are together about one stock micro-batch."""
        width = self.ids.shape[1]
        return max(width, self.rows_at_once * width - self.prompt_width)

    def try_folding(self, model: Model, temperature: float, bounded: bool = True) -> Job | Obstacle:
        """Scores the completions, in pieces of `max_tokens` if `bounded`."""
        loss_mask = self.mask.clone()
        loss_mask[:, : self.prompt_width] = 0
        ranks = Ranks(model)
        with ranks.failing_together():
            rows = read_rows(model, self.ids, self.mask, loss_mask, temperature)
            return try_folding(model, ranks, rows, self.max_tokens if bounded else None)


def _widen(x: Tensor, width: int, left: bool = False) -> Tensor:
    missing = width - x.shape[1]
    return pad(x.long(), (missing, 0) if left else (0, missing))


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
