"""`RayPPOTrainer`, on which veRL's recipes are built. Its batch is padded tensors."""

import torch
from torch.nn.utils.rnn import pad_sequence
from verl import DataProto
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl_inputs import ON, rollouts, tokens

ROWS = sorted(rollouts(0), key=lambda row: row["uid"])


def padded():
    def column(name, side):
        return pad_sequence([row[name] for row in ROWS], batch_first=True, padding_side=side)

    prompts, responses = column("prompts", "left"), column("responses", "right")
    ids = torch.cat([prompts, responses], 1)
    tensors = {
        **{"prompts": prompts, "responses": responses, "input_ids": ids},
        **{"attention_mask": (ids > 0).long(), "position_ids": (ids > 0).cumsum(1) - 1},
        "response_mask": column("response_mask", "right"),
        "advantages": torch.linspace(-1, 1, len(ids))[:, None] * (responses > 0),
        "row": torch.arange(len(ids)),
    }
    meta = {"temperature": 0.8, "global_token_num": tensors["attention_mask"].sum(1).tolist()}
    return DataProto.from_dict(tensors, {"uid": [row["uid"] for row in ROWS]}, meta)


def update(cluster, *job):
    """The old log-probs, the gradient's norm, the new weights, and the update's tokens."""
    started = cluster.start(*job)
    trainer = object.__new__(RayPPOTrainer)  # whose __init__ would read datasets
    trainer.config, trainer.actor_rollout_wg = started.config, started.actor_rollout_wg
    batch = padded()
    trainer._balance_batch(batch, {})
    batch = batch.union(trainer._compute_old_log_prob(batch)[0])
    cluster.embedded()
    norm = trainer._update_actor(batch).meta_info["metrics"]["actor/grad_norm"]
    logprobs = batch.batch["old_log_probs"][batch.batch["row"].argsort()]
    return logprobs, norm, cluster.weights(), cluster.embedded()


def test_it_reaches_stock_s_weights_with_the_whole_saving(cluster):
    (*folded, ours), (*stock, theirs) = update(cluster, ON), update(cluster)
    torch.testing.assert_close(folded, stock, rtol=0, atol=1e-4)
    before, after = tokens(ROWS)
    assert theirs == before
    assert ours <= after / 0.9
