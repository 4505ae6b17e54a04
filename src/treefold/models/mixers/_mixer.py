"""What held prefixes, the probe and Ulysses need to know of a mixer, and how they get between."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from treefold.forest import Forest
from treefold.models._obstacle import CannotFold, Obstacle

# First those with a row for each token, [T, heads, ...]; then parameters, [heads, ...] or None.
# One of the first kind may have fewer heads than others: each then serves a group of neighbours.
Inputs: TypeAlias = tuple[Any, ...]
Options: TypeAlias = tuple[Any, ...]

# An object, the name of an attribute, and the value that it has during a folded call.
Override: TypeAlias = tuple[object, str, object]


class Context(NamedTuple):
    """Where a piece stands among the pieces of a batch."""

    table: Tensor  # of its forest, whose first tokens are held by the pieces above
    entering: list[Tensor]  # what those hand on; empty if there are none
    exits: Tensor | None  # its tokens from which the pieces below fork


class Mixer(ABC):
    """An operator in which tokens meet their ancestors, and heads never meet each other.

    Where a batch is cut into pieces, tokens hand something on to the pieces below. It is `leaving`
    for one piece and `entering` for the next: a list of tensors with a row for each such token.
    """

    name: str  # of its function in treefold
    recurrent: bool  # whether only the token at a fork hands something on, or else every token
    token_inputs: int
    parameters: int
    options: str  # as in an operator's schema

    @abstractmethod
    def mix(self, inputs: Inputs, forest: Forest, options: Options) -> Tensor:
        """The differentiable output, [T, heads, ...], for a forest without a context."""

    @abstractmethod
    def allocate(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Tensors like the first two that `forward` returns."""

    @abstractmethod
    def forward(
        self, inputs: Inputs, context: Context, options: Options
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The output, what else `backward` needs, and `leaving`."""

    @abstractmethod
    def backward(
        self,
        d_out: Tensor,
        d_leaving: list[Tensor],
        results: tuple[Tensor, Tensor],
        inputs: Inputs,
        context: Context,
        options: Options,
    ) -> list[Tensor]:
        """The gradients of the inputs that are given, then in float32 those of `entering`."""


class TwoWay(NamedTuple):
    """Where attention also looks ahead, as Gemma's does inside an image."""

    spans: Tensor  # [n, 2] int32: a begin and an end, among the forest's tokens with its context
    in_windows_only: bool  # whether just the layers with a sliding window do


class Fold:
    """Runs the mixers of one call of a model on its forest."""

    audits = False  # whether adapters should make their slow checks too

    def __init__(self, forest: Forest, replaces: str) -> None:
        self.forest = forest
        self.replaces = replaces  # the model's own implementation of attention
        self.expects_graph = False  # whether gradients are recorded, and by no known checkpoint
        self.trains = False  # whether any parameter gets a gradient
        self.two_way: TwoWay | None = None

    def mix(self, mixer: Mixer, layer: nn.Module, inputs: Inputs, options: Options) -> Tensor:
        device = inputs[0].device
        forest = self.forest if self.forest.device == device else self.forest.to(device)
        return mixer.mix(inputs, forest, options)

    def refuse(self, obstacle: Obstacle) -> None:
        """May return, and the adapter must then carry on."""
        raise CannotFold(obstacle)


def in_one_dtype(*tensors: Tensor) -> list[Tensor]:
    """Autocast's or else the last one's, and with a contiguous last axis. Rarely a copy."""
    device = tensors[0].device.type
    autocast = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocast else tensors[-1].dtype
    return [(x if x.stride(-1) == 1 else x.contiguous()).to(dtype) for x in tensors]
