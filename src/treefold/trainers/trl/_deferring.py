"""For trainers that scatter a group's rows over micro-batches, as GRPO and RLOO do."""

import gc
from collections.abc import Iterable
from typing import Any, ClassVar, TypeAlias

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from trl.trainer.utils import (
    split_pixel_values_by_grid,
    split_tensor_dict,
    unsplit_pixel_values_by_grid,
)

from treefold.forest._inputs import check_flags, read_count
from treefold.models import TOKEN_TYPES, Job, Model, Ranks, folded, replaced, score_job
from treefold.trainers.trl import _obstacles
from treefold.trainers.trl._base import SAVING, Base
from treefold.trainers.trl._room import SHORTAGE, Room
from treefold.trainers.trl._rows import IMAGE_INPUTS, MicroBatch, PaddedRows, as_trl_runs_it
from treefold.trainers.trl._update import Answer, Call, DeferredUpdate, replay

_Scores: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None]


class Deferring(Base):
    """Folds all micro-batches of an optimizer step together."""

    _stock: ClassVar[Any]  # TRL's own class

    def __init__(
        self, *args: Any, keep_groups: bool = False, max_tokens: int | None = None, **kwargs: Any
    ) -> None:
        check_flags(keep_groups=keep_groups)
        self._room = Room(None if max_tokens is None else read_count(max_tokens, "max_tokens"))
        super().__init__(*args, **kwargs)
        self._keep_groups = keep_groups
        self._put_off: list[Call] = []
        self._answer: Answer | None = None  # during a replay
        self._unshuffled: MicroBatch | None = None
        self._obstacle = _obstacles.in_setup(self)
        if self._obstacle is not None:
            self._warn_unfolded(self._obstacle)
        self._two_passes = getattr(self, "top_entropy_quantile", 1) < 1 or self._overrides(
            _compute_loss=self._stock, _get_per_token_logps_and_entropies=Deferring
        )

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._put_off.clear()  # of a step that an exception or a callback cut short
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any) -> Any:
        """Puts each micro-batch's loss off until the optimizer step's last one."""
        if not self._put_off and (cause := self._obstacle or self._obstacle_in(model)):
            self._warn_unfolded(cause)
            self._log_saving(1.0)
            with replaced(self, _obstacle=cause):
                return super().training_step(model, inputs, num_items_in_batch)

        accelerator, asked = self.accelerator, []
        own_loss, own_backward = self.compute_loss, accelerator.backward
        total = torch.zeros((), device=self.args.device)

        def compute_loss(_: nn.Module, batch: MicroBatch, **keywords: Any) -> Tensor:
            asked.append((batch, keywords))
            return torch.ones_like(total)  # which shows how the trainer scales a loss

        def backward(scale: Tensor, **options: Any) -> None:
            self._put_off.append(Call(*asked.pop(), scale, options))
            complete = len(self._put_off) >= self.current_gradient_accumulation_steps
            if complete or accelerator.sync_gradients:
                calls, self._put_off = self._put_off, []
                with (
                    replaced(self, compute_loss=own_loss),
                    replaced(accelerator, backward=own_backward),
                    self.compute_loss_context_manager(),
                ):
                    total.add_(self._update(model, calls))

        # On the object, so that it also comes before a subclass's compute_loss.
        with replaced(self, compute_loss=compute_loss), replaced(accelerator, backward=backward):
            super().training_step(model, inputs, num_items_in_batch)
        return total

    def _update(self, model: nn.Module, calls: list[Call]) -> Tensor:
        view, rows = Model(model), PaddedRows.of([call.batch for call in calls])
        with as_trl_runs_it(self, view, self.aux_loss_enabled):
            budget = self._budget(view, rows)
            job = rows.try_folding(view, self.temperature, self._share_dropout, budget)
        in_batches = (_obstacles.in_batch(call.batch) for call in calls)
        cause = _first([_obstacles.in_job(view, job), *in_batches])
        sizes = [piece.size for piece in job.plan.pieces] if isinstance(job, Job) else []
        if isinstance(job, Job) and self._room.lacks(job, rows.has_images):
            cause = cause or SHORTAGE
        # The ways below talk to other ranks in different orders, so all must go the same way.
        ranks = gather_object([(cause, int(rows.mask.sum()), sum(sizes), len(sizes))])
        causes, before, after, pieces = zip(*ranks, strict=True)
        if cause := _first(causes):
            return self._unfolded(model, calls, cause)

        assert isinstance(job, Job)
        update = DeferredUpdate(self, job, calls, rows)
        if not self._fits(update, is_one_piece=max(pieces) == 1):
            model.zero_grad()
            gc.collect()  # the error's frames are in a cycle, and hold the attempt's activations
            return self._unfolded(model, calls, SHORTAGE)
        if self.is_deepspeed_enabled:
            update.step_the_engine()
        if not any(gather_object([update.scores_were_used])):
            self._obstacle = "its loss does not call TRL's _get_per_token_logps_and_entropies"
        self._log_saving(1.0 if self._obstacle else sum(before) / max(sum(after), 1))
        return update.loss

    def _fits(self, update: DeferredUpdate, is_one_piece: bool) -> bool:
        """Runs the update. Without memory for it, a lone process can still start afresh."""
        job, images = update.job, update.rows.has_images
        is_fresh = update.ranks.alone and all(p.grad is None for p in self.model.parameters())
        try:
            with self._room.measuring(job, images):
                if is_one_piece and self._has_trls_loss() and not self.is_deepspeed_enabled:
                    with self._room.keeping(job, images):
                        update.in_one_piece()
                elif self._two_passes:
                    update.in_two_passes()
                elif not update.in_one_pass():
                    self._two_passes = True
                    self._warn(
                        "treefold adds a forward pass to each step: compute_loss is not TRL's own"
                    )
        except torch.OutOfMemoryError:
            if not is_fresh or update.has_replayed:
                raise
            return False
        return True

    def _unfolded(self, model: nn.Module, calls: list[Call], cause: str) -> Tensor:
        self._warn_unfolded(cause)
        self._log_saving(1.0)
        with replaced(self, _obstacle=cause):
            return replay(self, model, calls, [None] * len(calls))

    def _budget(self, view: Model, rows: PaddedRows) -> int:
        width = rows.ids.shape[1]
        return self._room.max_tokens(view.device, rows.has_images, rows.max_tokens, width)

    def _has_trls_loss(self) -> bool:
        """Then it calls the model for nothing but its scores."""
        return not self._overrides(
            compute_loss=self._stock,
            _compute_loss=self._stock,
            _get_per_token_logps_and_entropies=Deferring,
        )

    def _overrides(self, **owners: type) -> bool:
        """Whether any of these methods is not that of the class given for it."""
        return any(
            getattr(getattr(self, name), "__func__", None) is not getattr(owner, name)
            for name, owner in owners.items()
        )

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **others: Any,
    ) -> _Scores:
        """The old-policy, reference and evaluation passes; in a replay, the policy's too."""
        text = model, input_ids, attention_mask, logits_to_keep
        cause = self._obstacle or _obstacles.in_inputs(others)
        if cause is None and self._answer is not None and self._answer.fits(*text, **others):
            return self._answer.give()

        if self._obstacle is None:
            view, prompt_width = Model(model), input_ids.shape[1] - logits_to_keep
            rows_at_once = batch_size or len(input_ids)
            inputs = [{name: others.get(name) for name in (*IMAGE_INPUTS, *TOKEN_TYPES)}]
            rows = PaddedRows(
                input_ids.cpu(), attention_mask.cpu(), prompt_width, rows_at_once, inputs
            )
            with as_trl_runs_it(self, view, compute_aux_loss):
                budget = None if view.needs_gradients() else self._budget(view, rows)
                job = rows.try_folding(view, self.temperature, self._share_dropout, budget)
                cause = _first(Ranks(view).gather(cause or _obstacles.in_job(view, job)))
                if cause is None:
                    assert isinstance(job, Job)
                    return _score(job, prompt_width, compute_entropy, input_ids.device)
            self._warn_unfolded(cause)
        stock: _Scores = super()._get_per_token_logps_and_entropies(
            *text,
            batch_size=batch_size,
            compute_entropy=compute_entropy,
            compute_aux_loss=compute_aux_loss,
            **others,
        )
        return stock

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        """Transformers' `generate` then prefills each prompt once."""
        elsewhere = self.use_vllm or getattr(self, "use_transformers_continuous_batching", False)
        with folded([] if elsewhere or self._obstacle else [self.model], self._share_dropout):
            return super()._generate_single_turn(*args, **kwargs)

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        models = [] if _obstacles.in_parallelism(self) else self.reward_funcs
        with folded(models, self._share_dropout):
            return super()._calculate_rewards(*args, **kwargs)

    def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> MicroBatch:
        batch: MicroBatch = super()._generate_and_score_completions(*args, **kwargs)
        if self._keep_groups and self.model.training and _obstacles.in_batch(batch) is None:
            self._unshuffled = batch
        return batch

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        inputs = super()._prepare_inputs(generation_batch)
        if self._unshuffled is None:
            return inputs
        # TRL's sampler has put each group's rows side by side.
        steps = self.args.steps_per_generation
        batches = split_tensor_dict(split_pixel_values_by_grid(self._unshuffled), steps)
        self._buffered_inputs = list(map(unsplit_pixel_values_by_grid, batches))
        self._unshuffled = None
        return self._buffered_inputs[self._step % steps]

    def _obstacle_in(self, model: nn.Module) -> str | None:
        model.train()  # as the step will
        view = Model(model)
        with as_trl_runs_it(self, view, self.aux_loss_enabled):
            return _obstacles.in_model(view, self._share_dropout)

    def _log_saving(self, ratio: float) -> None:
        self._metrics["train"][SAVING].append(ratio)


def _score(job: Job, prompt_width: int, entropy: bool, device: torch.device) -> _Scores:
    scores = score_job(job, entropy=entropy)
    return (
        scores.logprobs[:, prompt_width:].to(device),
        None if scores.entropy is None else scores.entropy[:, prompt_width:].to(device),
        scores.aux_loss,
    )


def _first(causes: Iterable[str | None]) -> str | None:
    return next(filter(None, causes), None)
