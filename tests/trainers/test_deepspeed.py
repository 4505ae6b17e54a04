"""ZeRO 1 to 3, with DeepSpeed itself on two CPU ranks. scripts/test installs it apart."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from trl_datasets import both_watched
from trl_runs import (
    OFF_POLICY,
    assert_folds_alike,
    assert_same,
    both,
    fresh_accelerate,
    save_model,
    weights,
)
from two_ranks import on_two_ranks

import treefold

sys.path.append(str(Path(__file__).parents[1] / "models"))
from tiny_models import assert_same_gradients, build, pad, rollouts, row_by_row

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")

RATE = 0.02


def settings(stage, **zero):
    # Or ZeRO-3 would keep all of so small a model whole.
    zero |= {"stage": stage, "stage3_param_persistence_threshold": 0}
    zero |= dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 2000)
    return {"zero_optimization": zero, "zero_allow_untested_optimizer": True}


def own_rows(step, rank):
    """The ranks differ in their number of pieces, and one has no rows in one micro-batch."""
    return [] if (step, rank) == (1, 1) else rollouts(step % 3 + rank)[: 6 - 3 * rank]


def check_backward(config, family="qwen3", **options):
    import deepspeed

    model, expected = build(family, **options), build(family, **options)
    if family != "qwen3":
        model.train().gradient_checkpointing_enable()
    config = config | {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2}
    config["gradient_clipping"] = 0
    config["zero_optimization"] |= {
        "stage3_max_reuse_distance": 0,
        "stage3_prefetch_bucket_size": 0,
    }
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in range(4):
        rows = own_rows(step, dist.get_rank())
        treefold.backward(
            engine, lambda scores, _: -scores.logprobs.sum(), rows, max_tokens=24, strict=True
        )
        if engine.zero_optimization_stage() == 3:  # a held prefix's pass lets its weights go too
            assert not any(p.numel() for p in model.model.layers[1].mlp.parameters())
        engine.step()
        for rows in filter(None, (own_rows(step, rank) for rank in range(2))):
            (-row_by_row(expected, *pad(rows))[0].sum() / 4).backward()
        if step % 2:
            before, after = weights(expected), weights(model)
            moved = {name: (before[name] - x) / RATE for name, x in after.items()}
            assert_same_gradients(moved, {n: p.grad for n, p in expected.named_parameters()})
            expected.load_state_dict(after, strict=False)  # which names a tied weight once
            expected.zero_grad()

    ids, mask = pad(own_rows(0, dist.get_rank()))
    with torch.no_grad():
        scores = treefold.score(engine, ids, mask, max_tokens=24, strict=True)
        torch.testing.assert_close(
            scores.logprobs, row_by_row(expected, ids, mask)[0], rtol=0, atol=1e-3
        )
    with pytest.raises(ValueError, match="only through its scores"):
        treefold.backward(engine, lambda *_: model.model.norm.weight.sum(), ids, max_tokens=99)


def for_trl(stage):
    automatic = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    return settings(stage) | dict.fromkeys((*automatic, "gradient_clipping"), "auto")


class Squared:
    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        return loss + 5 * loss**2


def check_trainers(stage, model, folder):
    with fresh_accelerate():
        _, folded = assert_folds_alike(model, folder, deepspeed=for_trl(stage), beta=0.1)
        assert folded.trainer.model_wrapped.zero_optimization_stage() == stage
        assert folded.distinct_tokens() >= 0.9 * folded.trained
    if stage == 2:
        with fresh_accelerate():
            assert_same(*both(model, folder, Squared, deepspeed=for_trl(stage), **OFF_POLICY))
    if stage == 3:
        with fresh_accelerate():
            options = {"deepspeed": for_trl(stage), "learning_rate": 0.03}
            assert_folds_alike(model, folder, name="RLOOTrainer", **options)
        with fresh_accelerate():
            stock, folded = both_watched("DPOTrainer", model, folder, deepspeed=for_trl(stage))
            assert_same(stock, folded)
            assert folded.warnings == []
            assert folded.trained == folded.distinct_tokens()


def check(model, folder):
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.ops import __compatible_ops__

    __compatible_ops__["deepspeed_shm_comm"] = False  # which would be compiled now; gloo serves
    for stage in 1, 2, 3:
        check_backward(settings(stage))
    check_backward(settings(1, overlap_comm=True))
    check_backward(settings(3), "qwen3_5_text", tie_word_embeddings=True)
    for stage in 1, 2, 3:
        check_trainers(stage, model, folder)


def test_backward_and_the_trainers(tmp_path):
    on_two_ranks(check, "cpu", tmp_path, save_model(tmp_path / "model"), tmp_path)
