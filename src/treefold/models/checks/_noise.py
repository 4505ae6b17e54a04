"""A model's random draws in training mode, which rows that share a token would share too.

If a mask is drawn for each token, every row alone keeps its own distribution, and a loss that adds
over rows its expected gradient. That holds for plain dropout, and not for layer drop.
"""

import functools
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from torch import nn

from treefold.models._model import Model
from treefold.models._obstacle import Obstacle
from treefold.models.mixers import calls_attention
from treefold.models.run import overriding

_NOISE = re.compile("dropout|pdrop|drop_prob|drop_path|layer_?drop|stochastic_depth|jitter|noise")
_PLAIN = re.compile("(?!.*(layer_?drop|path)).*(dropout|pdrop)")
_AFTER_ATTENTION = re.compile("resid|proj|hidden|out(put)?_drop")


class Noise(NamedTuple):
    module: nn.Module
    key: str  # of its rate
    setting: str  # in words
    shareable: bool


def find_noise(model: Model, idle: tuple[str, ...] = ()) -> Iterator[Noise]:
    """`idle` towers never run."""
    for name, module in model.causal_lm.named_modules():
        if not module.training or f"{name}.".startswith(idle):
            continue
        settings = vars(module)
        is_layer = isinstance(module, nn.modules.dropout._DropoutNd)
        for key in ["p"] if is_layer else filter(_names_noise, settings):
            value = settings[key]
            if isinstance(value, float | int) and not isinstance(value, bool) and value > 0:
                if is_layer:
                    parent, _, label = name.rpartition(".")
                    plain = type(module).forward is nn.Dropout.forward
                    plain &= not _is_in_attention(model.causal_lm.get_submodule(parent), label)
                else:
                    plain = type(module).__module__.startswith("transformers.")
                    plain &= bool(_PLAIN.match(key)) and not _is_in_attention(module, key)
                yield Noise(module, key, f"{name}.{key} = {value}", plain)


def noise_obstacle(noise: list[Noise], share_dropout: bool) -> Obstacle | None:
    for found in noise:
        if not (share_dropout and found.shareable):
            return Obstacle(
                f"it is in training mode with dropout or noise ({found.setting}), which rows draw "
                "separately",
                "call model.eval(), or set that to 0",
            )
    return None


def without_dropout(model: Model) -> AbstractContextManager[None]:
    return overriding([(found.module, found.key, 0.0) for found in find_noise(model)])


@functools.cache  # asked of every attribute of every module at each call, while the GPU waits
def _names_noise(key: str) -> bool:
    return _NOISE.search(key) is not None


def _is_in_attention(owner: nn.Module, name: str) -> bool:
    """Whether a rate may be that of the attention weights, which treefold's kernels never drop."""
    kind: type = type(owner)
    is_near = "attn" in name or "attention" in name or calls_attention(kind)
    return is_near and not _AFTER_ATTENTION.search(name)
