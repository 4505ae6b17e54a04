"""Takes the hidden states at the door of the output layer, so that it never sees them all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from treefold.head._checkpoints import closing_checkpoints
from treefold.head._chunk import Transform
from treefold.head._head import Targets, score_targets
from treefold.models._model import Model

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
        remove()
        project = layer.forward if sharded else layer
        return respond(project, states.pop(), logits.detach()) if states else None

    def remove() -> None:
        for handle in handles:
            handle.remove()

    handles = (
        layer.register_forward_pre_hook(before, prepend=not sharded),
        layer.register_forward_hook(after, prepend=sharded),
    )
    try:
        yield
    finally:
        remove()


def call_and_score(
    model: Model,
    call: Callable[[], Any],
    width: int,
    targets: Targets,
    transform: Transform | None,
    entropy: bool,
) -> tuple[Any, Tensor, Tensor | None]:
    """The outputs of `call`, which runs the model on rows of `width`, and the targets' scores.

    Without a `transform` the output layer is left alone, and the model's own logits are scored.
    """
    results: list[tuple[Tensor, Tensor | None]] = []

    def respond(project: Project, hidden: Tensor, logits: Tensor) -> Tensor:
        states = hidden[:, -width:].flatten(0, 1)  # prompt tuning puts tokens of its own first
        results.append(
            score_targets(
                project,
                states,
                targets,
                vocabulary=logits.shape[-1],
                transform=transform or Transform(),
                entropy=entropy,
            )
        )
        return logits + _zero(results[0][0]).to(logits.dtype)

    with closing_checkpoints():
        if transform is None or model.output_layer is None:
            outputs = call()
        else:
            with diverted(model.output_layer, respond):
                outputs = call()
    if not results:
        transform = None
        respond(lambda logits: logits, outputs.logits, outputs.logits)

    # DDP and FSDP watch the model's outputs, so every backward pass has to start from them.
    logprobs, entropies = results[0]
    link = _zero(outputs.logits).to(logprobs)
    return outputs, logprobs + link, None if entropies is None else entropies + link


def _zero(x: Tensor) -> Tensor:
    """Zero whatever `x` holds, but after it in the graph."""
    return x[:0].sum()
