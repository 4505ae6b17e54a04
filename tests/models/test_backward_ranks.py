"""treefold.backward on two ranks whose forests differ, or of which one has none."""

import pytest
import torch
import torch.distributed as dist
from tiny_models import (
    assert_matches,
    assert_same_gradients,
    build,
    gradients,
    pad,
    rollouts,
    row_by_row,
)
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from two_ranks import on_two_ranks
from updates import Loss, accumulated, group

import treefold

NESTED, STAR, SMALL = pad(rollouts()), pad(group(20, 7, 4)), pad([[3, 4, 5], [3, 6]])
NONE = torch.zeros(2, 0, 4, dtype=torch.int64).unbind()
PAIRS = [(NESTED, STAR), (SMALL, NESTED), (NONE, STAR)]


def training(reentrant, family="qwen3", **settings):
    model = build(family, **settings).train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def shard(model, head_apart=True):
    mesh = dist.init_device_mesh(model.device.type, (2,))
    for module in (*model.model.layers, *[model.lm_head] * head_apart, model):
        fully_shard(module, mesh=mesh)
    return model


def update(wrapper, pair, **options):
    ids, mask = pair[dist.get_rank()]
    loss = Loss(ids.shape)
    treefold.backward(wrapper, loss, ids, mask, max_tokens=9, entropy=True, strict=True, **options)
    assert sorted(loss.seen) == list(range(len(ids)))


def whole(model):
    return {
        n: g.full_tensor() if hasattr(g, "full_tensor") else g
        for n, g in accumulated(model).items()
    }


def assert_averaged(model, *pairs):
    reference = build(model.config.model_type)
    batches = [batch for pair in pairs for batch in pair]
    loss = sum(Loss(ids.shape).of(*row_by_row(reference, ids, mask)) for ids, mask in batches)
    assert_same_gradients(whole(model), gradients(reference, loss / 2))
    model.zero_grad()


def check_failures(wrapper, model):
    """Rank 1 makes the mistakes."""
    guilty, (ids, mask) = dist.get_rank() == 1, STAR
    losses = []

    def fails_late(scores, rows):
        losses.append(None)
        return None if guilty and len(losses) == 2 else scores.logprobs.sum()

    for options, message in (
        ({"max_tokens": 0 if guilty else 9}, "at least 1"),
        ({"max_tokens": 3 if guilty else 9}, "shares with no other row"),
        ({"max_tokens": 9}, "must return a scalar"),
    ):
        with pytest.raises((TypeError, ValueError) if guilty else RuntimeError, match=message):
            treefold.backward(wrapper, fails_late, ids, mask, **options)
    model.zero_grad()
    update(wrapper, PAIRS[0])
    assert_averaged(model, PAIRS[0])


def check_ddp(reentrant, **options):
    model, reduced = training(reentrant), []
    wrapper = DistributedDataParallel(model, **options)

    def count(state, bucket):
        reduced.append(bucket.buffer().numel())
        return allreduce_hook(state, bucket)

    wrapper.register_comm_hook(None, count)
    size = sum(p.numel() for p in model.parameters())
    for pair in PAIRS:
        update(wrapper, pair, group=dist.group.WORLD)
        assert_averaged(model, pair)
    assert sum(reduced) == len(PAIRS) * size

    with wrapper.no_sync():
        update(wrapper, PAIRS[0])
    update(wrapper, PAIRS[1])
    assert_averaged(model, *PAIRS[:2])
    assert sum(reduced) == (len(PAIRS) + 1) * size
    check_failures(wrapper, model)


def check_fsdp(reentrant, head_apart):
    model = shard(training(reentrant), head_apart)
    for pair in PAIRS:
        update(model, pair)
        assert_averaged(model, pair)
    check_failures(model, model)
    with torch.no_grad():
        for pair in PAIRS:
            batch = pair[dist.get_rank()]
            scores = treefold.score(model, *batch, entropy=True, max_tokens=9)
            assert_matches(build("qwen3"), scores, *batch)


def check_hybrid(wrap, family):
    model = training(False, family)
    wrapper = wrap(model)
    for pair in PAIRS[::2]:
        update(wrapper, pair)
        assert_averaged(model, pair)


def check_balancing_loss(wrap):
    model, reference = (training(False, "qwen3_moe", output_router_logits=True) for _ in range(2))
    wrapper, pair = wrap(model), (SMALL, NESTED)
    losses = (reference(input_ids=ids, attention_mask=mask).aux_loss for ids, mask in pair)
    theirs = gradients(reference, sum(losses) / 2)
    for _ in range(2):  # DDP rebuilds its buckets in the second
        model.zero_grad()
        treefold.backward(wrapper, lambda s, _: s.aux_loss, *pair[dist.get_rank()], max_tokens=9)
        ours = whole(model)
        assert_same_gradients({name: ours[name] for name in theirs}, theirs)


def check_refusals():
    with pytest.raises(ValueError, match=r"^group: .* neither DDP nor FSDP2"):
        update(build("qwen3"), PAIRS[0], group=dist.group.WORLD)
    with pytest.raises(ValueError, match=r"^model: .* static_graph"):
        update(DistributedDataParallel(build("qwen3"), static_graph=True), PAIRS[0])


def run_rank():
    check_ddp(reentrant=True, gradient_as_bucket_view=True)
    check_ddp(reentrant=False, find_unused_parameters=True)
    check_fsdp(reentrant=None, head_apart=False)
    check_fsdp(reentrant=False, head_apart=True)
    check_fsdp(reentrant=True, head_apart=False)
    for wrap in (DistributedDataParallel, shard):
        check_balancing_loss(wrap)
    check_hybrid(shard, "qwen3_5_text")
    check_hybrid(DistributedDataParallel, "nemotron_h")
    check_refusals()


def test_ddp_and_fsdp2_average_the_ranks_gradients(tmp_path):
    on_two_ranks(run_rank, "cpu", tmp_path)
