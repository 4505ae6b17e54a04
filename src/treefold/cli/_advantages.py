"""GRPO's advantages: each reward, normalised within its group."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from treefold.cli._terminal import counted
from treefold.cli.rollouts._rollout import Rollout
from treefold.cli.rollouts._sequences import Sequence

_EPSILON = 1e-4  # as in TRL


def advantages(
    rollouts: list[Rollout], sequences: list[Sequence]
) -> tuple[NDArray[np.float64], str]:
    """One value a rollout, and a line that says where they came from."""
    groups = _groups(rollouts, sequences)
    values = np.zeros(len(rollouts))
    unequal = 0
    for members in groups:
        rewards = np.array([rollouts[member].reward for member in members])
        if rewards.min() < rewards.max():
            values[members] = (rewards - rewards.mean()) / (rewards.std(ddof=1) + _EPSILON)
            unequal += 1
    if not unequal:
        # Zero advantages give zero gradients, which agree whatever was computed.
        cause = "no group has unequal rewards" if groups else "there are no rewards"
        return np.random.default_rng(0).normal(size=len(rollouts)), f"random, as {cause}"
    column = next(rollout.reward_column for rollout in rollouts if rollout.reward is not None)
    key = next((repr(r.group_column) for r in rollouts if r.group_column), "prompt")
    text = f"from {column!r}, which varies in {unequal:,} of {counted(len(groups), 'group')}"
    missing = sum(rollout.reward is None for rollout in rollouts)
    unrewarded = f"; 0 for {counted(missing, 'rollout')} without a reward" if missing else ""
    return values, f"{text} by {key}{unrewarded}"


def _groups(rollouts: list[Rollout], sequences: list[Sequence]) -> list[list[int]]:
    """The rollouts that have a reward, by group column or else by prompt."""
    prompts = {s.rollout: s.keys[: s.prompt_length] for s in reversed(sequences)}
    groups: dict[str | bytes, list[int]] = defaultdict(list)
    for index, rollout in enumerate(rollouts):
        if rollout.reward is not None:
            groups[rollout.group or prompts[index].tobytes()].append(index)
    return list(groups.values())
