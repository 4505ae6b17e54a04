"""One GRPO update: log-probs, loss and gradients, a micro-batch at a time."""

import os
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

import treefold
from treefold._errors import UserError, summary
from treefold.cli._micro_batches import MicroBatch
from treefold.cli._sequences import Sequence
from treefold.cli._unfolded import unfolded_logprobs

# Gives the log-probs of a micro-batch's scored tokens, one sequence after another.
Scorer = Callable[[Any, list[Sequence]], torch.Tensor]


def score_unfolded(model: Any, sequences: list[Sequence]) -> torch.Tensor:
    ids = _padded([sequence.ids for sequence in sequences], model.device)
    scored = _padded([sequence.scored for sequence in sequences], model.device)
    return unfolded_logprobs(model, ids, scored)


def score_folded(model: Any, sequences: list[Sequence]) -> torch.Tensor:
    ids = _padded([sequence.ids for sequence in sequences], model.device)
    scored = _padded([sequence.scored for sequence in sequences], model.device)
    real = _padded([np.ones_like(sequence.scored) for sequence in sequences], model.device)
    try:
        with mock.patch.dict(
            os.environ, {"TREEFOLD_SPOT_CHECK": "0"}
        ):  # `compare` checks every row
            scores = treefold.score(model, ids, real, loss_mask=scored, strict=True)
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot run folded: {summary(error)}") from error
    return scores.logprobs[scored]


def update(
    model: Any,
    scorer: Scorer,
    sequences: list[Sequence],
    advantages: NDArray[np.float64],
    micro_batches: Iterable[MicroBatch],
) -> torch.Tensor:
    """Adds the gradients to the model's, and returns the log-probs in the sequences' order."""
    counts = [int(sequence.scored.sum()) for sequence in sequences]
    weights = advantages / sum(counts)
    found: dict[int, torch.Tensor] = {}
    for micro_batch in micro_batches:
        members = micro_batch.members
        sizes = [counts[member] for member in members]
        weight = np.repeat([weights[sequences[member].rollout] for member in members], sizes)
        logprobs = scorer(model, [sequences[member] for member in members])
        # The first update on fresh rollouts: the ratio is 1, so clipping does nothing.
        ratio = (logprobs - logprobs.detach()).exp()
        torch.autograd.backward(-(ratio * torch.from_numpy(weight).to(ratio)).sum())
        found.update(zip(members, torch.split(logprobs.detach(), sizes), strict=True))
    return torch.cat([found[index] for index in range(len(sequences))])


def _padded(rows: list[NDArray[Any]], device: torch.device) -> torch.Tensor:
    return pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True).to(device)
