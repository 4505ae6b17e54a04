"""`treefold.score`."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treefold.forest import _inputs, pack
from treefold.models import _pieces, _probe, _structure
from treefold.models._attention import Fold, call_folded
from treefold.models._balance import Balance
from treefold.models._batch import Rows, check_max_tokens, read_batch
from treefold.models._model import Model
from treefold.models._output import call_and_score


@dataclass(frozen=True)
class Scores:
    """What `treefold.score` returns, on the model's device.

    Attributes:
        logprobs: [B, L] float32. Slot t is log p(token t | tokens before t); it is 0 at a row's
            first token, at padding and where `loss_mask` is false.
        entropy: of the same distributions, with the same zeros; None unless asked for.
        aux_loss: a mixture of experts' balancing loss, if its config sets `output_router_logits`.
    """

    logprobs: Tensor
    entropy: Tensor | None = None
    aux_loss: Tensor | None = None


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
) -> Scores:
    """The log-prob of every token under `model`, with each shared prefix computed once.

    Args:
        model: a Transformers causal language model, in its outermost wrapper.
        input_ids: [B, L], or a list of sequences, which is scored as if padded on the right.
        attention_mask: [B, L]; 1 at tokens and 0 at padding, on either side.
        loss_mask: [B, L]; true at the tokens to score. By default, all.
        temperature: divides the logits; a number, or one a row.
        entropy: whether to return entropies too.
        max_tokens: the most tokens in one call of the model; only where no gradient is needed.
        strict: raise ValueError if the model cannot be folded, rather than warn and run unfolded.
    """
    view = Model(model)
    rows, shape = read_batch(view, input_ids, attention_mask, loss_mask, temperature)
    for name, flag in (("entropy", entropy), ("strict", strict)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name}: must be True or False, not {type(flag).__name__}")
    if max_tokens is not None:
        check_max_tokens(view, rows, shape[1], max_tokens)
    empty = not rows.lengths
    if empty:  # the model still runs, for the sake of the graph and of other ranks
        rows, _ = read_batch(view, [[0]], None, None, 1.0)

    verdict = _probe.verdict(view)
    kinds = _structure.rotary_kinds(view, rows.lengths)
    cause = verdict.cause or _structure.noise_obstacle(view, verdict.idle)
    if cause is None and len(set(kinds)) > 1:
        cause = "its rotary scaling depends on a row's length, and differs between these rows"

    if cause is None:
        lay_out, pieces = _folded, [rows]
        if max_tokens is not None:
            pieces = rows.split(_pieces.folded_pieces(pack(rows.sequences()), max_tokens))
    else:
        _report(view, cause, strict)
        lay_out = _padded
        if not verdict.ignores_padding:
            kinds = [(length,) for length in rows.lengths]
        pieces = rows.split(_pieces.padded_pieces(rows.lengths, kinds, max_tokens))

    logprobs, entropies, aux_loss = [], [], None
    balance = Balance(view)
    for piece in pieces:
        call, states, counts = lay_out(view, piece)
        outputs, piece_logprobs, piece_entropy = call_and_score(
            view, call, counts.shape[1], piece.targets(states), verdict.transform, entropy
        )
        logprobs.append(piece_logprobs)
        if piece_entropy is not None:
            entropies.append(piece_entropy)
        if verdict.usual_balance:
            balance.add(outputs, counts)
            aux_loss = balance.loss()
        elif view.balances_experts:
            aux_loss = _own_aux_loss(outputs, len(pieces))
        del outputs  # before the next piece runs

    slots = torch.cat([piece.slots[piece.scored] for piece in pieces])
    return Scores(
        _scatter(logprobs, slots, shape),
        _scatter(entropies, slots, shape) if entropy else None,
        aux_loss * 0 if empty and aux_loss is not None else aux_loss,
    )


class _Layout(NamedTuple):
    """How rows enter one call of the model."""

    call: Callable[[], Any]
    states: Tensor  # for every token of the rows, the flat index of its hidden state
    counts: Tensor  # in the shape of the model's input: the number of rows that each token serves


def _folded(model: Model, rows: Rows) -> _Layout:
    packed = pack(rows.sequences())
    fold = Fold(packed.forest.to(model.device), str(model.config._attn_implementation))
    call = functools.partial(call_folded, model, packed, fold)
    return _Layout(call, packed._index, packed._index.bincount()[None])


def _padded(model: Model, rows: Rows) -> _Layout:
    """On the right, where padding moves no position and enters no recurrent state."""
    real = torch.arange(max(rows.lengths)) < torch.tensor(rows.lengths)[:, None]
    ids = rows.ids.new_zeros(real.shape).masked_scatter_(real, rows.ids)
    return _Layout(functools.partial(model, ids, real), real.flatten().nonzero()[:, 0], real)


def _report(model: Model, cause: str, strict: bool) -> None:
    if strict:
        raise ValueError(f"model: {model.name} cannot be folded: {cause}")
    warned = _probe.history(model).warned
    if cause not in warned:
        warnings.warn(f"treefold runs {model.name} unfolded: {cause}", stacklevel=3)
        warned.add(cause)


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


def _scatter(parts: list[Tensor], slots: Tensor, shape: tuple[int, int]) -> Tensor:
    values = torch.cat(parts)
    zeros = values.new_zeros(shape[0] * shape[1])
    return zeros.index_copy(0, slots.to(values.device), values).view(shape)
