"""treefold.trl.GRPOTrainer against TRL's own, on two ranks that Accelerate wraps."""

from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, ParallelismConfig, PartialState
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from trl.generation.vllm_generation import VLLMGeneration
from trl_datasets import both_watched
from trl_runs import (
    LONG_PROMPTS,
    OFF_POLICY,
    assert_folds_alike,
    assert_same,
    both,
    break_entropy_ties,
    create,
    fresh_accelerate,
    prompts,
    save_model,
)
from two_ranks import on_two_ranks

from treefold.trl import GRPOTrainer

FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2}}


class Squared:
    """Differs from TRL's loss on one rank only."""

    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        return loss + dist.get_rank() * 5 * loss**2


class MoreThanText:
    """Has an input besides the ids, on one rank only."""

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        others = {"num_images": [1] * len(inputs), "image_sizes": torch.zeros(len(inputs), 2)}
        return batch | (others if dist.get_rank() else {})


@mock.patch.dict("os.environ", TREEFOLD_SPOT_CHECK="0")  # its tokens would count
def check_long_prompts(model, folder, wrapper, **options):
    options |= {"optim": "adamw_torch", "learning_rate": 1e-3, "max_grad_norm": 1.0}
    _, folded = assert_folds_alike(model, folder, data=prompts(6, 200), **LONG_PROMPTS, **options)
    assert isinstance(folded.trainer.model_wrapped, wrapper)
    # Each rank holds whole groups, so its distinct tokens are its part of the ideal.
    assert [len({tuple(row[:100]) for row in rows}) for rows in folded.batches] == [1, 1, 1]
    assert folded.distinct_tokens() >= 0.9 * (folded.trained + folded.scored)


def check_ranks_go_the_same_way(model, folder, **options):
    for mixin, message in (Squared, "adds a forward pass"), (MoreThanText, "image_sizes"):
        stock, folded = both(model, folder, mixin=mixin, **options)
        assert_same(stock, folded)
        [warning] = folded.warnings
        assert message in warning

    def scale_by_index_on_rank_1(trainer):
        table = 1 + (torch.arange(999.0) - 24).clamp(min=0)[:, None] * dist.get_rank() / 30
        trainer.model.model.layers[0].mlp.register_forward_hook(
            lambda _, __, x: x * table[: x.shape[1]].to(x)
        )

    stock, folded = both(model, folder, setup=scale_by_index_on_rank_1, **options)
    assert_same(stock, folded)
    [warning] = folded.warnings
    assert "on rank 1 found that its hidden states differ" in warning


def check_weights_sent_to_vllm(model, folder, **options):
    """TRL's own code gathers them before each generation. Only vLLM itself is a stand-in."""

    def start(generation):
        generation.llm, generation.received = mock.Mock(), []
        engine = generation.llm.llm_engine.model_executor.driver_worker.model_runner.model
        engine.load_weights = lambda named: generation.received.extend(
            (name, weight.detach().clone()) for name, weight in named
        )

    options |= {"use_vllm": True, "vllm_mode": "colocate", "max_steps": 3}
    options |= {"vllm_importance_sampling_mode": "token_truncate"}
    with mock.patch.object(VLLMGeneration, "_init_vllm", start):
        stock, folded = assert_folds_alike(model, folder, **options)
    theirs, ours = (run.trainer.vllm_generation.received for run in (stock, folded))
    assert [name for name, _ in ours] == list(stock.start) * 3
    for (name, actual), (_, expected) in zip(ours, theirs, strict=True):
        assert type(actual) is torch.Tensor, name
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def check_other_trainers(model, folder, **options):
    assert_folds_alike(model, folder, name="RLOOTrainer", beta=0.1, learning_rate=0.03, **options)
    one_piece = {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 8}
    assert_folds_alike(model, folder, **one_piece, **options)
    stock, folded = both_watched("DPOTrainer", model, folder, **options)
    assert_same(stock, folded)
    assert folded.warnings == []
    assert folded.trained == folded.distinct_tokens()


def check_ddp(model, folder):
    check_other_trainers(model, folder)
    check_long_prompts(model, folder, DistributedDataParallel)
    check_ranks_go_the_same_way(model, folder)
    adapter = {"peft_config": peft.LoraConfig(r=4, target_modules="all-linear")}
    # A group lies on both ranks, and the loss talks to the other rank in the middle.
    spread = {"num_generations": 16, "top_entropy_quantile": 0.5, "gradient_checkpointing": False}
    assert_folds_alike(
        model, folder, arguments=adapter, setup=break_entropy_ties, **OFF_POLICY, **spread
    )


def check_fsdp2(model, tied, folder):
    check_other_trainers(tied, folder, **FSDP2)
    check_weights_sent_to_vllm(model, folder, **FSDP2)
    check_weights_sent_to_vllm(tied, folder, beta=0.1, **FSDP2)
    check_long_prompts(model, folder, FSDPModule, **FSDP2)
    check_ranks_go_the_same_way(model, folder, **FSDP2)
    evaluating = {"eval_strategy": "steps", "arguments": {"eval_dataset": prompts(4, 40)}}
    adaptive = {"use_adaptive_entropy": True, "entropy_target": 5.0}
    # Accelerate shards the last norm, the output layer and a tied embedding as one unit.
    assert_folds_alike(tied, folder, **OFF_POLICY, **evaluating, **adaptive, **FSDP2)


def check_setups_are_named(model, folder):
    """As Transformers and Accelerate make them from a user's settings."""
    for options, cause in (
        ({"ddp_static_graph": True}, "ddp_static_graph"),
        ({"fsdp": True, "fsdp_config": {"version": 1, "sync_module_states": False}}, "FSDP1"),
        ({"parallelism_config": ParallelismConfig(tp_size=2)}, "parallelism_config"),
    ):
        with fresh_accelerate(), pytest.warns(UserWarning, match=f"treefold.*{cause}"):
            create(GRPOTrainer, model, folder, **options)


def allow_fsdp_on_a_cpu():
    """Accelerate shards only where it sees several accelerators; nothing else needs one."""
    start = PartialState.__init__

    def as_if_on_gpus(state, *args, **kwargs):
        start(state, *args, **kwargs)
        if state.distributed_type == DistributedType.MULTI_CPU:
            state.distributed_type = DistributedType.MULTI_GPU

    PartialState.__init__ = as_if_on_gpus


def check_on_the_cpu(model, tied, folder):
    with fresh_accelerate():
        check_ddp(model, folder)
    with fresh_accelerate():
        allow_fsdp_on_a_cpu()
        check_fsdp2(model, tied, folder)
    check_setups_are_named(model, folder)


def check_on_a_gpu(model, folder, wrapper, options):
    with fresh_accelerate():
        check_weights_sent_to_vllm(model, folder, **options)
        check_long_prompts(model, folder, wrapper, **options)


def test_ddp_and_fsdp2(tmp_path):
    model = save_model(tmp_path / "model", num_hidden_layers=2)
    tied = save_model(tmp_path / "tied", tie_word_embeddings=True)
    on_two_ranks(check_on_the_cpu, "cpu", tmp_path, model, tied, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("wrapper", "options"),
    [(DistributedDataParallel, {}), (FSDPModule, FSDP2)],
    ids=["ddp", "fsdp2"],
)
def test_over_nccl(wrapper, options, tmp_path):
    model = save_model(tmp_path / "model", num_hidden_layers=2)
    on_two_ranks(check_on_a_gpu, "cuda", tmp_path, model, tmp_path, wrapper, options)
