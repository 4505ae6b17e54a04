"""A subclass of the trainer makes its backward pass after TRL's settings have been put back."""

import torch
from trl_runs import fresh_accelerate, save_model, train

from treefold.trl import GRPOTrainer


class WithOwnScores(GRPOTrainer):
    def _compute_loss(self, model, inputs):
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
        kept = inputs["completion_ids"].shape[1] - 1  # not the scores that the update has ready
        logprobs = self._get_per_token_logps_and_entropies(model, ids, mask, kept)[0]
        return super()._compute_loss(model, inputs) + logprobs.mean()


def test_float32_head_is_recomputed_in_float32_under_bf16(tmp_path):
    dtypes = []

    def watch_head(trainer):
        trainer.model.lm_head.register_forward_hook(lambda _, __, x: dtypes.append(x.dtype))

    model, options = save_model(tmp_path / "model"), {"bf16": True, "cast_lm_head_to_fp32": True}
    with fresh_accelerate():
        run = train(WithOwnScores, model, tmp_path, setup=watch_head, max_steps=1, **options)
    assert run.trained > 0
    assert set(dtypes) == {torch.float32}
