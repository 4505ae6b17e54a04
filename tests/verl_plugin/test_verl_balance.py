"""The order that the driver gives a batch."""

import numpy as np
import pytest
from verl_inputs import ON, rollouts, settings
from verl_jobs import enqueued

TWO_PROMPTS = settings("actor.ppo_mini_batch_size=2")


def shares(order, mini_batches):
    """[mini-batch][rank], as the workers will cut them."""
    return np.reshape(order, (2, mini_batches, -1)).swapaxes(0, 1).tolist()


def balanced(trainer, rows):
    with enqueued(rows) as batch:
        return trainer._balance_batch(batch, {}).keys


def test_each_rank_of_each_mini_batch_gets_whole_groups(cluster):
    trainer = cluster.start(*TWO_PROMPTS, ON)
    for seed in range(3):
        rows = rollouts(seed, prompts=8)
        order = balanced(trainer, rows)
        assert len(set(order)) == len(rows)
        arrived = list(dict.fromkeys(row["uid"] for row in rows))
        for number, step in enumerate(shares(order, 4)):
            uids = [{key.split("_")[0] for key in share} for share in step]
            assert list(map(len, uids)) == [1, 1]
            assert set.union(*uids) == set(arrived[2 * number : 2 * number + 2])


def test_fillers_are_spread_over_the_mini_batches(cluster):
    order = balanced(cluster.start(*TWO_PROMPTS, ON), rollouts(0, prompts=5)[:-2])
    fillers = [sum(key.startswith("pad") for key in np.ravel(step)) for step in shares(order, 3)]
    assert fillers == [2, 2, 2]


def test_settings_that_depend_on_batching_are_named(cluster):
    names = (
        "actor.policy_loss.loss_mode=kl_cov",
        "actor.loss_agg_mode=seq-mean-token-sum-norm",
        "actor.shuffle=true",
    )
    with pytest.warns(UserWarning, match="treefold") as caught:
        balanced(cluster.start(*TWO_PROMPTS, *settings(*names), ON), rollouts(0))
    text = " ".join(str(warning.message) for warning in caught)
    assert [name for name in names if name in text] == list(names)
