"""Two ranks that each run a slice of one batch, against one process and the unfolded model."""

import pytest
import torch
import torch.distributed as dist
from tiny_models import assert_same_gradients, build, gradients, pad, rollouts, row_by_row
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from two_ranks import on_two_ranks
from updates import Loss, accumulated, distinct_tokens, embedded_tokens, group

import treefold

NESTED, STAR, ONE_TOKEN = pad(rollouts()), pad(group(20, 7, 4)), pad([[3]])
NONE = torch.zeros(2, 0, 4, dtype=torch.int64).unbind()


def shard(model):
    mesh = dist.init_device_mesh(model.device.type, (2,))
    for module in (*model.model.layers, model.lm_head, model):
        fully_shard(module, mesh=mesh)
    return model


def through_score(wrapper, loss, ids, mask, **options):
    scores = treefold.score(wrapper, ids, mask, **options)
    total = loss.of(scores.logprobs, scores.entropy)
    total.backward()
    return total.detach()


def through_backward(wrapper, loss, ids, mask, **options):
    return treefold.backward(wrapper, loss, ids, mask, max_tokens=9, keep_attention=True, **options)


def check_updates(wrap, family, reentrant=False, **settings):
    model, reference = build(family, **settings).train(), build(family, **settings)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    wrapper = wrap(model)
    options = {"entropy": True, "strict": True, "sequence_group": dist.group.WORLD}
    for update in (through_score, through_backward):
        for ids, mask in (NESTED, STAR):
            loss, temperature = Loss(ids.shape), torch.linspace(0.7, 1.3, len(ids))
            total = update(wrapper, loss, ids, mask, temperature=temperature, **options)
            expected = loss.of(*row_by_row(reference, ids, mask, temperature=temperature))
            torch.testing.assert_close(total, expected.detach(), rtol=1e-5, atol=1e-4)
            ours = accumulated(model)
            if wrap is shard:
                ours = {name: grad.full_tensor() for name, grad in ours.items()}
            assert_same_gradients(ours, gradients(reference, expected))
            model.zero_grad()
        for ids, mask in (ONE_TOKEN, NONE):  # rank 1, or neither, has a token
            assert update(wrapper, Loss(ids.shape), ids, mask, **options) == 0
            model.zero_grad()


def check_each_runs_half():
    model = build("qwen3")
    counts = embedded_tokens(model)
    with torch.no_grad():
        treefold.score(model, *NESTED, sequence_group=dist.group.WORLD)
        assert counts == [(distinct_tokens(rollouts()) + 1) // 2]
        scores = treefold.score(model, *STAR, max_tokens=9, sequence_group=dist.group.WORLD)
        torch.testing.assert_close(scores.logprobs, row_by_row(model, *STAR)[0], rtol=0, atol=5e-5)


def check_refusals():
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    for model, batch, message in (
        (build("qwen3"), (NESTED, STAR)[dist.get_rank()], "must pass the same rows"),
        (build("qwen3", num_attention_heads=3, num_key_value_heads=1), STAR, "3 heads evenly"),
        (build("qwen3_moe", output_router_logits=True), STAR, "output_router_logits=False"),
        (build("llama", rope_parameters=dynamic, max_position_embeddings=8), STAR, "rotary"),
    ):
        with pytest.raises(ValueError, match=f"^sequence_group: .*{message}"):
            treefold.score(model, *batch, sequence_group=dist.group.WORLD)
    with pytest.raises(TypeError, match=r"^sequence_group: must be a process group, not int"):
        treefold.score(build("qwen3"), *STAR, sequence_group=2)


def check_bad_batches(wrap):
    """Rank 1 has an id beyond the vocabulary, in a model's very first call and in a later one."""
    guilty, (ids, mask) = dist.get_rank() == 1, STAR
    sliced = {"sequence_group": dist.group.WORLD}

    def infer(wrapper, _, *batch, **options):
        with torch.no_grad():
            treefold.score(wrapper, *batch, max_tokens=30, **options)

    for call, options in (
        *((call, sliced) for call in (infer, through_score, through_backward)),
        *((call, {}) for call in (infer, through_score)),
    ):
        wrapper = wrap(build("qwen3"))
        for _ in range(2):
            with pytest.raises(ValueError if guilty else RuntimeError, match="input_ids: row 0"):
                call(wrapper, Loss(ids.shape), ids + 1000 * guilty, mask, **options)
            through_score(wrapper, Loss(ids.shape), ids, mask, **options)


def run_rank():
    check_bad_batches(shard)
    check_bad_batches(DistributedDataParallel)
    check_updates(shard, "qwen3")
    check_updates(shard, "qwen3", reentrant=True, num_key_value_heads=1)  # fewer than ranks
    check_updates(DistributedDataParallel, "qwen3", num_attention_heads=6, num_key_value_heads=3)
    check_updates(DistributedDataParallel, "gpt_oss")  # sinks, a window and experts
    check_updates(shard, "deepseek_v3", v_head_dim=4)  # values narrower than keys
    check_updates(shard, "qwen3_5_text", linear_num_key_heads=1)  # fewer than ranks
    check_updates(DistributedDataParallel, "falcon_h1", reentrant=True, num_hidden_layers=1)
    check_each_runs_half()
    check_refusals()


def test_two_ranks_under_ulysses_give_one_process_s_gradients(tmp_path):
    on_two_ranks(run_rank, "cpu", tmp_path)
