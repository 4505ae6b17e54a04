"""What cannot be folded is named."""

import runpy

import pytest
import tiny_models
import verl
from verl.workers.engine import EngineRegistry
from verl_inputs import ON, rollouts, save_model, settings
from verl_jobs import enqueued

from treefold.trainers.verl import _plugin


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (settings("model.enable_activation_offload=true"), "model.enable_activation_offload"),
        (settings("actor.ppo_max_token_len_per_gpu=30"), "ppo_max_token_len_per_gpu .* only 30"),
        (["+actor_rollout_ref.model.override_config.attention_dropout=0.1"], "attention_dropout"),
        (["+treefold.keep_minibatches=true"], "treefold.keep_minibatches: is no setting"),
        (["+treefold.keep_mini_batches=stock"], "must be true or false, not 'stock'"),
    ],
)
def test_a_setting_stops_the_job(cluster, job, message):
    with pytest.raises(ValueError, match=message):
        cluster.step(cluster.start(*job, ON), rollouts(0))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"calculate_sum_pi_squared": True}, "actor.calculate_sum_pi_squared"),
        ({"distillation_use_topk": True}, "top-k distillation"),
        ({"force_group_size": 2}, "force_group_size"),
    ],
)
def test_a_request_to_the_worker_is_refused(cluster, option, message):
    trainer = cluster.start(ON)
    with enqueued(rollouts(0)) as batch:
        batch.extra_info |= option | {"temperature": 1.0, "compute_loss": False}
        with pytest.raises(ValueError, match=message):
            trainer.actor_rollout_wg.compute_log_prob(batch)


def test_dropout_folds_unless_it_is_not_to_be_shared(cluster, tmp_path):
    save_model(tiny_models.build("stablelm", hidden_dropout=0.1), tmp_path)
    job = *settings(f"model.path={tmp_path}"), ON
    assert cluster.step(cluster.start(*job), rollouts(0)).metrics["actor/treefold/saving"] > 2
    assert "shares dropout masks" in cluster.warnings()[0][0]
    with pytest.raises(ValueError, match="dropout or noise"):
        cluster.step(cluster.start(*job, "+treefold.share_dropout=false"), rollouts(0))


def test_another_engine_is_refused(cluster):
    config = cluster.config(ON, "actor_rollout_ref.actor.fsdp_config.strategy=fsdp_turbo")
    model, engine = config.actor_rollout_ref.model, config.actor_rollout_ref.actor.fsdp_config
    with pytest.raises(ValueError, match="strategy=fsdp_turbo"):
        EngineRegistry.new("language_model", "fsdp_turbo", model_config=model, engine_config=engine)


def test_another_release_of_verl_is_refused(monkeypatch):
    monkeypatch.setattr(verl, "__version__", "0.10.0")
    with pytest.raises(ImportError, match=r"works with veRL 0\.9, not 0\.10\.0"):
        runpy.run_path(_plugin.__file__)
