"""veRL's actor, stock and folded, on two ranks that need no Ray, and so can share one GPU."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from two_ranks import on_two_ranks
from verl.utils import tensordict_utils as tu
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.utils.padding import response_from_nested
from verl_inputs import ON, PROMPTS, RESPONSES, configure, rollouts, save_models, settings, tokens

ROWS = PROMPTS * RESPONSES


def own_rows(seed):
    """Whole groups, as the driver deals them out."""
    rows = [row for row in rollouts(seed) if int(row["uid"][1:]) % 2 == dist.get_rank()]
    return [row | {"advantages": row["rm_scores"].flip(0).cumsum(0) - 0.5} for row in rows]


def batch(rows, **options):
    data = tu.list_of_dict_to_tensordict(rows)
    tu.assign_non_tensor(data, temperature=0.8, calculate_entropy=True, **options)
    return data


def train(folder, *job):
    """What two steps give, and the tokens that the second one embeds."""
    config = configure(folder, *settings("actor.entropy_coeff=0.05"), *job)
    worker = ActorRolloutRefWorker(config.actor_rollout_ref, "actor")
    worker.init_model()
    model, results, embedded = worker.actor.engine.module, [], []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: embedded.append(ids[0].numel() * torch.is_grad_enabled())
    )
    for seed in range(2):
        embedded.clear()
        rows = own_rows(seed)
        data = batch(rows, compute_loss=False)
        scores = worker.compute_log_prob(data)["log_probs"]
        old = response_from_nested(scores, data["response_mask"].cpu()).unbind()
        rows = [row | {"old_log_probs": x} for row, x in zip(rows, old, strict=True)]
        output = worker.update_actor(batch(rows, global_batch_size=ROWS, mini_batch_size=ROWS))
        results.append((old, torch.tensor(tu.get(output, "metrics")["grad_norm"])))
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return (results, weights), sum(embedded)


def check_actor(folder):
    stock, embedded = train(folder)
    before, after = tokens(own_rows(1))
    assert embedded == before
    assert all(norm > 0.1 for _, norm in stock[0])
    for strategy in ("fsdp2", "fsdp"):
        job = settings(f"actor.strategy={strategy}", "actor.ppo_max_token_len_per_gpu=128")
        folded, embedded = train(folder, *job, ON)
        torch.testing.assert_close(folded, stock, rtol=1e-4, atol=1e-4, check_device=False)
        assert after <= embedded < 1.1 * after


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.thorough), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_two_steps_reach_stock_s_weights(device, tmp_path, monkeypatch):
    if device == "cuda":
        monkeypatch.delenv("VERL_USE_EXTERNAL_MODULES")  # the CPU's platform
    save_models(tmp_path)
    on_two_ranks(check_actor, device, tmp_path, tmp_path)
