"""Stock and folded veRL, from the same weights and rollouts, on two ranks."""

import functools

import pytest
import torch
from verl_inputs import ON, PROMPTS, RESPONSES, rollouts, settings, tokens

GRPO = settings("actor.use_kl_loss=true", "actor.kl_loss_coef=0.1", "actor.entropy_coeff=0.05")
DAPO = settings(
    f"actor.ppo_mini_batch_size={PROMPTS // 2}",
    "actor.clip_ratio_low=0.02",
    "actor.clip_ratio_high=0.03",
    "actor.clip_ratio_c=10",
    "actor.ppo_epochs=2",
)
LORA = (*GRPO, *settings("model.lora_rank=4", "actor.loss_agg_mode=seq-mean-token-mean"))
FIXED = settings(
    "actor.use_dynamic_bsz=false",
    "actor.ppo_micro_batch_size_per_gpu=1",
    "rollout.log_prob_micro_batch_size_per_gpu=2",
    "ref.log_prob_micro_batch_size_per_gpu=1",
)
# FSDP1 repeats the prompt of a group that exceeds the budget, so this one holds any group.
FSDP1 = settings("actor.strategy=fsdp", "actor.ppo_max_token_len_per_gpu=128")
ULYSSES = settings("actor.ulysses_sequence_parallel_size=2", "actor.ppo_max_token_len_per_gpu=35")
FUSED = settings("model.use_fused_kernels=true")
BATCHES = [rollouts(seed) for seed in range(3)]


def train(cluster, *job, batches=BATCHES, orders=(None,) * 3):
    trainer = cluster.start(*job)
    before = cluster.weights()
    steps = [cluster.step(trainer, *given) for given in zip(batches, orders, strict=False)]
    after = cluster.weights()
    assert max((after[name] - before[name]).abs().max() for name in before) > 9e-4
    return steps, after


trained = functools.cache(train)
thorough = pytest.mark.thorough
both_strategies = pytest.mark.parametrize(
    "variant", [(), pytest.param(FSDP1, marks=thorough)], ids=["fsdp2", "fsdp1"]
)


def assert_same(folded, stock):
    for ours, theirs in zip(folded[0], stock[0], strict=True):
        torch.testing.assert_close(ours.scores, theirs.scores, rtol=0, atol=1e-4)
        assert ours.metrics.keys() == {*theirs.metrics, "actor/treefold/saving"}
        for name in ("loss", "pg_loss", "kl_loss", "entropy_loss", "entropy", "grad_norm"):
            expected = theirs.metrics.get(f"actor/{name}", 0)
            assert ours.metrics.get(f"actor/{name}", 0) == pytest.approx(
                expected, rel=1e-4, abs=1e-6
            )
    torch.testing.assert_close(folded[1], stock[1], rtol=0, atol=1e-4)


def assert_saves(steps, batches=BATCHES, epochs=1):
    """Not in the first step, which also probes the model with a few tokens."""
    for step, rows in zip(steps[1:], batches[1:], strict=True):
        before, after = tokens(rows)
        assert before / after > 2.5
        for name, embedded in step.embedded.items():
            saving = before * (epochs if name == "update" else 1) / embedded
            assert saving >= 0.9 * before / after, name
        assert step.metrics["actor/treefold/saving"] == pytest.approx(before / after, rel=0.1)


def test_stock_is_untouched_until_the_setting_is_given(cluster):
    assert "treefold.trainers.verl._plugin" in cluster.modules_at_start  # by its entry point
    assert "treefold._core" not in cluster.modules_at_start
    trained(cluster, *GRPO, ON)
    for step, rows in zip(trained(cluster, *GRPO)[0], BATCHES, strict=True):
        assert step.embedded == dict.fromkeys(["old", "ref", "update"], tokens(rows)[0])
        assert "actor/treefold/saving" not in step.metrics


@pytest.mark.parametrize(
    "variant",
    [(), (*FIXED, *FUSED), FSDP1, ULYSSES, pytest.param((*ULYSSES, *FSDP1), marks=thorough)],
    ids=["fsdp2", "fixed-and-fused", "fsdp1", "ulysses", "ulysses-and-fsdp1"],
)
def test_grpo_reaches_stock_s_weights_with_the_whole_saving(cluster, variant):
    folded = trained(cluster, *GRPO, *variant, ON)
    assert_same(folded, trained(cluster, *GRPO))
    assert_saves(folded[0])
    assert folded[0][0].embedded.keys() == {"old", "ref", "update"}


