"""Runs veRL's trainer, from a batch of rollouts to the actor's update, on its own Ray workers."""

import sys
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field

import ray
import torch
import transfer_queue as tq
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from verl.single_controller.ray import (
    RayClassWithInitArgs,
    RayResourcePool,
    RayWorkerGroup,
    create_colocated_worker_cls,
)
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.utils.py_functional import temp_env_var
from verl.utils.tensordict_utils import list_of_dict_to_tensordict
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl_inputs import configure, save_models


@contextmanager
def enqueued(rows):
    keys = [f"{row['uid']}_{row['session_id']}_0" for row in rows]
    tags = [{"seq_len": len(row["input_ids"])} for row in rows]
    tq.kv_batch_put(keys, "train", fields=list_of_dict_to_tensordict(rows), tags=tags)
    try:
        yield tq.KVBatchMeta(keys=keys, tags=tags, partition_id="train")
    finally:
        tq.kv_clear(list(tq.kv_list("train")["train"]), "train")


@dataclass
class Step:
    metrics: dict
    scores: dict = field(default_factory=dict)  # by the field's name and the row's key
    embedded: dict = field(default_factory=dict)  # tokens on both ranks, by pass
    order: list = field(default_factory=list)  # keys


class Cluster:
    """Two worker processes, which job after job reuses: starting one takes most of the time."""

    def __init__(self, folder):
        self.folder = folder
        save_models(folder)
        config = self.config()
        worker = ray.remote(ActorRolloutRefWorker)
        roles = {r: RayClassWithInitArgs(worker, config.actor_rollout_ref, r) for r in _ROLES}
        self._group = RayWorkerGroup(
            RayResourcePool([2], max_colocate_count=1),
            create_colocated_worker_cls(roles),
            device_name="cpu",
        )
        tq.init(config.transfer_queue)
        self.on_ranks(_connect, folder / "store")
        self.modules_at_start = self.on_ranks(_modules)[0]

    def config(self, *settings):
        return configure(self.folder, *settings)

    def on_ranks(self, function, *args):
        return ray.get([w.__ray_call__.remote(function, *args) for w in self._group.workers])

    def start(self, *settings):
        """A trainer, set up as by its `init` but without datasets and rollout servers."""
        config = self.config(*settings)
        trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config)
        trainer.global_steps = 1
        trainer.ref_in_actor = config.actor_rollout_ref.model.lora_rank > 0
        trainer._init_tokenizer()
        self.on_ranks(_replace_workers, config.actor_rollout_ref)
        groups = self._group.spawn(_ROLES)
        trainer.actor_rollout_wg, trainer.ref_policy_wg = groups["actor"], groups["ref"]
        trainer.actor_rollout_wg.init_model()
        if trainer.use_reference_policy and not trainer.ref_in_actor:
            trainer.ref_policy_wg.init_model()
        self.on_ranks(_count_embedded)
        return trainer

    def step(self, trainer, rows, order=None):
        """The stages of the trainer's `_step_once` after sampling. `order` sorts the rows' keys."""
        step, fields = Step({}), ["old_log_probs", "entropy"]
        stages = {"old": trainer._compute_old_log_prob}
        if trainer.use_reference_policy:
            stages["ref"] = trainer._compute_ref_log_prob
            fields.append("ref_log_prob")
        stages |= {"advantage": trainer._compute_advantage, "update": trainer._update_actor}
        with enqueued(rows) as batch:
            batch = trainer._balance_batch(batch, step.metrics)
            if order is not None:
                batch.reorder(sorted(range(len(batch)), key=lambda row: order(batch.keys[row])))
            step.order = list(batch.keys)
            for name, stage in stages.items():
                batch = stage(batch, step.metrics)
                step.embedded[name] = self.embedded()
            data = tq.kv_batch_get(batch.keys, "train", select_fields=fields)
        del step.embedded["advantage"]
        for name in fields:
            by_key = zip(batch.keys, data[name].unbind(), strict=True)
            step.scores[name] = {key: x for key, x in by_key if not key.startswith("pad")}
        return step

    def embedded(self):
        """The tokens that have reached an embedding layer since the last call."""
        return sum(self.on_ranks(_take_embedded))

    def warnings(self):
        """treefold's, on each rank since the job's start."""
        return self.on_ranks(lambda process: [w for w in process.warned if "treefold" in w])

    def weights(self):
        return self.on_ranks(_weights)[0]


_ROLES = ("actor", "ref")


# These run in the workers.


def _modules(_):
    return set(sys.modules)


def _connect(process, store):
    """Left to itself, veRL would name the CPU's backend twice."""
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=process.rank)


def _replace_workers(process, config):
    torch.manual_seed(0)  # for LoRA
    process.warned = []
    warnings.showwarning = lambda message, *_: process.warned.append(str(message))
    with temp_env_var("DISABLE_WORKER_INIT", "1"):
        process.worker_dict |= {role: ActorRolloutRefWorker(config.copy(), role) for role in _ROLES}


def _count_embedded(process):
    def count(_, arguments):
        if torch._dynamo.eval_frame._stance.stance != "force_eager":  # as in treefold's checks
            process.embedded.append(arguments[0].numel())

    process.embedded = []
    for role, worker in process.worker_dict.items():
        if inner := getattr(worker, role):
            layer = inner.engine.module.get_input_embeddings()
            layer.register_forward_pre_hook(count)


def _take_embedded(process):
    total = sum(process.embedded)
    process.embedded.clear()
    return total


def _weights(process):
    model = process.worker_dict["actor"].actor.engine.module
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
