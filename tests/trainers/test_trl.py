"""treefold.trl.GRPOTrainer against TRL's own, on one rank."""

import runpy
import types
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import trl
from trl_runs import (
    LONG_PROMPTS,
    OFF_POLICY,
    PROBE_TOKENS,
    assert_folds_alike,
    assert_same,
    both,
    break_entropy_ties,
    distinct_tokens,
    fresh_accelerate,
    prompts,
    save_model,
    save_qwen3_5,
    train,
    weights,
)

from treefold import _core
from treefold.trl import GRPOTrainer


@pytest.mark.usefixtures("without_spot_check")
def test_long_prompts_reach_the_same_weights_with_each_token_computed_once(tmp_path):
    model = save_model(tmp_path / "model", num_hidden_layers=2)
    options = {"optim": "adamw_torch", "learning_rate": 1e-3, "max_grad_norm": 1.0}
    stock, folded = assert_folds_alike(
        model, tmp_path, data=prompts(6, 200), **LONG_PROMPTS, **options
    )
    tokens = sum(len(row) for rows in folded.batches for row in rows)
    assert stock.trained >= tokens
    assert folded.trained == folded.distinct_tokens()
    assert folded.distinct_tokens() >= 0.9 * (folded.trained + folded.scored)  # with the probe
    savings = [sum(map(len, rows)) / distinct_tokens(rows) for rows in folded.batches]
    assert folded.logged("treefold/saving") == pytest.approx(savings)


@pytest.mark.parametrize("vision", [False, True])
def test_qwen3_5_reaches_the_same_weights_with_each_token_computed_once(tmp_path, vision):
    model = save_qwen3_5(tmp_path / "model", vision)
    _, folded = assert_folds_alike(model, tmp_path, beta=0.1, learning_rate=0.03)
    assert folded.trained == folded.distinct_tokens()


@pytest.mark.parametrize("top_entropy_quantile", [1.0, 0.5], ids=["one pass", "two passes"])
@pytest.mark.usefixtures("without_spot_check")  # which plans a sample of its own
def test_a_step_is_planned_once(model, tmp_path, top_entropy_quantile):
    with mock.patch.object(_core, "cut_into_pieces", wraps=_core.cut_into_pieces) as cut:
        run = train(GRPOTrainer, model, tmp_path, top_entropy_quantile=top_entropy_quantile)
    assert cut.call_count == run.trainer.state.global_step == 2


def test_with_completions_that_the_model_samples(model, tmp_path):
    assert_folds_alike(model, tmp_path, arguments={"rollout_func": None})


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "grpo", "importance_sampling_level": "sequence"},
        {"loss_type": "bnpo", "delta": 1.2, "mask_truncated_completions": True},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "off_policy_mask_threshold": 0.01},
        {"loss_type": "dapo", "entropy_coef": 0.1, "pad_to_multiple_of": 16},
        {"loss_type": "cispo", "epsilon_high": 1.1, "use_bias_correction_kl": False},
        {"loss_type": "sapo", "use_adaptive_entropy": True, "entropy_target": 5.0},
        {"loss_type": "luspo", "importance_sampling_level": "sequence", "learning_rate": 0.03},
        {"loss_type": "vespo", "gradient_checkpointing": False},
    ],
    ids=lambda options: options["loss_type"],
)
def test_every_loss_type(model, tmp_path, options):
    assert_folds_alike(model, tmp_path, **OFF_POLICY, **options)


@pytest.mark.usefixtures("without_spot_check")
def test_the_old_policy_and_reference_passes_are_folded(model, tmp_path):
    _, folded = assert_folds_alike(model, tmp_path, data=prompts(4, 400), **OFF_POLICY)
    probes = 2 * PROBE_TOKENS
    assert folded.scored == 2 * folded.distinct_tokens() + probes


def test_top_entropy_quantile_takes_one_more_forward_pass(model, tmp_path):
    options = {"top_entropy_quantile": 0.3, "entropy_coef": 0.1}
    _, folded = assert_folds_alike(model, tmp_path, setup=break_entropy_ties, **options)
    assert folded.trained == folded.distinct_tokens() < folded.scored


