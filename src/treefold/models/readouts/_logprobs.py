"""The readout of log-probs and entropies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, Literal, TypeAlias

import torch
from torch import Tensor

from treefold.head._checkpoints import closing_checkpoints
from treefold.head._chunk import Transform
from treefold.head._head import Targets, score_targets
from treefold.head._linear import plain_linear
from treefold.models._model import Model
from treefold.models._undo import restoring
from treefold.models.readouts._as_it_ran import as_it_is_now
from treefold.models.readouts._readout import Project, Reading, diverted
from treefold.models.readouts._tail import Tail

REPLAYED: Final = "replayed"

# How the output layer's result becomes the logits: by the head's own scale and cap, by the model's
# steps repeated on each chunk, or (None) only by the model itself, on all of them at once.
Finish: TypeAlias = Transform | Literal["replayed"] | None


@dataclass(frozen=True)
class LogProbs:
    """Its values have one entry a target, and their names in `Scores`.

    `expected` is what the probe found. Each call finds out for itself whether that still holds.
    """

    model: Model
    expected: Finish
    entropy: bool

    @restoring
    def __call__(self, call: Callable[[], Any], width: int, targets: Targets) -> Reading:
        model, layer = self.model, self.model.output_layer
        tail = Tail()
        values: dict[str, Tensor] = {}
        seen: list[tuple[Project, Tensor]] = []

        def score(project: Project, hidden: Tensor, logits: Tensor, transform: Transform) -> None:
            states = hidden[:, -width:].flatten(0, 1)  # prompt tuning puts tokens of its own first
            values["logprobs"], entropies = score_targets(
                project,
                states,
                targets,
                vocabulary=logits.shape[-1],
                transform=transform,
                entropy=self.entropy,
                verify=bool(seen),
            )
            if entropies is not None:
                values["entropy"] = entropies

        def respond(project: Project, hidden: Tensor, logits: Tensor) -> Tensor:
            assert layer is not None
            kept = _autocast_as_now(as_it_is_now(project, layer, model.is_sharded), hidden)
            seen.append((kept, hidden))
            if isinstance(self.expected, Transform):
                plain = plain_linear(project, hidden) is not None
                score(project if plain else kept, hidden, logits, self.expected)
                logits = logits.detach() + _zero(values["logprobs"]).to(logits.dtype)
            return tail.start(logits)

        with closing_checkpoints():
            if self.expected is None or layer is None:
                outputs = call()
            else:
                with diverted(layer, respond):
                    outputs = call()

        if not seen:
            score(lambda logits: logits, outputs.logits, outputs.logits, Transform())
        elif not (known := tail.finish(outputs.logits)) or tail.transform() != self.expected:
            if not known or model.is_sharded:
                raise ValueError(
                    "model: what it does to its logits has changed since treefold examined it in "
                    "evaluation mode, in a way that cannot be repeated on a chunk of them; do the "
                    "same in both modes, or move those steps into the output layer"
                )
            project, hidden = seen[0]
            score(lambda states: tail(project(states)), hidden, outputs.logits, Transform())

        # DDP and FSDP watch the model's outputs, so every backward pass has to start from them.
        link = _zero(outputs.logits).to(values["logprobs"])
        return Reading(outputs, {name: x + link for name, x in values.items()})


def _autocast_as_now(project: Project, hidden: Tensor) -> Project:
    """A wrapper may turn autocast on or off only while the model runs."""
    kind = hidden.device.type
    dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def run(states: Tensor) -> Tensor:
        with torch.autocast(kind, dtype, enabled):
            return project(states)

    return run


def _zero(x: Tensor) -> Tensor:
    """Zero whatever `x` holds, but after it in the graph."""
    return x[:0].sum()
