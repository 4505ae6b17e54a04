"""Mixers for a piece whose first tokens are held by the pieces above it.

The operators here find a piece and a layer from the values of two small tensors, and only when
they run. One compiled graph thus serves every piece and layer. And since the gradients that were
summed for a held piece join its own inside the mixer's backward pass, they need no graph, which
reentrant checkpointing would not give them.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from treefold._operators.dispatch import TAGS
from treefold.forest import Forest
from treefold.models._model import Model
from treefold.models.mixers import MIXERS, Fold, Inputs, Mixer, Options
from treefold.models.run._ledger import Ledger, ledgers, new_number
from treefold.models.run._overrides import overriding

_LAYER = "_treefold_layer"


class HeldFold(Fold):
    """Works inside `numbered_layers`, and while `ledger` lives."""

    def __init__(self, forest: Forest, replaces: str, ledger: Ledger) -> None:
        super().__init__(forest, replaces)
        self._piece, self._ledger = ledger.number, weakref.ref(ledger)
        self._anchor = torch.zeros((), device="cpu", requires_grad=True)

    def mix(self, mixer: Mixer, layer: nn.Module, inputs: Inputs, options: Options) -> Tensor:
        where = self.forest._table, self._piece, getattr(layer, _LAYER)
        if torch.is_grad_enabled():
            constant = not any(x is not None and x.requires_grad for x in inputs)
            if self._needs_backward(where[2], constant) and constant:
                inputs = inputs[0] + self._anchor, *inputs[1:]
        out: Tensor = _OPERATORS[mixer.name](*where, *inputs, *options)[0]
        return out

    def _needs_backward(self, layer: Tensor, constant: bool) -> bool:
        """Trainable tokens in a held prefix get gradients through pieces that have none."""
        if torch.compiler.is_compiling():  # one graph serves all pieces
            return self.trains
        ledger = self._ledger()
        return ledger is not None and ledger.needs_backward(int(layer), constant)


def numbered_layers(model: Model) -> AbstractContextManager[None]:
    unnumbered = (module for module in model.modules if _LAYER not in vars(module))
    return overriding([(module, _LAYER, new_number()) for module in unnumbered])


class _Held:
    """The rules of one mixer's two operators. `arguments` are its inputs, then its options."""

    def __init__(self, mixer: Mixer) -> None:
        self._mixer, self._inputs = mixer, mixer.token_inputs + mixer.parameters
        own = ", ".join([*(f"Tensor? x{n}" for n in range(self._inputs)), mixer.options])
        self.operator = _define(
            f"held_{mixer.name}",
            f"(Tensor table, Tensor piece, Tensor layer, {own}) -> (Tensor, Tensor, Tensor)",
            self._forward,
            self._trace_forward,
        )
        self._backward_operator = _define(
            f"held_{mixer.name}_backward",
            "(Tensor table, Tensor piece, Tensor d_out, Tensor out, Tensor saved, Tensor slot, "
            f"{own}) -> Tensor[]",
            self._backward,
            self._trace_backward,
        )
        self.operator.register_autograd(self._differentiate, setup_context=self._save)

    def _split(self, arguments: tuple[Any, ...]) -> tuple[Inputs, Options]:
        return arguments[: self._inputs], arguments[self._inputs :]

    def _forward(self, table: Tensor, piece: Tensor, layer: Tensor, *arguments: Any) -> Any:
        ledger, (inputs, options) = ledgers[int(piece)], self._split(arguments)
        slot = ledger.next_slot(self._mixer, int(layer))
        out, saved, leaving = self._mixer.forward(inputs, ledger.context(slot, table), options)
        ledger.hand_on(slot, leaving)
        return out, saved, torch.tensor(slot[1:], device="cpu")

    def _backward(self, table: Tensor, piece: Tensor, d_out: Tensor, *rest: Any) -> list[Tensor]:
        ledger, (inputs, options) = ledgers[int(piece)], self._split(rest[3:])
        layer, earlier_calls = rest[2].tolist()
        slot = self._mixer.name, layer, earlier_calls
        d_leaving = ledger.d_leaving.pop(slot, [])
        gradients = self._mixer.backward(
            d_out, d_leaving, rest[:2], inputs, ledger.context(slot, table), options
        )
        given = sum(x is not None for x in inputs)
        ledger.hand_back(slot, gradients[given:])
        return gradients[:given]

    def _trace_forward(self, table: Tensor, piece: Tensor, layer: Tensor, *arguments: Any) -> Any:
        inputs, _ = self._split(arguments)
        slot = torch.empty(2, dtype=torch.int64, device="cpu")
        return *self._mixer.allocate(inputs), slot

    def _trace_backward(self, *arguments: Any) -> list[Tensor]:
        inputs, _ = self._split(arguments[6:])
        return [x.new_empty(x.shape) for x in inputs if x is not None]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.where, (tensors, ctx.options) = inputs[:2], self._split(inputs[3:])
        ctx.save_for_backward(*output, *tensors)
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    def _differentiate(self, ctx: Any, d_out: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        d_out = torch.zeros_like(saved[0]) if d_out is None else d_out
        given = iter(self._backward_operator(*ctx.where, d_out, *saved, *ctx.options))
        gradients = (None if x is None else next(given) for x in saved[3:])
        return None, None, None, *gradients, *[None] * len(ctx.options)


def _define(name: str, schema: str, run: Callable[..., Any], trace: Callable[..., Any]) -> Any:
    operator = torch.library.custom_op(
        f"treefold::{name}", run, mutates_args=(), schema=schema, tags=TAGS
    )
    operator.register_fake(trace)
    return operator


_OPERATORS = {name: _Held(mixer).operator for name, mixer in MIXERS.items()}
