"""Finds the parts of a user's model that scoring needs, through any wrappers."""

import copy
import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn

_POSITION_TABLES = ("wpe", "embed_positions", "position_embeddings", "positions_embed")
_SHARDING = {"FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine"}
WRAPPERS = ("torch.distributed.", "torch.nn.parallel.", "torch._dynamo.", "deepspeed.")


class Model:
    """A view that lasts for one call.

    Attributes:
        outermost: what the user passed, and what is always called.
        causal_lm: the Transformers model inside it.
        config: the configuration of its text decoder.
    """

    def __init__(self, model: object) -> None:
        from transformers import PreTrainedModel  # takes seconds, so not at `import treefold`

        modules = list(model.modules()) if isinstance(model, nn.Module) else []
        causal_lm: Any = next((m for m in modules if isinstance(m, PreTrainedModel)), None)
        if causal_lm is None or causal_lm.config.is_encoder_decoder or not causal_lm.can_generate():
            name = type(model if causal_lm is None else causal_lm).__name__
            raise TypeError(
                f"model: must be a Transformers causal language model, such as "
                f"AutoModelForCausalLM gives, not {name}"
            )
        self.outermost = modules[0]
        self.modules = modules
        self.causal_lm = causal_lm
        self.config = causal_lm.config.get_text_config(decoder=True)
        self.embedding = causal_lm.get_input_embeddings()
        self.output_layer: nn.Module | None = causal_lm.get_output_embeddings()
        self.vocabulary: int = self.config.vocab_size
        self.device = _device(self.outermost, self.first_weight)
        self.inputs: dict[str, Any] = {}

    @property
    def first_weight(self) -> Tensor:
        """The embedding's or, where FSDP1 has flattened that away, the first there is."""
        return next(itertools.chain(self.embedding.parameters(), self.outermost.parameters()))

    @property
    def name(self) -> str:
        return type(self.causal_lm).__name__

    @property
    def is_multimodal(self) -> bool:
        config = self.causal_lm.config
        return config is not self.config or hasattr(config, "vision_config")

    @property
    def placeholder(self) -> int | None:
        """The id that stands where an image's features go."""
        found = getattr(self.causal_lm.config, "image_token_id", None)
        return found if self.is_multimodal and isinstance(found, int) else None

    @property
    def balances_experts(self) -> bool:
        return bool(getattr(self.config, "output_router_logits", False))

    @functools.cached_property
    def is_sharded(self) -> bool:
        """Whether its weights may be whole only while it runs."""
        kinds = set(map(type, self.modules))
        return any(base.__name__ in _SHARDING for kind in kinds for base in kind.__mro__)

    def without_ddp_or_compile(self) -> "Model":
        """Calling DDP would change its state, and wait for ranks that may not be calling it."""
        local = copy.copy(self)
        while True:
            if isinstance(local.outermost, torch._dynamo.OptimizedModule):
                local.outermost = local.outermost._orig_mod
            elif isinstance(local.outermost, nn.parallel.DistributedDataParallel):
                local.outermost = local.outermost.module
            else:
                local.modules = local.modules[local.modules.index(local.outermost) :]
                return local

    def given(self, inputs: dict[str, Any]) -> "Model":
        """A view whose calls get these keywords too, such as pixels."""
        view = copy.copy(self)
        view.inputs = {
            name: x.to(self.device) if isinstance(x, Tensor) else x for name, x in inputs.items()
        }
        return view

    def needs_gradients(self) -> bool:
        parameters = self.outermost.parameters()
        return torch.is_grad_enabled() and any(p.requires_grad for p in parameters)

    def longest_row(self) -> int | None:
        """The size of the table of learned positions, in a model that has one."""
        if getattr(self.config, "rope_parameters", None) is None:
            for name, module in self.causal_lm.named_modules():
                if isinstance(module, nn.Embedding) and name.endswith(_POSITION_TABLES):
                    return getattr(self.config, "max_position_embeddings", module.num_embeddings)
        return None

    def __call__(self, input_ids: Tensor, attention_mask: Tensor, **keywords: Any) -> Any:
        if self.balances_experts:
            keywords["output_router_logits"] = True
        outputs = self.outermost(
            input_ids=input_ids.to(self.device),
            attention_mask=attention_mask.to(self.device, torch.int64),
            use_cache=False,
            return_dict=True,
            **keywords | self.inputs,
        )
        if not isinstance(getattr(outputs, "logits", None), Tensor):
            raise ValueError(
                f"model: {type(self.outermost).__name__} returns a {type(outputs).__name__} with "
                "no attribute `logits`; return the Transformers model's output object"
            )
        return outputs


def is_wrapper(kind: type[nn.Module]) -> bool:
    """Whether such a module only runs another, as DDP does. Its attributes are its own affair."""
    return str(getattr(kind.forward, "__module__", "")).startswith(WRAPPERS) or (
        kind is torch._dynamo.OptimizedModule
    )


def _device(model: nn.Module, weight: Tensor) -> torch.device:
    """Where the model computes, which is not where offloaded weights wait."""
    if isinstance(device := vars(model).get("compute_device"), torch.device):  # FSDP1
        return device
    if getattr(getattr(weight, "device_mesh", None), "device_type", None) == "cuda":  # FSDP2
        return (
            weight.device if weight.is_cuda else torch.device("cuda", torch.cuda.current_device())
        )
    return torch.device("cpu") if weight.is_meta else weight.device  # hooks move the inputs
