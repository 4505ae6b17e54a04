"""Images on two ranks, of which one may have none."""

import pytest
import torch
import torch.distributed as dist
from tiny_models import assert_same_gradients, gradients
from tiny_vision import build, process, row_by_row
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from two_ranks import on_two_ranks
from updates import Loss, accumulated

import treefold

PICTURES = ["12A345678", "12A346789", "12B345678", "9A345", "1234567", "12A34B5C6", "12A34B5C7"]
TEXT, SHORT = ["12345678901", "12345678902"], ["12"]


def shard(model):
    """The tower's layers apart, and the rest of it with the root."""
    mesh = dist.init_device_mesh("cpu", (2,))
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules and module is not model:
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def through_score(wrapper, batch, **options):
    loss = Loss(batch["input_ids"].shape)
    loss.of(treefold.score(wrapper, **batch, strict=True, **options).logprobs, None).backward()


def through_backward(wrapper, batch, **options):
    loss = Loss(batch["input_ids"].shape)
    treefold.backward(wrapper, loss, **batch, max_tokens=18, strict=True, **options)


def assert_averaged(model, family, pair):
    reference = build(family)
    scores = (row_by_row(reference, family, rows) for rows in pair)
    expected = gradients(reference, sum(Loss(x.shape).of(x, None) for x in scores) / 2)
    ours = accumulated(model)
    ours = {name: getattr(x, "full_tensor", x.clone)() for name, x in ours.items()}
    assert_same_gradients(ours, expected)
    model.zero_grad()


def check(families):
    for family in families:
        model = shard(build(family).train())
        model.gradient_checkpointing_enable()
        for pair in (PICTURES, SHORT), (TEXT, PICTURES):
            for update in through_backward, through_score:
                update(model, process(family, pair[dist.get_rank()]))
                assert_averaged(model, family, pair)

        # Ulysses: a slice may have a part of an image, or none.
        for update in through_backward, through_score:
            update(model, process(family, PICTURES), sequence_group=dist.group.WORLD)
            assert_averaged(model, family, (PICTURES, PICTURES))

    family = "qwen3_vl"
    model = build(family).train()
    through_backward(
        DistributedDataParallel(model), process(family, (PICTURES, TEXT)[dist.get_rank()])
    )
    assert_averaged(model, family, (PICTURES, TEXT))

    batch = process(family, ["1A2", "1B2"][dist.get_rank() :][:1])
    with pytest.raises(ValueError, match="must pass the same rows"):
        treefold.score(build(family), **batch, sequence_group=dist.group.WORLD)
    if dist.get_rank():
        batch["pixel_values_videos"] = torch.zeros(24, 24)
    with pytest.raises(ValueError, match="same kinds of input"):
        treefold.score(shard(build(family)), **batch)


def test_two_ranks(tmp_path):
    on_two_ranks(check, "cpu", tmp_path, ["qwen3_vl", "idefics3"])
