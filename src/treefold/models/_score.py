"""`treefold.score`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from treefold.forest import _inputs
from treefold.models._job import Job, prepare
from treefold.models._model import Model
from treefold.models._undo import restoring
from treefold.models.parallel import Ranks
from treefold.models.plan import check_keywords, read_rows
from treefold.models.readouts import BalancingLoss, Scores, scatter


def score(
    model: nn.Module,
    input_ids: _inputs.Batch,
    attention_mask: _inputs.Batch | None = None,
    *,
    loss_mask: _inputs.Batch | None = None,
    temperature: float | Sequence[float] | Tensor = 1.0,
    entropy: bool = False,
    max_tokens: int | None = None,
    strict: bool = False,
    keep_attention: bool = False,
    sequence_group: ProcessGroup | None = None,
    share_dropout: bool = True,
    **inputs: Any,
) -> Scores:
    """The log-prob of every token under `model`, with each shared prefix computed once.

    Args:
        model: a Transformers causal language model, in its outermost wrapper.
        input_ids: [B, L], or a list of sequences, which is scored as if padded on the right.
        attention_mask: [B, L]; 1 at tokens and 0 at padding, on either side.
        loss_mask: [B, L]; true at the tokens to score. By default, all.
        temperature: divides the logits; a number, or one a row.
        entropy: whether to return entropies too.
        max_tokens: the most tokens in one call of the model, not counting the prefix they follow;
            only where no gradient is needed.
        strict: raise ValueError if the model cannot be folded, rather than warn and run unfolded.
        keep_attention: spend memory so that checkpointed layers run attention only once.
        sequence_group: ranks that pass the same batch, and each run a slice of it (Ulysses). All
            get the same scores; the mean of their gradients is the batch's.
        share_dropout: fold a model that has dropout outside attention; rows that share a token
            then share its masks. If false, such a model runs unfolded.
        inputs: the rest of a processor's output, such as `pixel_values`, as the model takes it.
    """
    view = Model(model)
    ranks = Ranks(view).in_forward_passes().including(sequence_group)
    with ranks.failing_together():
        check_keywords(view, inputs)
        rows = read_rows(view, input_ids, attention_mask, loss_mask, temperature, inputs)
        _inputs.check_flags(entropy=entropy, strict=strict, keep_attention=keep_attention)
        if max_tokens is not None:
            max_tokens = _inputs.read_count(max_tokens, "max_tokens")
            if view.needs_gradients():
                raise ValueError(
                    "max_tokens: cannot bound memory while gradients are recorded; "
                    "call score under torch.no_grad(), or use treefold.backward"
                )
        job = prepare(
            view,
            ranks,
            rows,
            max_tokens,
            strict=strict,
            share_dropout=share_dropout,
            sequence_group=sequence_group,
        )
    return score_job(job, entropy=entropy, keep_attention=keep_attention)


@restoring
def score_job(job: Job, *, entropy: bool, keep_attention: bool = False) -> Scores:
    model, plan, pieces = job.model, job.plan, job.plan.pieces
    if (ranks := Ranks(model)).shards:
        pieces = pieces + [plan.filler()] * (max(ranks.gather(len(pieces))) - len(pieces))

    readings, aux_loss = [], None
    balancing = BalancingLoss(model)
    with job.walk(keep_attention) as walk:
        for piece in pieces:
            if piece is not pieces[0]:
                ranks.keep_buffers()
            outputs, values = walk.forward(piece, job.logprobs(entropy))
            readings.append(values)
            if job.verdict.usual_balancing:
                balancing.add(outputs, piece.counts)
                aux_loss = balancing.loss()
            elif model.balances_experts:
                aux_loss = _own_aux_loss(outputs, len(pieces))
            del outputs  # before the next piece runs
    if not torch.is_grad_enabled():
        ranks.reshard()

    rows = plan.rows
    places = plan.targets, rows.slots[rows.scored], rows.shape
    fields = {
        name: scatter(torch.cat([values[name] for values in readings]), *places)
        for name in readings[0]
    }
    if aux_loss is not None:
        fields["aux_loss"] = aux_loss * 0 if len(rows.ids) == 0 else aux_loss
    return Scores(**{name: x.to(model.device) for name, x in fields.items()}, saving=plan.saving)


def _own_aux_loss(outputs: Any, pieces: int) -> Tensor | None:
    loss = getattr(outputs, "aux_loss", None)
    if not isinstance(loss, Tensor):
        return None
    if pieces > 1:
        raise ValueError(
            "model: its balancing loss is of an unknown kind, and cannot be combined over the "
            f"{pieces} calls that this batch needs; set output_router_logits=False"
        )
    return loss
