"""Orders the driver's batch so that groups stay together.

veRL gives each rank an equal, contiguous part of the batch, and each rank cuts its part into equal,
contiguous mini-batches. So the order alone decides both.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from verl.utils.seqlen_balancing import log_seqlen_unbalance
from verl.utils.tokenizer.tokenizer import get_processor_token_id

from treefold.forest import split
from treefold.trainers.verl import _settings

_PAST_ALL_IDS = 2**40


def reorder(
    trainer: Any,
    stock: Callable[..., Any],
    batch: Any,
    metrics: dict[str, Any],
    logging_prefix: str = "global_seqlen",
    keep_minibatch: bool = False,
) -> Any:
    """For the trainers of `trainer.v1`, whose batch is keys: "<prompt's uid>_<number>_<number>"."""
    import transfer_queue

    arrived = list(batch.keys)
    batch = stock(batch, metrics, logging_prefix, keep_minibatch)  # which also adds filler rows
    data = transfer_queue.kv_batch_get(batch.keys, batch.partition_id, select_fields=["input_ids"])
    row_of = {key: row for row, key in enumerate(batch.keys)}
    groups = _by_group([row_of[key] for key in arrived], [key.split("_")[0] for key in arrived])
    ranks = max(trainer.actor_rollout_wg._dispatch_info["actor"]) + 1
    uids = [key.split("_")[0] for key in batch.keys]
    sequences = _keys(trainer, data["input_ids"].unbind(), uids)
    batch.reorder(_order(trainer.config, sequences, groups, ranks, metrics, logging_prefix))
    return batch


def reorder_legacy(
    trainer: Any,
    stock: Callable[..., Any],
    batch: Any,
    metrics: dict[str, Any],
    logging_prefix: str = "global_seqlen",
    keep_minibatch: bool = False,
) -> None:
    """For `RayPPOTrainer` and the recipes built on it, whose batch is padded tensors."""
    arrived = batch.non_tensor_batch["uid"].tolist()
    stock(batch, metrics, logging_prefix, keep_minibatch)
    uids, place = batch.non_tensor_batch["uid"], {uid: n for n, uid in enumerate(arrived)}
    groups = sorted(range(len(uids)), key=lambda row: place[uids[row]])
    ranks = trainer._get_dp_size(trainer.actor_rollout_wg, "actor")
    rows = zip(batch.batch["input_ids"], batch.batch["attention_mask"].bool(), strict=True)
    sequences = _keys(trainer, [ids[real] for ids, real in rows], uids)
    order = _order(trainer.config, sequences, groups, ranks, metrics, logging_prefix)
    batch.reorder(torch.tensor(order))


def _keys(trainer: Any, sequences: Sequence[Tensor], uids: Sequence[str]) -> Sequence[Tensor]:
    """The driver reads no pixels, so it takes each group's images for the group's own."""
    placeholder = get_processor_token_id(getattr(trainer, "processor", None), "image")
    if placeholder is None:
        return sequences
    keys = {uid: _PAST_ALL_IDS + number for number, uid in enumerate(dict.fromkeys(uids))}
    rows = zip(sequences, uids, strict=True)
    return [ids.long().masked_fill(ids == placeholder, keys[uid]) for ids, uid in rows]


def _by_group(rows: list[int], uids: list[str]) -> list[int]:
    groups = defaultdict(list)
    for row, uid in zip(rows, uids, strict=True):
        groups[uid].append(row)
    return [row for group in groups.values() for row in group]


def _order(
    config: Any,
    sequences: Sequence[Tensor],
    groups: list[int],
    ranks: int,
    metrics: dict[str, Any],
    logging_prefix: str,
) -> list[int]:
    """`sequences` are in stock veRL's order; `groups` lists all but its fillers, group by group."""
    parts: list[list[int]] = [[] for _ in range(ranks)]
    for rows in _mini_batches(config, len(sequences), groups, ranks):
        plan = split([sequences[row] for row in rows], ranks=ranks, equal_rows=True)
        for part, (share,) in zip(parts, plan, strict=True):
            part += [rows[number] for number in share]
    metrics.update(log_seqlen_unbalance(list(map(len, sequences)), parts, logging_prefix))
    return [row for part in parts for row in part]


def _mini_batches(config: Any, rows: int, groups: list[int], ranks: int) -> list[list[int]]:
    """The rows of each optimizer step."""
    actor = config.actor_rollout_ref.actor
    size = actor.ppo_mini_batch_size * config.actor_rollout_ref.rollout.n
    if rows % size or size % ranks:  # no update can follow, as during a critic's warm-up
        size = rows
    count = rows // size
    _settings.warn_of_batching(config, count)
    if _settings.read(config)["keep_mini_batches"]:
        steps = np.arange(rows).reshape(ranks, count, -1).swapaxes(0, 1)
        return [step.flatten().tolist() for step in steps]
    fillers = sorted(set(range(rows)).difference(groups))
    shares = (share.tolist() for share in np.array_split(groups, count))
    return [share + [fillers.pop() for _ in range(size - len(share))] for share in shares]
