"""veRL's critic: its own engine, with a folded model and micro-batches that keep groups whole."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_id
from verl.workers.engine.fsdp import transformer_impl

from treefold.forest import split
from treefold.models import folded, folding_of, replaced
from treefold.trainers.verl._batch import Batch
from treefold.trainers.verl._plugin import SHARE_DROPOUT
from treefold.trainers.verl._results import SAVING

# The head gets the last hidden states of all rows, padded. They may be this many times the budget.
_UNFOLDED = 8


def new_critic(stock: type, *, model_config: Any, engine_config: Any, **configs: Any) -> Any:
    """In place of the engine class that veRL chose."""
    causes = {
        f"strategy={engine_config.strategy}": stock is not transformer_impl.FSDPEngineWithValueHead,
        "Ulysses": getattr(engine_config, "ulysses_sequence_parallel_size", 1) > 1,
        "enable_activation_offload": model_config.enable_activation_offload,
    }
    if cause := next(filter(causes.get, causes), None):
        warnings.warn(f"treefold leaves the critic unfolded with {cause}", stacklevel=1)
    kind = stock if cause else FoldingCritic
    return kind(model_config=model_config, engine_config=engine_config, **configs)


class FoldingCritic(transformer_impl.FSDPEngineWithValueHead):  # type: ignore[misc]
    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._folds: dict[bool, bool] = {}  # by whether the model is in training mode

    def forward_backward_batch(
        self, data: Any, loss_function: Callable[..., Any] | None, forward_only: bool = False
    ) -> Any:
        batch = Batch(data, 1)
        with folded([self.module], self.model_config.override_config.get(SHARE_DROPOUT, True)):
            output = self._folded(batch, loss_function, forward_only)
        if output is None:
            output = super().forward_backward_batch(data, loss_function, forward_only)
            output["metrics"][SAVING] = [1.0]
        return output

    def _folded(self, batch: Batch, *arguments: Any) -> Any:
        """None on all ranks, if one cannot count on folding to keep a micro-batch in its budget."""
        folding, group = folding_of(self.module), self.get_data_parallel_group()
        assert folding is not None
        if self.module.training not in self._folds:
            ids = torch.arange(8, device=get_device_id()).repeat(2, 1)
            kind, dtype = ids.device.type, self._autocast_dtype
            with torch.no_grad(), torch.autocast(kind, dtype, enabled=dtype != torch.float32):
                self.module(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
            self._folds[self.module.training] = folding.computed < folding.tokens
        if batch.has_media:
            warnings.warn("treefold leaves the critic unfolded with images", stacklevel=1)

        parts = _micro_batches(batch)
        declines = batch.has_media or not self._folds[self.module.training]
        agreed = torch.tensor([declines, len(parts)], device=get_device_id())
        dist.all_reduce(agreed, dist.ReduceOp.MAX, group)
        if agreed[0]:
            return None
        while len(parts) < agreed[1]:  # all ranks have equally many rows
            *parts, largest = sorted(parts, key=len)
            parts += largest[: len(largest) // 2], largest[len(largest) // 2 :]

        def prepare(data: Any, **_: object) -> Any:
            return [tu.index_select_tensor_dict(data, rows) for rows in parts], parts

        # Padded rows mean the same to every model. The dynamic setting puts results back in order.
        data, folding.tokens, folding.computed = batch.data.copy(), 0, 0
        tu.assign_non_tensor(data, use_remove_padding=False, use_dynamic_bsz=True)
        with replaced(transformer_impl, prepare_micro_batches=prepare):
            output = super().forward_backward_batch(data, *arguments)
        output["metrics"][SAVING] = [folding.tokens / folding.computed]
        return output


def _micro_batches(batch: Batch) -> list[list[int]]:
    (groups,) = split(batch.sequences, max_tokens=batch.max_tokens)
    parts = []
    for rows in groups:
        most = _UNFOLDED * batch.max_tokens // int(batch.lengths[rows].max())
        parts += [rows[first : first + most] for first in range(0, len(rows), most)]
    return parts
