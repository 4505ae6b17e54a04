"""Scores targets from hidden states without ever holding the logits of all of them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from treefold.head import _any_layer, _linear
from treefold.head._chunk import Chunk, Transform, upload

# Logits in a chunk. Every chunk reads the whole weight and adds to the whole of its gradient, which
# would take too much of the time if chunks were small.
CPU_CHUNK_LOGITS = 2**24
GPU_CHUNK_LOGITS = 2**28
# The least rows in a chunk of a plain 16-bit layer on a GPU, where every chunk also rounds the sum
# that is the weight's gradient.
GPU_LINEAR_ROWS = 4096

_MAX_VOCABULARY = 2**31 - 1
_MAX_FACTOR = 1e37  # by which float32 logits can still be multiplied


@dataclass(frozen=True)
class Targets:
    """Tokens to score; CPU tensors of one length."""

    states: Tensor  # int64: the index of the hidden state that predicts each
    ids: Tensor  # int64
    temperature: Tensor  # float32


def score_targets(
    project: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Targets,
    *,
    vocabulary: int,
    transform: Transform,
    entropy: bool,
    verify: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Each target's log-prob and, if asked for, the entropy of its distribution; float32.

    `project` turns [1, n, size] states into logits. It applies to each state of `hidden`,
    [T, size], that some target needs, once for each temperature; and again in the backward pass,
    which with `verify` waits for the device to see that it still gives the same logits.
    """
    _check(hidden, targets, vocabulary, transform)
    layer = _linear.plain_linear(project, hidden)
    rows = (CPU_CHUNK_LOGITS if hidden.is_cpu else GPU_CHUNK_LOGITS) // vocabulary
    rows = rows // 128 * 128 or max(rows, 1)  # whole tiles of the matrix product
    if layer is not None and hidden.is_cuda and _linear.product_dtype(hidden).itemsize == 2:
        rows = max(rows, GPU_LINEAR_ROWS)

    chunks, order = _plan(targets, rows, vocabulary, transform)
    if layer is None:
        scores = _any_layer.score_chunks(project, hidden, chunks, verify)
    else:
        scores = _linear.score_chunks(layer, hidden, chunks)
    scores = torch.empty_like(scores).index_copy(1, upload(order, scores.device), scores)
    return scores[0], scores[1] if entropy else None


def _plan(
    targets: Targets, size: int, vocabulary: int, transform: Transform
) -> tuple[list[Chunk], Tensor]:
    """Chunks of up to `size` rows, and the order in which they hold the targets."""
    ids = targets.ids
    if len(ids) == 0:  # one row still, so that the output layer gets its zero gradient
        one = targets.temperature.new_ones(1)
        return [Chunk(vocabulary, transform, ids.new_zeros(1), one, ids.new_zeros(2), ids)], ids

    temperatures, kind = targets.temperature.unique(return_inverse=True)
    keys = targets.states * len(temperatures) + kind
    keys, row_of, counts = keys.unique(return_inverse=True, return_counts=True)
    states, temperature = keys // len(temperatures), temperatures[keys % len(temperatures)]
    first_target = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    order = (row_of * vocabulary + ids).argsort(stable=True)

    chunks = []
    for start in range(0, len(keys), size):
        rows, bounds = slice(start, start + size), first_target[start : start + size + 1]
        tables = states[rows], temperature[rows], bounds - bounds[0]
        chunks.append(Chunk(vocabulary, transform, *tables, ids[order[bounds[0] : bounds[-1]]]))
    return chunks, order


def _check(hidden: Tensor, targets: Targets, vocabulary: int, transform: Transform) -> None:
    if hidden.ndim != 2 or len(hidden) == 0:
        raise ValueError(f"hidden: must be [states, size] and not empty, not {list(hidden.shape)}")
    if not 0 < vocabulary <= _MAX_VOCABULARY:
        raise ValueError(f"vocabulary: must be from 1 to {_MAX_VOCABULARY}, not {vocabulary}")
    factors = [x for x in (transform.scale, transform.cap) if x is not None]
    if not all(1 / _MAX_FACTOR < x < _MAX_FACTOR for x in factors):
        raise ValueError(f"transform: its scale and cap must be positive and finite: {transform}")

    for name, dtype, low, high in (
        ("states", torch.int64, 0, len(hidden) - 1),
        ("ids", torch.int64, 0, vocabulary - 1),
        ("temperature", torch.float32, max(factors) / _MAX_FACTOR, torch.finfo(torch.float32).max),
    ):
        column: Tensor = getattr(targets, name)
        if column.dtype != dtype or not column.is_cpu:
            raise TypeError(
                f"{name}: must be {dtype} on the CPU, not {column.dtype} on {column.device}"
            )
        if column.shape != (targets.states.numel(),):
            raise ValueError(f"{name}: must have one entry a target, not {list(column.shape)}")
        wrong = column[~((column >= low) & (column <= high))]
        if len(wrong) > 0:
            raise ValueError(f"{name}: must be from {low} to {high}, not {wrong[0].item()}")
