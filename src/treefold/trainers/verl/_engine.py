"""veRL's FSDP engine, with its forward and backward passes folded."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from verl.utils import tensordict_utils as tu
from verl.utils import ulysses
from verl.workers.engine import FSDPEngineWithLMHead

from treefold.forest import split
from treefold.models import (
    Job,
    Model,
    Ranks,
    Rows,
    backward_job,
    find_media_obstacle,
    prepare,
    replaced,
    score_job,
)
from treefold.trainers.verl._batch import Batch
from treefold.trainers.verl._plugin import SHARE_DROPOUT, STOCK_FORWARDS
from treefold.trainers.verl._results import SAVING, Results


def new_engine(stock: type, *, model_config: Any, engine_config: Any, **configs: Any) -> Any:
    """In place of the engine class that veRL chose."""
    if stock is not FSDPEngineWithLMHead:
        raise ValueError(
            f"treefold cannot fold with strategy={engine_config.strategy} ({stock.__name__}); "
            "it works with veRL's own fsdp and fsdp2"
        )
    if model_config.enable_activation_offload:
        raise ValueError(
            "treefold cannot fold with model.enable_activation_offload, which replaces the "
            "model's checkpointing"
        )
    if model_config.use_fused_kernels:  # its forward skips the output layer, where ours begins
        warnings.warn("treefold's own fused head replaces model.use_fused_kernels", stacklevel=1)
        model_config = copy.copy(model_config)
        vars(model_config)["use_fused_kernels"] = False  # past the config's frozen fields
    return FoldingEngine(model_config=model_config, engine_config=engine_config, **configs)


class FoldingEngine(FSDPEngineWithLMHead):  # type: ignore[misc]
    def forward_backward_batch(
        self, data: Any, loss_function: Callable[..., Any] | None, forward_only: bool = False
    ) -> Any:
        model = Model(self.module)
        ranks = Ranks(model)
        with ranks.failing_together():
            batch = Batch(data, self.ulysses_sequence_parallel_size)
            rows = batch.read(model, list(range(len(batch.sequences))))
            with _as_folding_needs_it(model), self._autocast(model):
                in_media = find_media_obstacle(model, ranks, rows)
            obstacle = in_media or batch.obstacle(rows)
        if cause := next(filter(None, ranks.gather(obstacle)), None):
            warnings.warn(f"treefold runs a batch unfolded: {cause}", stacklevel=1)
            tu.assign_non_tensor(data, use_fused_kernels=False)
            output = super().forward_backward_batch(data, loss_function, forward_only)
            output["metrics"][SAVING] = [1.0]
            return output

        group = self.get_data_parallel_group()
        loss_tokens = data["loss_mask"].sum().to(model.device)
        dist.all_reduce(loss_tokens, group=group)
        tu.assign_non_tensor(
            data,
            batch_num_tokens=loss_tokens.item(),
            dp_size=self.get_data_parallel_size(),
            sp_size=self.ulysses_sequence_parallel_size,
        )
        results = Results(
            batch,
            loss_function and functools.partial(loss_function, dp_group=group),
            keeps_output=forward_only or batch.option("return_model_output", False),
        )
        with _as_folding_needs_it(model):
            if forward_only:
                tokens = self._infer(model, batch, rows, results)
            elif self.engine_config.strategy == "fsdp2":
                tokens = self._update_in_pieces(model, batch, rows, results, ranks)
            else:
                tokens = self._update_in_micro_batches(model, batch, rows, results, ranks)
        return results.finish(tokens)

    def _infer(self, model: Model, batch: Batch, rows: Rows, results: Results) -> int:
        """Like the two updates, it returns how many tokens it computed."""
        with torch.no_grad(), self._autocast(model):
            job = self._prepare(model, lambda: rows, batch.max_tokens)
            results.add(score_job(job, entropy=batch.entropy), list(range(len(rows.lengths))))
        return job.plan.computed_tokens

    def _update_in_pieces(
        self, model: Model, batch: Batch, rows: Rows, results: Results, ranks: Ranks
    ) -> int:
        """Computes each prompt once, however large its group."""
        with self._autocast(model):
            job = self._prepare(model, lambda: rows, batch.max_tokens)
            backward_job(
                job,
                ranks,
                lambda scores, ending: self._scaled(results.add(scores, ending.tolist())),
                entropy=batch.entropy,
            )
        return job.plan.computed_tokens

    def _update_in_micro_batches(
        self, model: Model, batch: Batch, rows: Rows, results: Results, ranks: Ranks
    ) -> int:
        """FSDP1 cannot leave one pass open while others run, so a group too large is cut."""
        (micro_batches,) = split(rows.keys(), max_tokens=batch.max_tokens)
        count, tokens = max(ranks.gather(len(micro_batches))), 0
        for number in range(count):
            own = micro_batches[number] if number < len(micro_batches) else []
            with self._gradient_sync_context(is_last_micro_batch=number == count - 1):
                with self._autocast(model):
                    job = self._prepare(model, functools.partial(batch.read, model, own), None)
                    loss = results.add(score_job(job, entropy=batch.entropy), own)
                self._scaled(loss).backward()
            tokens += job.plan.computed_tokens if own else 0
        return tokens

    def _prepare(self, model: Model, read: Callable[[], Rows], max_tokens: int | None) -> Job:
        group = self.ulysses_parallel_group
        ranks = Ranks(model).including(group)
        with ranks.failing_together():
            return prepare(
                model,
                ranks,
                read(),
                max_tokens,
                strict=True,
                share_dropout=self.model_config.override_config.get(SHARE_DROPOUT, True),
                sequence_group=group,
            )

    def _autocast(self, model: Model) -> torch.autocast:
        dtype = self._autocast_dtype
        return torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32)

    def _scaled(self, loss: Tensor) -> Tensor:
        return loss if self.scaler is None else self.scaler.scale(loss)


@contextmanager
def _as_folding_needs_it(model: Model) -> Iterator[None]:
    with ExitStack() as stack:
        # veRL's flash attention would take the probe's unfolded rows for slices.
        group = ulysses.get_ulysses_sequence_parallel_group()
        stack.callback(ulysses.set_ulysses_sequence_parallel_group, group)
        ulysses.set_ulysses_sequence_parallel_group(None)
        if model.balances_experts:  # a loss that veRL never reads
            stack.enter_context(replaced(model.config, output_router_logits=False))
        for module in model.modules:
            for kind in STOCK_FORWARDS.keys() & type(module).__mro__:
                stack.enter_context(replaced(module, forward=STOCK_FORWARDS[kind].__get__(module)))
        yield