@pytest.mark.parametrize(
    "variant",
    [(), pytest.param(FSDP1, marks=thorough), pytest.param(ULYSSES, marks=thorough)],
    ids=["fsdp2", "fsdp1", "ulysses"],
)
def test_qwen3_5_on_text(cluster, variant):
    """veRL replaces its forward, runs its vision tower on a blank, and gives positions 4 axes."""
    job = settings(f"model.path={cluster.folder / 'qwen3_5'}")
    batches = [
        [row | {"position_ids": row["position_ids"].repeat(4, 1)} for row in rows]
        for rows in BATCHES[:2]
    ]
    folded = train(cluster, *job, *variant, ON, batches=batches)
    assert cluster.warnings() == [[], []]
    assert_saves(folded[0], batches)
    assert_same(folded, train(cluster, *job, batches=batches))


@both_strategies
def test_lora_is_its_own_reference(cluster, variant):
    folded = train(cluster, *LORA, *variant, ON)
    assert_same(folded, trained(cluster, *LORA))
    assert_saves(folded[0])
    assert folded[0][-1].metrics["actor/kl_loss"] > 0


def test_dapo_with_mini_batches_of_whole_groups(cluster):
    folded = train(cluster, *DAPO, ON)
    assert_saves(folded[0], epochs=2)
    assert folded[0][-1].metrics["actor/pg_clipfrac"] > 0
    assert_same(folded, train(cluster, *DAPO, orders=[step.order.index for step in folded[0]]))


@thorough
def test_dapo_with_stock_s_mini_batches_and_filler_rows(cluster):
    batches = [rollouts(0, prompts=3), rollouts(1)]
    job = *DAPO, *settings("actor.ppo_max_token_len_per_gpu=128")  # a filler's length
    folded = train(cluster, *job, ON, "+treefold.keep_mini_batches=true", batches=batches)
    assert len(folded[0][0].order) == PROMPTS * RESPONSES
    assert_same(folded, train(cluster, *job, batches=batches))


@both_strategies
def test_a_rank_with_only_fillers_keeps_step(cluster, variant):
    """Rank 0 needs several calls of the model, and rank 1 one, in which it scores nothing."""
    rows = [row for row in rollouts(0) if row["session_id"] < 2]
    job = settings("actor.ppo_max_token_len_per_gpu=128")
    fillers_last = {"batches": [rows], "orders": [lambda key: key.startswith("pad")]}
    folded = train(cluster, *job, *variant, ON, **fillers_last)
    assert all(key.startswith("pad") for key in folded[0][0].order[len(rows) :])
    assert_same(folded, train(cluster, *job, **fillers_last))


@both_strategies
@thorough
def test_mixed_precision_is_as_close_to_float32_as_stock_s(cluster, variant):
    job = *GRPO, *variant, *settings("actor.fsdp_config.mixed_precision.param_dtype=bf16")
    exact = trained(cluster, *GRPO)[0][0]
    folded, stock = (train(cluster, *job, *on, batches=BATCHES[:1])[0][0] for on in ([ON], []))

    def error(step):
        ours, theirs = step.scores["old_log_probs"], exact.scores["old_log_probs"]
        return torch.cat([ours[key] - theirs[key] for key in theirs]).norm()

    assert 1e-3 < error(folded) < 1.5 * error(stock)
    norm = exact.metrics["actor/grad_norm"]
    assert folded.metrics["actor/grad_norm"] == pytest.approx(norm, rel=0.03)


@thorough
def test_one_row_that_ids_do_not_describe_unfolds_the_batch_on_all_ranks(cluster):
    pictured, shifted = rollouts(0), rollouts(1)
    pictured[0]["multi_modal_inputs"] = {"pixel_values": torch.ones(1, 3)}
    shifted[0]["position_ids"] = shifted[0]["position_ids"] + 1
    job = settings("model.use_remove_padding=false")
    batches = [pictured, shifted, rollouts(2)]
    folded = train(cluster, *job, ON, batches=batches)
    for warned in cluster.warnings():
        assert "unfolded: treefold does not fold its pixel_values" in warned[0]
        assert "unfolded: its position_ids" in warned[-1]
    assert [step.metrics["actor/treefold/saving"] > 1 for step in folded[0]] == [False, False, True]
    assert_same(folded, train(cluster, *job, batches=batches))
