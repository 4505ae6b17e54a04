"""A folded model on two ranks, whose batches differ in layout and in whether they fold at all."""

import warnings

import torch
import torch.distributed as dist
from tiny_models import (
    assert_same_gradients,
    build,
    gradients,
    pad,
    record_calls,
    rollouts,
    weighted,
)
from torch.distributed.fsdp import fully_shard
from two_ranks import on_two_ranks

import treefold


def fsdp2(model, together):
    mesh, body = dist.init_device_mesh("cpu", (2,)), model.model
    others = [body.embed_tokens, [body.norm, model.lm_head]] if together else [body]
    for module in *body.layers, *others, model:
        fully_shard(module, mesh=mesh)
    return model


def inputs(step, rank):
    ids, mask = pad(rollouts(rank), "left" if (step, rank) == (2, 0) else "right")
    if (step, rank) == (0, 1):  # nothing is shared
        ids, mask = torch.arange(3, 43).view(4, 10), torch.ones(4, 10)
    both_ways = {"is_causal": False} if (step, rank) == (1, 0) else {}
    return {"input_ids": ids, "attention_mask": mask} | both_ways


def loss(model, inputs):
    return weighted(model(**inputs).logits[inputs["attention_mask"] == 1])


def check():
    rank, reference = dist.get_rank(), build("qwen3")
    warnings.filterwarnings("ignore", "treefold runs .* is_causal")
    ddp = torch.nn.parallel.DistributedDataParallel
    for wrap in ddp, lambda model: fsdp2(model, False), lambda model: fsdp2(model, True):
        for first in True, False:
            model = build("qwen3").train()
            if first:
                model.gradient_checkpointing_enable()
            calls = record_calls(model.get_input_embeddings())
            wrapper = wrap(treefold.fold(model)) if first else treefold.fold(wrap(model))
            for step in range(3):
                model.zero_grad()
                ours = gradients(model, loss(wrapper, inputs(step, rank)))
                ours = {n: x if wrap is ddp else x.full_tensor() for n, x in ours.items()}
                mean = sum(loss(reference, inputs(step, other)) for other in range(2)) / 2
                assert_same_gradients(ours, gradients(reference, mean))
            assert [shape[0] for shape in calls] == [[1, 6, 1], [4, 1, 1]][rank]


def test_ddp_and_fsdp2_before_and_after(tmp_path):
    on_two_ranks(check, "cpu", tmp_path)
