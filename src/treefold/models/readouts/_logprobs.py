"""The readout of log-probs and entropies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from treefold.head._checkpoints import closing_checkpoints
from treefold.head._chunk import Transform
from treefold.head._head import Targets, score_targets
from treefold.models._model import Model
from treefold.models.readouts._readout import Project, Reading, diverted


@dataclass(frozen=True)
class LogProbs:
    """Its values have one entry a target, and their names in `Scores`.

    Without a `transform` the output layer is left alone, and the model's own logits are scored.
    """

    model: Model
    transform: Transform | None
    entropy: bool

    def __call__(self, call: Callable[[], Any], width: int, targets: Targets) -> Reading:
        values: dict[str, Tensor] = {}

        def score(project: Project, hidden: Tensor, vocabulary: int, transform: Transform) -> None:
            states = hidden[:, -width:].flatten(0, 1)  # prompt tuning puts tokens of its own first
            values["logprobs"], entropies = score_targets(
                project,
                states,
                targets,
                vocabulary=vocabulary,
                transform=transform,
                entropy=self.entropy,
            )
            if entropies is not None:
                values["entropy"] = entropies

        def respond(project: Project, hidden: Tensor, logits: Tensor) -> Tensor:
            assert self.transform is not None
            score(project, hidden, logits.shape[-1], self.transform)
            return logits + _zero(values["logprobs"]).to(logits.dtype)

        with closing_checkpoints():
            if self.transform is None or self.model.output_layer is None:
                outputs = call()
            else:
                with diverted(self.model.output_layer, respond):
                    outputs = call()
        if not values:
            score(lambda logits: logits, outputs.logits, outputs.logits.shape[-1], Transform())

        # DDP and FSDP watch the model's outputs, so every backward pass has to start from them.
        link = _zero(outputs.logits).to(values["logprobs"])
        return Reading(outputs, {name: x + link for name, x in values.items()})


def _zero(x: Tensor) -> Tensor:
    """Zero whatever `x` holds, but after it in the graph."""
    return x[:0].sum()
