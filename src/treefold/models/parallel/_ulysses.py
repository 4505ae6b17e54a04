"""Ulysses sequence parallelism (arXiv 2309.14509) on a forest.

The ranks of a group hold one batch and make the same pieces. Each runs one slice of a piece's
tokens through the model. For each mixer they trade: all tokens, of one share of the heads. What a
held piece hands on is from after the trade, so each rank holds only its share of it.
"""

import math
import zlib
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from treefold.models._model import Model
from treefold.models.mixers import Fold, Inputs, Mixer, Options
from treefold.models.parallel._ranks import gather
from treefold.models.plan import Piece, Rows


def check_sequence_group(
    model: Model, rows: Rows, group: dist.ProcessGroup, rotary_varies: bool
) -> None:
    """Whatever it raises, it raises on every rank of the group."""
    columns = [rows.ids, rows.scored, rows.temperature, torch.tensor(rows.lengths)]
    if rows.images is not None:
        columns += [rows.images.features, torch.tensor(rows.images.checksums())]
    checksums = tuple(zlib.crc32(column.numpy().tobytes()) for column in columns)
    if len(set(gather([checksums], group, model.device))) > 1:
        raise ValueError(
            "sequence_group: its ranks must pass the same rows, loss_mask, temperature and images"
        )
    if model.balances_experts:
        raise ValueError(
            "sequence_group: does not share out a balancing loss; set output_router_logits=False"
        )
    if rotary_varies:
        raise ValueError(
            "sequence_group: the model's rotary scaling depends on the largest position in a call, "
            "and would differ between the ranks' slices"
        )


class Slice:
    """This rank's part of one piece. All slices have one width; the last ones are padded."""

    def __init__(self, piece: Piece, group: dist.ProcessGroup) -> None:
        packed, targets, self._group = piece.packed, piece.targets, group
        self.width = math.ceil(len(packed.input_ids) / group.size())
        start = group.rank() * self.width
        own = (x[start : start + self.width] for x in (packed.input_ids, packed.position_ids))
        self.input_ids, self.position_ids = (pad(x, (0, self.width - len(x))) for x in own)
        sources = piece.sources[:, start : start + self.width]
        self.sources = pad(sources, (0, self.width - sources.shape[1]), value=-1)

        bounds = torch.tensor([start, start + self.width])
        first, end = torch.searchsorted(targets.states, bounds).tolist()
        self._others = first, len(targets.ids) - end  # targets before ours, and after
        self.targets = replace(
            targets,
            states=targets.states[first:end] - start,
            ids=targets.ids[first:end],
            temperature=targets.temperature[first:end],
        )

    def joined(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """The values of the whole piece's targets, on every rank."""
        own = pad(torch.stack(list(values.values())), self._others)
        whole = _Sum.apply(own, self._group)  # type: ignore[no-untyped-call]
        return dict(zip(values, whole, strict=True))


class SlicedFold(Fold):
    """Gives `whole` the piece's `length` tokens, of this rank's heads."""

    def __init__(self, whole: Fold, length: int, group: dist.ProcessGroup) -> None:
        super().__init__(whole.forest, whole.replaces)
        self._whole, self._length, self._group = whole, length, group
        self.two_way = whole.two_way

    def mix(self, mixer: Mixer, layer: nn.Module, inputs: Inputs, options: Options) -> Tensor:
        tensors, parameters = inputs[: mixer.token_inputs], inputs[mixer.token_inputs :]
        ranks, width = self._group.size(), len(tensors[0])
        if (heads := max(x.shape[1] for x in tensors)) % ranks:
            raise ValueError(
                f"sequence_group: its {ranks} ranks cannot share {heads} heads evenly "
                f"in treefold.{mixer.name}"
            )
        whole: dict[int, Tensor] = {}
        for dtype in dict.fromkeys(x.dtype for x in tensors):
            alike = {n: x for n, x in enumerate(tensors) if x.dtype == dtype}
            whole.update(zip(alike, self._all_tokens(list(alike.values())), strict=True))
        own = (None if x is None else x.chunk(ranks)[self._group.rank()] for x in parameters)
        out = self._whole.mix(mixer, layer, (*(whole[n] for n in sorted(whole)), *own), options)

        slices = pad(out.flatten(1), (0, 0, 0, ranks * width - self._length)).view(ranks, width, -1)
        return self._trade(slices).transpose(0, 1).reshape(width, heads, *out.shape[2:])

    def _all_tokens(self, tensors: list[Tensor]) -> list[Tensor]:
        """From [width, heads, ...] to [length, a rank's heads, ...], in one trade."""
        ranks, shares = self._group.size(), []
        for x in tensors:
            copies = ranks // math.gcd(ranks, x.shape[1])  # of heads that serve several ranks
            x = x.repeat_interleave(copies, 1) if copies > 1 else x
            shares.append(x.reshape(len(x), ranks, -1).transpose(0, 1))
        received = self._trade(torch.cat(shares, dim=2)).flatten(0, 1)[: self._length]
        columns = received.split([share.shape[2] for share in shares], dim=1)
        return [c.unflatten(1, (-1, *x.shape[2:])) for c, x in zip(columns, tensors, strict=True)]

    def _trade(self, x: Tensor) -> Tensor:
        received: Tensor = _Trade.apply(x, self._group)  # type: ignore[no-untyped-call]
        return received


class _Trade(torch.autograd.Function):
    """Sends x[r] to rank r, and returns what each rank sent. It is its own transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        received = x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Trade.apply(gradient, ctx.group), None  # type: ignore[no-untyped-call]


class _Sum(torch.autograd.Function):
    """Over the ranks. So is its gradient, which the ranks' average then undoes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Sum.apply(gradient, ctx.group), None  # type: ignore[no-untyped-call]
