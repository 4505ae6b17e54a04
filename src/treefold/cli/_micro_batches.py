"""Cuts a batch into micro-batches under one budget of tokens, as suits each way."""

from dataclasses import dataclass

import numpy as np

from treefold.cli._sequences import Sequence
from treefold.cli._tokenizers import Ids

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
    """Sorted, a sequence shares most with its neighbour. Cuts fall where least is shared."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].ids.tobytes())
    ids = [sequences[index].ids for index in order]
    shared = np.array([0, *map(_shared_length, ids, ids[1:]), 0])  # with the sequence before
    new_before = np.cumsum([0, *(np.array(list(map(len, ids))) - shared[:-1])])
    batches = []
    begin = 0
    while begin < len(order):
        start = new_before[begin] - shared[begin]  # a micro-batch's first sequence is all new
        limits = [start + max_tokens // 2, start + max_tokens]
        half, full = np.searchsorted(new_before, limits, "right")
        last = max(int(full) - 1, begin + 1)
        end = min(range(last, max(int(half) - 2, begin), -1), key=lambda cut: shared[cut])
        batches.append(MicroBatch(order[begin:end], int(new_before[end] - start)))
        begin = end
    return batches


def _shared_length(a: Ids, b: Ids) -> int:
    length = min(len(a), len(b))
    differs = np.flatnonzero(a[:length] != b[:length])
    return int(differs[0]) if len(differs) else length
