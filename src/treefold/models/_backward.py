"""`treefold.backward`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from treefold.forest import _inputs
from treefold.models._job import Job, prepare
from treefold.models._model import Model
from treefold.models._undo import restoring
from treefold.models.parallel import Ranks
from treefold.models.plan import check_keywords, read_rows
from treefold.models.run import LossFunction, Update


def backward(
    model: nn.Module,
    loss_fn: LossFunction,
    input_ids: _inputs.Batch,
    attention_mask: _inputs.Batch | None = None,
    *,
    max_tokens: int,
    group: ProcessGroup | None = None,
    loss_mask: _inputs.Batch | None = None,
    temperature: float | Sequence[float] | Tensor = 1.0,
    entropy: bool = False,
    strict: bool = False,
    keep_attention: bool = False,
    sequence_group: ProcessGroup | None = None,
    share_dropout: bool = True,
    **inputs: Any,
) -> Tensor:
    """Accumulates the gradients of a loss that adds over rows, in pieces of bounded size.

    Each shared prefix is computed once for all pieces. The other arguments are those of `score`.

    Args:
        loss_fn: called as `loss_fn(scores, rows)`, where `rows` holds row numbers (int64, on the
            CPU) and `scores` is for those rows, [len(rows), L]. Every row comes exactly once.
            Returns those rows' part of the loss, as a scalar.
        max_tokens: the most tokens in one call of the model, not counting the prefix they follow.
        group: the ranks that make this call together; by default, those of DDP or FSDP2.

    Returns:
        The sum of what `loss_fn` returned on this rank, detached.
    """
    view = Model(model)
    ranks = Ranks(view, group)
    ranks.check_backward()  # before the ranks first talk
    everyone = ranks.including(sequence_group)
    with everyone.failing_together():
        if not callable(loss_fn):
            raise TypeError(f"loss_fn: must be a function, not {type(loss_fn).__name__}")
        check_keywords(view, inputs)
        rows = read_rows(view, input_ids, attention_mask, loss_mask, temperature, inputs)
        _inputs.check_flags(entropy=entropy, strict=strict, keep_attention=keep_attention)
        max_tokens = _inputs.read_count(max_tokens, "max_tokens")
        if not view.needs_gradients():
            raise ValueError("model: has no gradient to get; it is frozen, or under no_grad()")
        job = prepare(
            view,
            everyone,
            rows,
            max_tokens,
            strict=strict,
            share_dropout=share_dropout,
            sequence_group=sequence_group,
        )
    return backward_job(job, ranks, loss_fn, entropy=entropy, keep_attention=keep_attention)


@restoring
def backward_job(
    job: Job, ranks: Ranks, loss_fn: LossFunction, *, entropy: bool, keep_attention: bool = False
) -> Tensor:
    ranks.check_backward()
    balances = job.verdict.usual_balancing
    try:
        if job.model.balances_experts and not balances:
            raise ValueError(
                "model: its balancing loss is of an unknown kind, and cannot be shared out "
                "among rows; set output_router_logits=False"
            )
        with job.walk(keep_attention) as walk:
            return Update(walk, ranks, job.logprobs(entropy), balances, loss_fn).run()
    except BaseException:
        ranks.reshard()
        raise
