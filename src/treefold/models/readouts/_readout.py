"""Takes the hidden states at the door of the output layer, so that it never sees them all."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treefold.head._head import Targets
from treefold.models._model import Model
from treefold.models._undo import hooked, restoring


class Reading(NamedTuple):
    outputs: Any  # the model's own
    values: dict[str, Tensor]


# Takes a function that runs the model, the width of the rows in that call, and their targets.
Readout = Callable[[Callable[[], Any], int, Targets], Reading]
Project = Callable[[Tensor], Tensor]


@contextmanager
def diverted(
    layer: nn.Module, respond: Callable[[Project, Tensor, Tensor], Tensor]
) -> Iterator[None]:
    """Lets the layer's next call see one position only, and replaces its result.

    `respond(project, hidden, logits)` gets a way to run the layer, all the states, and the logits
    of that one position. It runs inside the call, where a sharded weight is whole.
    """
    # FSDP2 gathers the weight in hooks, which must run once and around ours. Any other hooks are
    # part of what the layer computes, and must see every chunk.
    sharded = any(base.__name__ == "FSDPModule" for base in type(layer).__mro__)
    states = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(_: nn.Module, args: tuple[Any, ...]) -> Any:
        if len(args) != 1 or args[0].ndim != 3:
            return None
        states.append(args[0])
        return args[0][:, :1]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(_: nn.Module, args: tuple[Any, ...], logits: Tensor) -> Any:
        hooks.close()
        project = layer.forward if sharded else layer
        return respond(project, states.pop(), logits) if states else None

    with ExitStack() as hooks:
        hooks.enter_context(hooked(layer, before, before=True, prepend=not sharded))
        hooks.enter_context(hooked(layer, after, prepend=sharded))
        yield


@restoring
def hidden_states(model: Model, call: Callable[[], Any], *_: object) -> Reading:
    """The readout of the states themselves, as "hidden"."""
    values = {}

    def respond(_: Project, hidden: Tensor, logits: Tensor) -> Tensor:
        values["hidden"] = hidden
        return logits.detach()

    assert model.output_layer is not None
    with diverted(model.output_layer, respond):
        return Reading(call(), values)
