"""Attention for a piece whose first keys and values are held by the pieces above it.

The operators here find a piece and a layer from the values of two small tensors, and only when
they run. One compiled graph thus serves every piece and layer. And since the gradients that were
summed for a held piece join its own inside attention's backward pass, they need no graph, which
reentrant checkpointing would not give them.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from treefold.attention import _ops
from treefold.forest import Forest
from treefold.models._attention import Fold
from treefold.models._model import Model

_LAYER = "_treefold_layer"
_numbers = itertools.count()  # of pieces and of layers

Slot = tuple[int, ...]  # a module's number, and how often it had attended before in this pass
Pair = tuple[Tensor, Tensor]  # of keys and values, or of their gradients


class _Part(NamedTuple):
    """The tokens that one held piece gives to a context."""

    keys: "Keys"
    tokens: slice | Tensor
    length: int


class Keys:
    """What one piece's attention reads from the pieces above, and keeps for those below."""

    def __init__(self, parent: "Keys | None", path: Tensor, held: bool) -> None:
        self.context: list[_Part] = []
        if parent is not None and len(path) > 0:
            unbroken = int(path[-1]) == len(path) - 1
            tokens = slice(len(path)) if unbroken else path
            self.context = [*parent.context, _Part(parent, tokens, len(path))]
        self.held = held
        self.kept: dict[Slot, Pair] = {}
        self.sums: dict[Slot, Pair] = {}  # float32
        self.calls: Counter[int] = Counter()
        self.forward_is_over = False
        number = next(_numbers)
        self.number = torch.tensor([number], device="cpu")
        _live[number] = self

    def enter(self, layer: int, k: Tensor, v: Tensor) -> Slot:
        if self.forward_is_over:
            if self.calls[layer] != 1:
                raise ValueError(
                    "model: one of its modules attends several times in a pass, and their "
                    "recomputations cannot be told apart; turn gradient checkpointing off"
                )
            return layer, 0
        slot = layer, self.calls[layer]
        self.calls[layer] += 1
        if self.held:  # copies, since a compiled graph reuses the memory of its own
            self.kept[slot] = _copy(k), _copy(v)
        return slot

    def gather(self, slot: Slot) -> Pair | tuple[None, None]:
        """The context's keys and values."""
        if not self.context:
            return None, None
        sides = ([p.keys.kept[slot][side][p.tokens] for p in self.context] for side in (0, 1))
        k, v = (parts[0] if len(parts) == 1 else torch.cat(parts) for parts in sides)
        return k, v

    def scatter(self, slot: Slot, gradients: list[Tensor]) -> None:
        """Adds the gradients of what `gather` gave to the sums of their owners."""
        lengths = [part.length for part in self.context]
        for part, *shares in zip(self.context, *(x.split(lengths) for x in gradients), strict=True):
            if slot not in part.keys.sums:
                k, v = (torch.zeros_like(x, dtype=torch.float32) for x in part.keys.kept[slot])
                part.keys.sums[slot] = k, v
            for total, share in zip(part.keys.sums[slot], shares, strict=True):
                if isinstance(part.tokens, slice):
                    total[part.tokens].add_(share)
                else:
                    total.index_add_(0, part.tokens.to(total.device), share)

    def release(self, slot: Slot, dk: Tensor, dv: Tensor) -> None:
        """Adds the sums from the pieces below to this piece's own gradients."""
        if slot in self.sums:
            for own, total in zip((dk, dv), self.sums.pop(slot), strict=True):
                own.copy_(total.add_(own))


_live: WeakValueDictionary[int, Keys] = WeakValueDictionary()


def _copy(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


class HeldFold(Fold):
    """Works inside `numbered_layers`, and while `keys` lives."""

    def __init__(self, forest: Forest, replaces: str, keys: Keys) -> None:
        super().__init__(forest, replaces)
        self.piece = keys.number

    def kernel(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        scale, softcap = (
            None if options[name] is None else float(options[name]) for name in ("scale", "softcap")
        )
        where = self.forest._table, self.piece, getattr(module, _LAYER)
        out: Tensor = _forward(
            q, k, v, options["sinks"], *where, scale, options["window"], softcap
        )[0]
        return out


@contextmanager
def numbered_layers(model: Model) -> Iterator[None]:
    """With tensors, for torch.compile would make a graph for each value of an integer."""
    unnumbered = [module for module in model.modules if _LAYER not in vars(module)]
    try:
        for module in unnumbered:
            vars(module)[_LAYER] = torch.tensor([next(_numbers)], device="cpu")
        yield
    finally:
        for module in unnumbered:
            vars(module).pop(_LAYER, None)


@torch.library.custom_op("treefold::held_attention", mutates_args=(), tags=_ops._TAGS)
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    table: Tensor,
    piece: Tensor,
    layer: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns what treefold::attention does, and the slot."""
    keys = _live[int(piece)]
    slot = keys.enter(int(layer), k, v)
    context = keys.gather(slot)
    out, lse = _ops.forward(q, k, v, *context, sinks, table, scale, window, softcap, False)
    return out, lse, torch.tensor(slot, device="cpu")


@torch.library.custom_op("treefold::held_attention_backward", mutates_args=(), tags=_ops._TAGS)
def _backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    slot: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    table: Tensor,
    piece: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> list[Tensor]:
    """Returns the gradients of `q`, `k`, `v` and, if given, `sinks`."""
    keys, at = _live[int(piece)], tuple(slot.tolist())
    dq, dk, dv, *rest = _ops.backward(
        d_out, out, lse, q, k, v, *keys.gather(at), sinks, table, scale, window, softcap, False
    )
    if keys.context:
        keys.scatter(at, rest[:2])
        del rest[:2]
    keys.release(at, dk, dv)
    return [dq, dk, dv, *rest]


@_forward.register_fake
def _trace_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return *_ops._allocate_results(q, v), torch.empty(2, dtype=torch.int64, device="cpu")


@_backward.register_fake
def _trace_backward(d_out: Tensor, out: Tensor, lse: Tensor, slot: Tensor, *inputs: Any) -> Any:
    return [x.new_empty(x.shape) for x in inputs[:4] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    q, k, v, sinks, table, piece, _, *options = inputs
    ctx.save_for_backward(*output, q, k, v, sinks)
    ctx.others = table, piece, *options
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, d_out: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    gradients = _backward(d_out, *ctx.saved_tensors, *ctx.others)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_forward.register_autograd(_differentiate, setup_context=_save)