@pytest.mark.parametrize("mode", ["token_truncate", "sequence_mask"])
def test_the_correction_for_another_samplers_logprobs(model, tmp_path, mode):
    def as_if_vllm_had_sampled(trainer):
        trainer.use_vllm, trainer._last_loaded_step = True, -1
        trainer.vllm_generation = types.SimpleNamespace(sync_weights=lambda: None)

    _, folded = assert_folds_alike(
        model, tmp_path, setup=as_if_vllm_had_sampled, vllm_importance_sampling_mode=mode
    )
    assert folded.logged("sampling/importance_sampling_ratio/mean")


def test_tool_results_are_seen_but_not_trained_on(model, tmp_path):
    def add_tool_results(trainer):
        def rollouts(*arguments):
            result = plain(*arguments)
            masks = [[int(word % 3 > 0) for word in ids] for ids in result["completion_ids"]]
            return result | {"env_mask": masks}

        plain, trainer.rollout_func = trainer.rollout_func, rollouts

    _, folded = assert_folds_alike(model, tmp_path, setup=add_tool_results)
    assert "tool_mask" in folded.trainer._buffered_inputs[0]


@pytest.mark.parametrize(
    "options",
    [
        {"steps_per_generation": 2},
        {"steps_per_generation": 8},
        {"steps_per_generation": 2, "num_iterations": 2},
        {"steps_per_generation": 6, "max_steps": 3},
        {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 8},
        {"gradient_accumulation_steps": 8, "per_device_train_batch_size": 1},
        # Three generations of two micro-batches: each epoch ends on a short step.
        {"steps_per_generation": 2, "max_steps": -1, "num_train_epochs": 2, "data": prompts(3, 40)},
        {"data": prompts(5, 40).to_iterable_dataset()},
    ],
    ids=lambda options: ",".join(f"{k}={v}" for k, v in options.items() if k != "data") or "stream",
)
def test_every_rhythm_of_generating_and_stepping(model, tmp_path, options):
    assert_folds_alike(model, tmp_path, **options)


def test_keep_groups_gives_each_step_whole_groups(model, tmp_path, monkeypatch):
    options = {"steps_per_generation": 8}
    shuffled = train(GRPOTrainer, model, tmp_path, **options)
    kept = train(GRPOTrainer, model, tmp_path, arguments={"keep_groups": True}, **options)
    assert kept.trained <= 1.02 * kept.distinct_tokens() < shuffled.trained

    monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch)
    means_of_means = ["clip_ratio", "entropy"]
    assert_same(train(trl.GRPOTrainer, model, tmp_path, **options), kept, ignoring=means_of_means)


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_its_base_as_the_reference(model, tmp_path, reentrant):
    adapter = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1)
    assert_folds_alike(
        model,
        tmp_path,
        arguments={"peft_config": adapter},
        disable_dropout=True,
        gradient_checkpointing_kwargs={"use_reentrant": reentrant},
        **OFF_POLICY,
    )


@pytest.mark.usefixtures("without_spot_check")
def test_evaluation(model, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "beta": 0.1}
    arguments = {"eval_dataset": prompts(3, 40)}  # its last batch is short
    stock, folded = assert_folds_alike(model, tmp_path, arguments=arguments, **options)
    assert len(folded.logged("eval_loss")) == 2
    assert folded.scored < stock.scored / 2


def test_resuming(model, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1, "max_steps": 3, "num_iterations": 2}
    train(GRPOTrainer, model, tmp_path, **options)
    options |= {"save_strategy": "no", "resume": str(tmp_path / "checkpoint-1")}
    assert_folds_alike(model, tmp_path, **options)


def gap(run, reference):
    """Between two updates, relative to the second."""
    ours, theirs, start = (
        torch.cat([x.float().flatten() for x in named.values()])
        for named in (weights(run.trainer.model), weights(reference.trainer.model), run.start)
    )
    return float((ours - theirs).norm() / (theirs - start).norm())


@pytest.mark.parametrize("float32_head", [False, True])
def test_under_bf16_autocast_it_is_as_near_to_float32_as_stock(model, tmp_path, float32_head):
    options = {"max_steps": 1, "beta": 0.1, "cast_lm_head_to_fp32": float32_head}
    with fresh_accelerate():
        exact = train(trl.GRPOTrainer, model, tmp_path, **options)
    dtypes = set()

    def watch_head(trainer):
        dtypes.clear()
        trainer.model.lm_head.register_forward_hook(lambda _, __, x: dtypes.add(x.dtype))

    stock, folded = both(model, tmp_path, bf16=True, setup=watch_head, **options)
    assert folded.warnings == []
    assert 1e-4 < gap(folded, exact) < 1.5 * gap(stock, exact)
    assert dtypes == {torch.float32 if float32_head else torch.bfloat16}


