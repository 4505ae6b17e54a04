"""Obstacles to folding that a model's settings show, and that a small probe could not see."""

import functools
import re
from typing import Any

from torch import nn

from treefold.models._model import Model
from treefold.models._obstacle import Obstacle
from treefold.models.mixers import attention_obstacle

# Layers of these types may hold mixers that we know. The probe finds out whether they do.
_LAYER_TYPES = {
    *("full_attention", "sliding_attention", "attention"),
    *("linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding"),
    *("dense", "mlp", "moe"),  # feed-forward layers
}
_NOISE = re.compile("dropout|pdrop|drop_prob|drop_path|layer_?drop|stochastic_depth|jitter|noise")
_DROPOUT = nn.modules.dropout._DropoutNd


def layer_obstacle(model: Model) -> Obstacle | None:
    types = getattr(model.config, "layer_types", None) or ()
    if unknown := sorted(set(map(str, types)) - _LAYER_TYPES):
        return Obstacle(f"it has {' and '.join(unknown)} layers")
    for module in model.modules:
        adapters = vars(module).get("peft_config") or vars(module).get("_peft_config") or {}
        for adapter in adapters.values():
            if getattr(adapter, "is_prompt_learning", False):
                return Obstacle("its adapter adds virtual tokens to every row")
            if getattr(adapter, "alora_invocation_tokens", None):
                return Obstacle("its adapter is activated by tokens anywhere in a row")
    return attention_obstacle(model)


def noise_obstacle(model: Model, idle: tuple[str, ...]) -> Obstacle | None:
    """Rows that share a token would also share its random draws. `idle` towers never run."""
    for name, module in model.causal_lm.named_modules():
        if not module.training or f"{name}.".startswith(idle):
            continue
        settings = vars(module)
        for key in ["p"] if isinstance(module, _DROPOUT) else filter(_names_noise, settings):
            value = settings[key]
            if isinstance(value, float | int) and not isinstance(value, bool) and value > 0:
                return Obstacle(
                    f"it is in training mode with dropout or noise ({name}.{key} = {value}), which "
                    "rows draw separately",
                    "call model.eval(), or set that to 0",
                )
    return None


@functools.cache  # asked of every attribute of every module at each call, while the GPU waits
def _names_noise(key: str) -> bool:
    return _NOISE.search(key) is not None


def rotary_kinds(model: Model, lengths: list[int]) -> list[tuple[int, ...]]:
    """For each row, the rotary scaling it would get alone. Rows of two kinds cannot share a call.

    Transformers picks one scaling for a whole call, by the largest position in it.
    """
    parameters: dict[str, Any] = getattr(model.config, "rope_parameters", None) or {}
    per_layer = [value for value in parameters.values() if isinstance(value, dict)]
    grows, switches = [], []
    for rope in per_layer or [parameters]:
        kind = rope.get("rope_type", "default")
        if "dynamic" in kind:
            grows.append(model.config.max_position_embeddings)
        if kind == "longrope" or (kind != "default" and "long_mscale" in rope):
            switches.append(rope["original_max_position_embeddings"])
    return [(*(max(n, at) for at in grows), *(n > at for at in switches)) for n in lengths]
