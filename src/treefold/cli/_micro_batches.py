"""Cuts a batch into micro-batches under one budget of tokens, as suits each way."""

from dataclasses import dataclass

import treefold
from treefold.cli.rollouts._sequences import Sequence

_MAX_PADDING = 0.05  # of a micro-batch


@dataclass(frozen=True)
class MicroBatch:
    members: list[int]  # indices of sequences
    tokens: int  # that the model computes, padding included


def unfolded_micro_batches(sequences: list[Sequence], max_tokens: int) -> list[MicroBatch]:
    """Sequences of about one length go together, so that little is padding."""
    lengths = [len(sequence.ids) for sequence in sequences]
    batches: list[list[int]] = []
    width = real = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        real += lengths[index]
        padded = width * (len(batches[-1]) + 1) if batches else 0
        if not batches or padded > max_tokens or padded - real > _MAX_PADDING * padded:
            batches.append([])
            width = real = lengths[index]
        batches[-1].append(index)
    return [MicroBatch(members, lengths[members[0]] * len(members)) for members in batches]


def folded_micro_batches(sequences: list[Sequence], max_tokens: int) -> list[MicroBatch]:
    """As in the unfolded way, a sequence longer than the budget runs alone."""
    ids = [sequence.keys for sequence in sequences]
    short = [index for index, row in enumerate(ids) if len(row) <= max_tokens]
    [plan] = treefold.split([ids[index] for index in short], max_tokens=max_tokens)
    batches = [[short[row] for row in rows] for rows in plan if rows]
    batches += [[index] for index, row in enumerate(ids) if len(row) > max_tokens]
    return [
        MicroBatch(members, len(treefold.pack([ids[index] for index in members]).forest))
        for members in batches
    ]
