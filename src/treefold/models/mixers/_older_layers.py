"""Recurrent layers from before Transformers 5.15, which veRL pins.

A delta net then kept its kernels as attributes. Mamba-2 and LFM2 had their own arithmetic inline,
and a second method, `cuda_kernels_forward`, that calls kernels.
"""

import contextlib
import functools
import inspect
import math
import sys
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from treefold.models.mixers._convolution import causal_conv1d
from treefold.models.mixers._delta_rule import gated_delta_rule, mamba2_scan
from treefold.models.mixers._key_heads import unrepeated
from treefold.models.mixers._mixer import Override
from treefold.models.mixers._site import Site

_DELTA_RULE, _KERNELS_FORWARD = "chunk_gated_delta_rule", "cuda_kernels_forward"
# The layer's own arithmetic, which its `forward` chooses where the kernels are not installed.
_INLINE_FORWARDS = ("torch_forward", "slow_forward")


def is_one(layer: nn.Module) -> bool:
    return _DELTA_RULE in vars(layer) or hasattr(type(layer), _KERNELS_FORWARD)


def overrides(site: Site) -> list[Override]:
    layer = site.layer
    # Without kernels these layers call their convolution as a module, with whatever adapts it.
    convolutions = (m for m in layer.modules() if isinstance(m, nn.Conv1d))
    if not set(convolutions) <= set(layer.children()):
        return []
    if _DELTA_RULE in vars(layer):
        return [
            (layer, "causal_conv1d_fn", functools.partial(causal_conv1d, site)),
            (layer, _DELTA_RULE, functools.partial(gated_delta_rule, site)),
            *unrepeated(layer),
        ]
    if "selective_scan_fn" in getattr(type(layer), _KERNELS_FORWARD).__code__.co_names:  # Mamba-1
        return []
    forward = torch.compiler.disable(functools.partial(_with_our_kernels, site))
    return [
        *((layer, name, forward) for name in (_KERNELS_FORWARD, *_INLINE_FORWARDS)),
        (layer, "training", False),  # in which mode it would take one fused kernel for everything
        *_least_time_step(layer),
    ]


class _AnyDevice:
    """torch, for a method that selects a GPU for its kernels. Ours find their own device."""

    cuda = SimpleNamespace(device=contextlib.nullcontext)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _with_our_kernels(site: Site, /, *args: Any, **keywords: Any) -> Tensor:
    """Runs a copy of the method, with globals of its own. torch.compile would not see those."""
    method = getattr(type(site.layer), _KERNELS_FORWARD)
    kernels = {
        "causal_conv1d_fn": functools.partial(causal_conv1d, site),
        "mamba_chunk_scan_combined": functools.partial(mamba2_scan, site),
        "torch": _AnyDevice(),
    }
    copy = FunctionType(
        method.__code__, method.__globals__ | kernels, None, method.__defaults__, method.__closure__
    )
    out: Tensor = copy(site.layer, *args, **keywords)
    return out


def _least_time_step(layer: Any) -> list[Override]:
    """Some layers bound their time step only inline. The way they would take defines the result."""
    inline = getattr(type(layer), "torch_forward", None)
    if inline is None or "time_step_min" not in inspect.unwrap(inline).__code__.co_names:
        return []
    has_kernels = getattr(sys.modules[inline.__module__], "is_fast_path_available", False)
    if has_kernels and next(layer.parameters()).is_cuda:
        return []
    return [(layer, "time_step_limit", (layer.time_step_min, math.inf))]
