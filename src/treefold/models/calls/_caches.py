"""Tells the kinds of Transformers' caches apart."""

from typing import Any

CACHES = "cache", "past_key_values", "cache_params"  # the names of the argument, and of the output


def has_content(cache: Any) -> bool:
    if getattr(cache, "is_deferred", False):
        return True
    layers = getattr(cache, "layers", None)
    if layers and not any(hasattr(layer, "get_seq_length") for layer in layers):  # no attention
        return bool(cache.has_previous_state())
    return not hasattr(cache, "get_seq_length") or bool(cache.get_seq_length() > 0)


def holds_only_attention(cache: Any) -> bool:
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
