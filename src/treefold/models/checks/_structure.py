"""Obstacles to folding that a model's settings show, and that a small probe could not see."""

from typing import Any

from treefold.models._model import Model
from treefold.models._obstacle import Obstacle
from treefold.models.mixers import attention_obstacle

# Layers of these types may hold mixers that we know. The probe finds out whether they do.
_LAYER_TYPES = {
    *("full_attention", "sliding_attention", "attention"),
    *("linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding"),
    *("dense", "mlp", "moe"),  # feed-forward layers
}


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
