"""One GRPO update: log-probs, loss and gradients, a micro-batch at a time."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

import treefold
from treefold._errors import UserError, summary
from treefold.cli._micro_batches import MicroBatch
from treefold.cli._unfolded import unfolded_logprobs
from treefold.cli.rollouts._sequences import Sequence
from treefold.models import TOKEN_TYPES

_SPOT_CHECK = "TREEFOLD_SPOT_CHECK"

# Gives the log-probs of a micro-batch's scored tokens, one sequence after another.
Scorer = Callable[[Any, list[Sequence]], torch.Tensor]


def score_unfolded(model: Any, sequences: list[Sequence]) -> torch.Tensor:
    ids = _padded([sequence.ids for sequence in sequences], model.device)
    scored = _padded([sequence.scored for sequence in sequences], model.device)
    return unfolded_logprobs(model, ids, scored, _image_inputs(model, ids, sequences))


def score_folded(model: Any, sequences: list[Sequence]) -> torch.Tensor:
    ids = _padded([sequence.ids for sequence in sequences], model.device)
    scored = _padded([sequence.scored for sequence in sequences], model.device)
    real = _padded([np.ones_like(sequence.scored) for sequence in sequences], model.device)
    images = _image_inputs(model, ids, sequences)
    try:
        scores = treefold.score(model, ids, real, loss_mask=scored, strict=True, **images)
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot run folded: {summary(error)}") from error
    return scores.logprobs[scored]


@contextlib.contextmanager
def without_spot_check() -> Iterator[None]:
    """`compare` checks every row itself, and the spot check would count in its time."""
    before = os.environ.get(_SPOT_CHECK)
    os.environ[_SPOT_CHECK] = "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_SPOT_CHECK]
        else:
            os.environ[_SPOT_CHECK] = before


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


def _image_inputs(model: Any, ids: torch.Tensor, sequences: list[Sequence]) -> dict[str, Any]:
    """As the processor would give them for these rows together."""
    images = [image.inputs for sequence in sequences for image in sequence.images]
    if not images:
        return {}
    axis = int(images[0]["pixel_values"].ndim == 5)  # Idefics3's are rows of tiles: fill one row
    return {
        name: (ids == model.config.image_token_id).long()
        if name in TOKEN_TYPES
        else torch.cat([image[name] for image in images], axis).to(model.device)
        for name in images[0]
    }


def _padded(rows: list[NDArray[Any]], device: torch.device) -> torch.Tensor:
    return pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True).to(device)