def test_the_loss_is_scaled_for_fp16(model, tmp_path):
    def scale(trainer):  # Accelerate makes a scaler only on a GPU
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")

    assert_folds_alike(model, tmp_path, setup=scale)


class TestExperts:
    @pytest.fixture
    def model(self, tmp_path):
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        return save_model(tmp_path / "model", "qwen3_moe", **experts)

    def test_without_the_balancing_loss(self, model, tmp_path):
        assert_folds_alike(model, tmp_path, router_aux_loss_coef=0.0)

    def test_the_balancing_loss_is_that_of_the_step_as_one_micro_batch(self, model, tmp_path):
        options = {"router_aux_loss_coef": 0.5}
        whole = {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 8}
        stock = train(trl.GRPOTrainer, model, tmp_path, **options, **whole)
        folded = train(GRPOTrainer, model, tmp_path, **options)
        assert_same(stock, folded, ignoring=["entropy"])  # a mean of the micro-batches' means
        assert folded.warnings == []
        assert folded.logged("aux_loss")
        assert not folded.trainer.model.config.output_router_logits


class Recording:
    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        self._metrics["train"]["seen"].append(loss.item() ** 2)
        return loss


class Squared:
    """Not a sum over rows."""

    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        return loss + 5 * loss**2


class Imitating:
    """Its own loss, which also runs the model on other ids."""

    def _compute_loss(self, model, inputs):
        ids = torch.arange(3, 15).view(2, 6)
        logprobs, *_ = self._get_per_token_logps_and_entropies(model, ids, torch.ones_like(ids), 4)
        return super()._compute_loss(model, inputs) - 0.1 * logprobs.mean()


class OwnScores:
    def _get_per_token_logps_and_entropies(self, *args, **kwargs):
        return trl.GRPOTrainer._get_per_token_logps_and_entropies(self, *args, **kwargs)


def test_a_subclass_sees_each_micro_batch_once_and_costs_no_pass(model, tmp_path):
    _, folded = assert_folds_alike(model, tmp_path, mixin=Recording)
    assert folded.trained == folded.distinct_tokens()


def test_a_subclass_that_changes_the_loss_gets_its_own_gradient(model, tmp_path):
    stock, folded = both(model, tmp_path, mixin=Squared)
    assert_same(stock, folded)
    assert folded.warnings == [
        "treefold adds a forward pass to each step: compute_loss is not TRL's own"
    ]


def test_a_subclass_may_run_the_model_on_more(model, tmp_path):
    assert_folds_alike(model, tmp_path, mixin=Imitating)


def test_a_subclass_that_scores_by_itself_is_told(model, tmp_path):
    stock, folded = both(model, tmp_path, mixin=OwnScores)
    assert_same(stock, folded)
    [warning] = folded.warnings
    assert "_get_per_token_logps_and_entropies" in warning
    assert folded.logged("treefold/saving") == [1, 1]


def test_the_example_learns_and_saves(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "trl_grpo.py"))
    *steps, _ = example["train"](str(tmp_path), steps=8).state.log_history
    assert steps[0]["reward"] < 0.25 < 0.5 < steps[-1]["reward"]
    assert min(step["treefold/saving"] for step in steps) > 8


def test_lora_dropout_folds_and_a_second_pass_draws_its_masks_again(tmp_path):
    """A subclass's loss takes one pass for its scores, and another for its gradient."""

    class TwoPasses(GRPOTrainer):
        def _compute_loss(self, *args):
            return super()._compute_loss(*args)

    adapter = peft.LoraConfig(
        target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False
    )
    model, options = save_model(tmp_path / "model"), {"arguments": {"peft_config": adapter}}
    one, two = (train(kind, model, tmp_path, **options) for kind in (GRPOTrainer, TwoPasses))
    assert_same(one, two)
    [notice] = one.warnings
    assert "shares dropout masks" in notice
    assert min(one.logged("treefold/saving")) > 2
