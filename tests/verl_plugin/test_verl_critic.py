"""veRL's critic, stock and folded, on two ranks that need no Ray."""

import functools
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from test_verl_engine import ROWS, batch, own_rows
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from two_ranks import on_two_ranks
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import TrainingWorker, TrainingWorkerConfig
from verl.workers.utils.losses import value_loss
from verl.workers.utils.padding import response_from_nested
from verl_inputs import _FLOAT32, ON, configure, save_models, tokens


def load_without_flash_attn(local_path, torch_dtype, model_config, **_):
    torch.manual_seed(0)
    return transformers.AutoModelForTokenClassification.from_pretrained(
        local_path, dtype=torch_dtype, config=model_config, attn_implementation="sdpa"
    )


def start(folder, *job):
    """As the trainer does."""
    own = (
        *(f"critic.model.path={folder}", "critic.optim.lr=1e-3", "critic.use_dynamic_bsz=true"),
        *("+critic.ppo_infer_max_token_len_per_gpu=128", "critic.fsdp.use_torch_compile=false"),
        *("+critic.fsdp.mixed_precision=" + _FLOAT32, "algorithm.adv_estimator=gae"),
    )
    config = configure(folder, *own, *job)
    trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config)
    critic = omega_conf_to_dataclass(trainer.config.critic)
    critic.engine.infer_max_token_len_per_gpu = critic.ppo_infer_max_token_len_per_gpu
    critic.engine.max_token_len_per_gpu = critic.ppo_infer_max_token_len_per_gpu
    parts = critic.model, critic.engine, critic.optim, critic.checkpoint
    names = "model_config", "engine_config", "optimizer_config", "checkpoint_config"
    worker = TrainingWorker(
        TrainingWorkerConfig(model_type="value_model", **dict(zip(names, parts, strict=True)))
    )
    with mock.patch("verl.utils.model.load_valuehead_model", load_without_flash_attn):
        worker.reset()
    worker.set_loss_fn(functools.partial(value_loss, config=critic))
    return worker


def train(folder, *job):
    """What two steps give, the tokens that the second one embeds, and its logged saving."""
    worker, results, embedded = start(folder, *job), [], []
    model = worker.engine.module
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: embedded.append(ids[0].numel() * torch.is_grad_enabled())
    )
    for seed in range(2):
        embedded.clear()
        rows = own_rows(seed)
        data = batch(rows, compute_loss=False)
        values = response_from_nested(worker.infer_batch(data)["values"], data["response_mask"])
        old = values.unbind()
        rows = [
            r | {"values": x, "returns": r["advantages"]} for r, x in zip(rows, old, strict=True)
        ]
        output = worker.train_mini_batch(batch(rows, global_batch_size=ROWS, mini_batch_size=ROWS))
        metrics = tu.get(output, "metrics")
        results.append((old, torch.tensor(metrics["grad_norm"])))
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return (results, weights), sum(embedded), metrics.get("treefold/saving")


def check_critic(folder):
    stock, embedded, _ = train(folder, "critic.strategy=fsdp2")
    before, after = tokens(own_rows(1))
    assert embedded == before
    assert all(norm > 0.1 for _, norm in stock[0])
    for strategy in ("fsdp2", "fsdp"):
        folded, embedded, savings = train(folder, f"critic.strategy={strategy}", ON)
        torch.testing.assert_close(folded, stock, rtol=1e-4, atol=1e-4, check_device=False)
        assert after <= embedded < 1.1 * after
        assert torch.tensor(savings).flatten()[dist.get_rank()] == before / embedded


def test_two_steps_reach_stock_s_weights(tmp_path):
    save_models(tmp_path)
    on_two_ranks(check_critic, "cpu", tmp_path, tmp_path)
