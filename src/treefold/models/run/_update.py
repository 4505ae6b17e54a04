"""The forward and backward passes of a plan, with few pieces open at a time.

Pieces run depth first. A piece's forward pass is followed by the loss of the rows that end in it,
then by all pieces below it, and only then by its own backward pass. Until then, it collects the
gradients of its scores, and of what it hands on.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from treefold.models.parallel import Ranks
from treefold.models.plan import Piece
from treefold.models.readouts import BalancingLoss, LogProbs, Scores, scatter
from treefold.models.run._walk import Walk

LossFunction = Callable[[Scores, Tensor], Tensor]

_PARTIAL = (
    "treefold.backward stopped part of the way: each .grad may hold a part of this batch's "
    "gradient, added to what it held before. Call zero_grad() before going on."
)


@dataclass
class _Open:
    """A piece between its forward and its backward pass."""

    outputs: dict[str, Tensor]  # by the name in Scores; one entry a target, or a state for aux_loss
    leaves: dict[str, Tensor]  # the same, cut from the graph, to collect the losses' gradients


class Update:
    def __init__(
        self, walk: Walk, ranks: Ranks, logprobs: LogProbs, balances: bool, loss_fn: LossFunction
    ) -> None:
        plan, rows = walk.plan, walk.plan.rows
        self.walk, self.model, self.plan, self.ranks = walk, walk.model, plan, ranks
        self.logprobs, self.balances, self.loss_fn = logprobs, balances, loss_fn
        self.pieces = plan.in_step_with(ranks.gather(plan.depths)) if ranks.shards else plan.pieces
        self.stack: list[_Open] = []
        self.total = torch.zeros((), device=self.model.device)
        self.balancing: BalancingLoss | None = None
        self.changed_gradients = False
        self._saving = plan.saving

        # Where each token's target, and its state, is among those of the pieces on the stack.
        targets = _places(plan.pieces, [len(piece.targets.ids) for piece in plan.pieces])
        self.targets = torch.zeros_like(rows.ids).masked_scatter_(
            rows.scored, targets[plan.targets]
        )
        self.states = _places(plan.pieces, [len(piece.counts) for piece in plan.pieces])

    def run(self) -> Tensor:
        with _without_autocast_cache(self.model.device):
            return self._run()

    def _run(self) -> Tensor:
        # Under FSDP2 the others wait in every pass, so only loss_fn's failures can be told them.
        together = nullcontext() if self.ranks.shards else self.ranks.failing_together()
        try:
            with together, self.ranks.accumulating():
                self._count_choices()
                for piece in self.pieces:
                    self._close_down_to(piece.depth)
                    self._open(piece)
                    with self.ranks.failing_together() if self.ranks.shards else nullcontext():
                        loss = self._loss(piece.rows)
                    if loss is not None:
                        self._differentiate([loss], None)
                        self.total = self.total + loss.detach().to(self.total.device)
                self._close_down_to(1)
            self.ranks.reduce_in_backward_of(list(self.stack[0].outputs.values()))
            self._close_down_to(0)
        except BaseException as error:
            if self.changed_gradients:  # what add_note does, from Python 3.11 on
                vars(error).setdefault("__notes__", []).append(_PARTIAL)
            raise
        finally:
            self.stack.clear()
        return self.total

    def _count_choices(self) -> None:
        """Every token's part of the balancing loss depends on the choices of all others."""
        if not self.balances or (len(self.pieces) == 1 and self.ranks.alone):
            return
        self.balancing, readout = BalancingLoss(self.model), replace(self.logprobs, entropy=False)
        with torch.no_grad():
            for piece in self.pieces:
                self.balancing.add(self.walk.forward(piece, readout).outputs, piece.counts)

    def _open(self, piece: Piece) -> None:
        outputs, scores = self.walk.forward(piece, self.logprobs)
        if self.balances:
            if self.balancing is None:
                self.balancing = BalancingLoss(self.model)
                with torch.no_grad():
                    self.balancing.add(outputs, piece.counts)
            scores["aux_loss"] = self.balancing.shares(outputs)
        leaves = {name: x.detach().requires_grad_() for name, x in scores.items()}
        self.stack.append(_Open(scores, leaves))

    def _loss(self, ending: Tensor) -> Tensor | None:
        if len(ending) == 0:
            return None
        loss: object = self.loss_fn(self._scores(ending), ending.clone())
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss_fn: must return a scalar tensor, not {type(loss).__name__}")
        if loss.ndim != 0:
            raise ValueError(
                f"loss_fn: must return a scalar, not a tensor of shape {list(loss.shape)}; "
                "sum over the rows"
            )
        if not loss.requires_grad:
            raise ValueError(
                "loss_fn: returned a tensor without a gradient; for rows that add nothing, "
                "return scores.logprobs.sum() * 0"
            )
        return loss

    def _scores(self, ending: Tensor) -> Scores:
        rows, width = self.plan.rows, self.plan.rows.shape[1]
        tokens = rows.tokens_of(ending)
        row_of = torch.arange(len(ending)).repeat_interleave(rows.lengths_of(ending))
        scored = rows.scored[tokens]
        slots = (row_of * width + rows.slots[tokens] % max(width, 1))[scored]
        fields = {}
        for name in self.stack[-1].leaves:
            values = torch.cat([piece.leaves[name] for piece in self.stack])
            if name == "aux_loss":
                states = self.states[self.plan.states[tokens]]
                fields[name] = values[states.to(values.device)].sum()
            else:
                targets = self.targets[tokens[scored]]
                fields[name] = scatter(values, targets, slots, (len(ending), width))
        on_device = {name: x.to(self.model.device) for name, x in fields.items()}
        return Scores(**on_device, saving=self._saving)

    def _close_down_to(self, depth: int) -> None:
        while len(self.stack) > depth:
            piece = self.stack.pop()
            gradients = {name: leaf.grad for name, leaf in piece.leaves.items()}
            if gradients["logprobs"] is None:  # the pass must still reach every layer
                gradients["logprobs"] = torch.zeros_like(piece.outputs["logprobs"])
            used = [
                (piece.outputs[name], gradient)
                for name, gradient in gradients.items()
                if gradient is not None and piece.outputs[name].requires_grad
            ]
            self._differentiate([x for x, _ in used], [gradient for _, gradient in used])
            self.walk.leave()

    def _differentiate(self, outputs: list[Tensor], gradients: list[Tensor] | None) -> None:
        self.changed_gradients = True
        with torch.autocast(self.model.device.type, enabled=False):
            torch.autograd.backward(outputs, gradients)


def _places(pieces: list[Piece], sizes: list[int]) -> Tensor:
    """For the items of all pieces, `sizes` of each, their indices after those of all above."""
    ends, shifts = [0], []
    for piece, size, start in zip(pieces, sizes, itertools.accumulate([0, *sizes]), strict=False):
        del ends[piece.depth + 1 :]
        shifts.append(ends[-1] - start)
        ends.append(ends[-1] + size)
    return torch.arange(sum(sizes)) + torch.tensor(shifts).repeat_interleave(torch.tensor(sizes))


@contextmanager
def _without_autocast_cache(device: torch.device) -> Iterator[None]:
    """A weight cast in a pass without gradients would be used again in one that needs them."""
    enabled = torch.is_autocast_cache_enabled()
    # Left alone outside autocast, since torch.compile would make new graphs for the new setting.
    torch.set_autocast_cache_enabled(enabled and not torch.is_autocast_enabled(device.type))
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)
