"""Attention, reached through Transformers' attention interface. Every token hands on K and V.

The fold travels as a forward keyword, which checkpointing binds to each layer's recomputation. For
layers that pass no keywords on, such as StableLM's, it also travels in the mask.
"""

import copy
import functools
import inspect
import re
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from treefold.attention import _ops
from treefold.forest import Forest
from treefold.models._model import Model
from treefold.models._obstacle import CannotFold, Obstacle
from treefold.models.mixers._mixer import (
    Context,
    Fold,
    Inputs,
    Mixer,
    Options,
    Override,
    in_one_dtype,
)

_NAME = "treefold"
# Not the property, which would also overwrite the settings of sub-configs.
_SETTING = "_attn_implementation_internal"
_FOLD = "_treefold_fold"  # in a config, from which the mask takes it

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_KNOWN = re.compile(r"eager|sdpa|flex_attention|flash_attention_\d|kernels-community/.*flash.*")
_TRUSTED = ("transformers.", "verl.")  # veRL's wrappers act only on keywords of its own

_APPLIED = {"dropout", "scaling", "sliding_window", "softcap", "s_aux", "is_causal"}
_IRRELEVANT = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}


class _Attention(Mixer):
    name = "attention"
    recurrent = False
    token_inputs, parameters = 3, 1  # q, k, v; sinks
    options = "float? scale, SymInt? window, float? softcap, Tensor? two_way"

    def mix(self, inputs: Inputs, forest: Forest, options: Options) -> Tensor:
        q, k, v, sinks = inputs
        return _ops.attend(q, k, v, None, None, sinks, forest._table, *_settings(options))

    def allocate(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        return _ops._allocate_results(inputs[0], inputs[2])

    def forward(
        self, inputs: Inputs, context: Context, options: Options
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        (q, k, v, sinks), (table, entering, _) = inputs, context
        out, lse = _ops.forward(
            q, k, v, *entering or (None, None), sinks, table, *_settings(options)
        )
        return out, lse, [k, v]

    def backward(
        self,
        d_out: Tensor,
        d_leaving: list[Tensor],
        results: tuple[Tensor, Tensor],
        inputs: Inputs,
        context: Context,
        options: Options,
    ) -> list[Tensor]:
        (q, k, v, sinks), (table, entering, _) = inputs, context
        dq, dk, dv, *rest = _ops.backward(
            d_out, *results, q, k, v, *entering or (None, None), sinks, table, *_settings(options)
        )
        for own, total in zip((dk, dv), d_leaving, strict=False):
            own.copy_(total.add_(own))
        return [dq, dk, dv, *rest[len(entering) :], *rest[: len(entering)]]


ATTENTION = _Attention()


def _settings(options: Options) -> Options:
    """As the operator takes them, with `deterministic` left to torch's own setting."""
    return *options[:3], False, options[3]


def attention_overrides(model: Model, fold: Fold) -> list[Override]:
    """Selects treefold's entry in the interface. Other towers, such as vision, keep their own.

    The modules get copies of their configs, which another model in another thread may share.
    """
    _register()
    whole = model.causal_lm.config
    towers = {type(getattr(whole, name, None)) for name in whole.sub_configs} - {type(model.config)}
    found = (model.config, *(vars(module).get("config") for module in model.modules))
    configs = {id(config): config for config in found if config is not None}
    copies = {
        number: copy.copy(config)
        for number, config in configs.items()
        if hasattr(config, _SETTING) and type(config) not in towers
    }
    for config in copies.values():
        settings: dict[str, Any] = config.__dict__
        settings.update({name: copies[id(x)] for name, x in settings.items() if id(x) in copies})
        settings.update({_SETTING: _NAME, _FOLD: fold})
    return [
        (module, name, copies[id(value)])
        for module in model.modules
        if not copies.keys().isdisjoint(map(id, vars(module).values()))
        for name, value in vars(module).items()
        if id(value) in copies
    ]


def attention_functions(model: Model) -> list[Any]:
    """What the model's own implementation calls, for attention and for its mask."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    name = model.config._attn_implementation or "eager"
    functions = [ALL_MASK_ATTENTION_FUNCTIONS.get(name)]
    if name == "sdpa":
        functions.append(nn.functional.scaled_dot_product_attention)
    for kind in dict.fromkeys(map(type, model.modules)):
        for home in _homes(kind):
            functions.append(home[_INTERFACE].get(name, home.get("eager_attention_forward")))
    return [function for function in functions if function is not None]


def attention_obstacle(model: Model) -> Obstacle | None:
    """treefold stands in only for implementations whose meaning it knows."""
    cure = 'treefold stands in only for Transformers\' own, such as attn_implementation="sdpa"'
    if not _KNOWN.fullmatch(name := model.config._attn_implementation or "eager"):
        return Obstacle(f"it has an attention function of its own ({name})", cure)
    for function in attention_functions(model):
        # Not __module__, which a wrapper copies from what it wraps.
        home = getattr(function, "__globals__", {}).get("__name__", "")
        if not inspect.isbuiltin(function) and not home.startswith(_TRUSTED):
            own = getattr(function, "__name__", type(function).__name__)
            return Obstacle(f"its {name} attention calls a function of its own ({own})", cure)
    return None


@functools.lru_cache(1024)
def calls_attention(kind: Any) -> bool:
    return bool(_homes(kind))


def _homes(kind: type[nn.Module]) -> list[dict[str, Any]]:
    """The globals of those of a class's forward methods that use the attention interface."""
    forwards = (vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base))
    return [
        function.__globals__
        for function in map(inspect.unwrap, forwards)
        if inspect.isfunction(function)
        and _INTERFACE in function.__code__.co_names
        and _INTERFACE in function.__globals__
    ]


class _Mask:
    """Reaches each layer in place of its T x T mask, and says which one that would have been."""

    def __init__(
        self,
        mask_function: Any,
        config: Any = None,
        local_size: int | None = None,
        use_vmap: bool = False,
        **_: Any,
    ) -> None:
        self.fold: Fold | None = getattr(config, _FOLD, None)
        self.function = mask_function
        self.window = local_size
        self.has_overlay = use_vmap
        # A chunk's size and a window's come under one name, and short rows look the same.
        window, chunk = (
            getattr(config, x, None) for x in ("sliding_window", "attention_chunk_size")
        )
        self.is_chunked = local_size is not None and (local_size != window or window == chunk)

    def __getitem__(self, index: tuple[slice, ...]) -> "_Mask":
        """Gemma 4 cuts its masks to the tokens whose logits are kept, which here are all."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            self.__torch_function__()
        return self

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "the attention mask is used outside treefold's attention, by the model itself or by "
            "checkpointing other than gradient_checkpointing_enable() and checkpoint_wrapper()"
        )


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _Mask)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    treefold: Fold | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, T, size] to [1, T, heads, size]."""
    mask = attention_mask
    fold = mask.fold if treefold is None and isinstance(mask, _Mask) else treefold
    if fold is None:
        raise CannotFold(Obstacle("its layers pass neither keywords nor a mask on to attention"))
    if fold.audits and (cause := _examine(fold, query, key, mask, keywords)):
        fold.refuse(Obstacle(cause))
        return value.new_zeros(*query.transpose(1, 2).shape[:3], value.shape[3]), None
    if keywords.get("dropout"):
        fold.refuse(
            Obstacle("it applies dropout to attention", "call model.eval(), or turn it off")
        )

    # The model's own implementation defines the right result, and PyTorch's has no cap.
    window, two_way = _reach(fold, mask, keywords)
    softcap = None if fold.replaces == "sdpa" else keywords.get("softcap")
    scale, softcap = (None if x is None else float(x) for x in (keywords.get("scaling"), softcap))
    # Under autocast, rotary embeddings leave Q and K in float32.
    q, k, v = in_one_dtype(*(x.squeeze(0).transpose(0, 1) for x in (query, key, value)))
    options = scale, window, softcap, two_way
    return fold.mix(ATTENTION, module, (q, k, v, keywords.get("s_aux")), options)[None], None


def _reach(fold: Fold, mask: _Mask, keywords: dict[str, Any]) -> tuple[int | None, Tensor | None]:
    """A layer's window, and the spans in which it looks ahead.

    Flash attention takes its window from a keyword, and all others from the mask. But a mask that
    is made of overlays does not say what its window is.
    """
    by_keyword = "flash" in fold.replaces or mask.has_overlay
    window = keywords.get("sliding_window") if by_keyword else mask.window
    if fold.two_way is None or (fold.two_way.in_windows_only and window is None):
        return window, None
    return window, fold.two_way.spans


def _examine(fold: Fold, q: Tensor, k: Tensor, mask: Any, keywords: dict[str, Any]) -> str | None:
    """What this call asks for that treefold's attention would not do."""
    tokens = len(fold.forest)
    if (q.shape[0], q.shape[2], k.shape[2]) != (1, tokens, tokens):
        return "its attention is not over the tokens it was given"
    for name, value in keywords.items():
        known = name in _APPLIED | _IRRELEVANT or name.startswith("output_")
        if not known and value is not None and value is not False:
            return f"its attention takes {name}, which treefold's does not"
    if not isinstance(mask, _Mask):
        return "it does not give attention the mask that Transformers builds"

    index = torch.tensor(range(tokens), device=q.device)
    distance = index[:, None] - index
    seen, window = distance >= 0, mask.window
    if fold.two_way is not None:
        window, spans = _reach(fold, mask, keywords)
        for begin, end in [] if spans is None else spans.tolist():
            seen[begin:end, begin:end] = True
    seen &= distance < (window or tokens)
    if (
        (mask.has_overlay and fold.two_way is None)
        or mask.is_chunked
        or not (mask.function(index[0], index[0], index[:, None], index) == seen).all()
        or keywords.get("is_causal") is False
    ):
        return "its attention mask is neither causal nor a sliding window"
    return None
