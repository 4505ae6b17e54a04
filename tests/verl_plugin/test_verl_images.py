"""veRL's actor on a small Qwen-VL, stock and folded, on two ranks. One may have no image."""

import warnings
from types import SimpleNamespace

import pytest
import tiny_vision
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from two_ranks import on_two_ranks
from verl.utils import tensordict_utils as tu
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.utils.padding import response_from_nested
from verl_inputs import ON, configure, save_model, settings

from treefold.trainers.verl import _order

# By step and rank. Two prompts have the same ids, and two the same image.
PROMPTS = [
    (["12A3", "12B3", "9A"], ["1A2C3", "45a6", "789"]),
    (["12A3", "9A", "12a3"], ["123456", "654321", "1111111"]),
]
RESPONSES = ["123", "1245", "67"]


def rollouts(family, model, prompts):
    """As veRL's agent loop makes them."""
    rows = []
    for prompt in prompts:
        for number, response in enumerate(RESPONSES):
            media = tiny_vision.process(family, [prompt + response])
            ids, mask, types = map(media.pop, ("input_ids", "attention_mask", "mm_token_type_ids"))
            grids = media.get("image_grid_thw")
            axes, _ = model.model.get_rope_index(ids, mm_token_type_ids=types, image_grid_thw=grids)
            if grids is not None:
                media["images_seqlens"] = grids.prod(1)
            scored = torch.ones(len(response), dtype=torch.int64)
            rows.append(
                {
                    **{"input_ids": ids[0], "multi_modal_inputs": media},
                    **{"prompts": ids[0, : -len(response)], "responses": ids[0, -len(response) :]},
                    **{"response_mask": scored, "loss_mask": scored},
                    "position_ids": torch.cat([mask.cumsum(1) - 1, axes[:, 0]]),
                    "advantages": scored * (number - 0.8),
                }
            )
    return rows


def batch(rows, **options):
    data = tu.list_of_dict_to_tensordict(rows)
    tu.assign_non_tensor(data, temperature=0.8, calculate_entropy=True, **options)
    return data


def train(folder, family, steps, *job):
    worker = ActorRolloutRefWorker(configure(folder, *job).actor_rollout_ref, "actor")
    worker.init_model()
    model, results, savings = worker.actor.engine.module, [], []
    for prompts in PROMPTS[:steps]:
        rows = rollouts(family, model, prompts[dist.get_rank()])
        data = batch(rows, compute_loss=False)
        scores = worker.compute_log_prob(data)["log_probs"]
        old = response_from_nested(scores, data["response_mask"].cpu()).unbind()
        rows = [row | {"old_log_probs": x} for row, x in zip(rows, old, strict=True)]
        output = worker.update_actor(batch(rows, global_batch_size=18, mini_batch_size=18))
        metrics = tu.get(output, "metrics")
        results.append((old, torch.tensor(metrics["grad_norm"])))
        savings.append(torch.tensor(metrics.get("treefold/saving", 1.0)).min())
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return (results, weights), min(savings)


def check_actor(folder, family, jobs):
    warnings.filterwarnings("error", "treefold runs")
    # veRL's own Qwen2.5-VL needs flash attention to remove padding, and fails on text alone.
    steps = 1 if family == "qwen2_5_vl" else 2
    stock, _ = train(folder, family, steps, *settings("model.use_remove_padding=false"))
    assert all(norm > 0.1 for _, norm in stock[0])
    for job in jobs:
        folded, saving = train(folder, family, steps, *settings(*job), ON)
        torch.testing.assert_close(folded, stock, rtol=1e-4, atol=1e-4, check_device=False)
        assert saving > 1.4


IN_PIECES = ("actor.ppo_max_token_len_per_gpu=24", "rollout.log_prob_max_token_len_per_gpu=24")
FSDP1 = ("actor.strategy=fsdp", "actor.ppo_max_token_len_per_gpu=30")


@pytest.mark.parametrize(
    ("family", "jobs"),
    [
        ("qwen3_vl", [IN_PIECES]),
        pytest.param("qwen3_vl", [(), FSDP1], marks=pytest.mark.thorough),
        pytest.param("qwen2_5_vl", [IN_PIECES], marks=pytest.mark.thorough),
        pytest.param("qwen3_5", [IN_PIECES], marks=pytest.mark.thorough),
    ],
)
def test_steps_reach_stock_s_weights(family, jobs, tmp_path):
    save_model(tiny_vision.build(family), tmp_path)
    on_two_ranks(check_actor, "cpu", tmp_path, tmp_path, family, jobs)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_over_nccl(family, tmp_path, monkeypatch):
    monkeypatch.delenv("VERL_USE_EXTERNAL_MODULES")  # the CPU's platform
    save_model(tiny_vision.build(family), tmp_path)
    on_two_ranks(check_actor, "cuda", tmp_path, tmp_path, family, [IN_PIECES, FSDP1])


def test_the_driver_tells_groups_with_the_same_ids_apart():
    trainer = SimpleNamespace(processor=SimpleNamespace(image_token_id=7))
    a, b, c = _order._keys(trainer, [torch.tensor([1, 7, 7, 2])] * 3, ["p", "q", "p"])
    assert torch.equal(a, c)
    assert (a == b).tolist() == [True, False, False, True]
