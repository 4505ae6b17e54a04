"""Shows a backbone to the checks and the walk as a model whose logits are its hidden states."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from treefold.head._chunk import upload
from treefold.models._model import Model


class Result(NamedTuple):
    logits: Tensor
    outputs: Any  # the backbone's own


def find_parts(model: object) -> tuple[Any, Any]:
    """The Transformers model inside any wrappers, and the backbone that it calls."""
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, nn.Module) else ()
    head: Any = next((m for m in modules if isinstance(m, PreTrainedModel)), None)
    if head is None or head.config.is_encoder_decoder:
        name = type(model if head is None else head).__name__
        raise TypeError(f"model: must be or hold a decoder-only Transformers model, not {name}")
    backbone = head.base_model
    if backbone is head and head.get_output_embeddings() is not None:  # its prefix is wrong
        backbone = next((m for m in head.children() if isinstance(m, PreTrainedModel)), head)
    decoder = getattr(backbone, "decoder", None)  # which OPT's head calls directly
    return head, decoder if isinstance(decoder, PreTrainedModel) else backbone


class _Shell(nn.Module):
    """Has the parts of a causal language model, under their usual names."""

    def __init__(self, head: Any, backbone: Any) -> None:
        super().__init__()
        self.model, self.lm_head, self.config = backbone, nn.Identity(), backbone.config
        self.peft_config = vars(head).get("peft_config") or vars(head).get("_peft_config")

    def get_input_embeddings(self) -> Any:
        return self.model.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head


class Backbone(Model):
    """A view from inside one of the backbone's calls, so its own hooks and wrappers have run.

    Attributes:
        forward: what the backbone would run if it were not folded.
    """

    has_logits, is_mid_call = False, True

    def __init__(self, head: Any, backbone: nn.Module, forward: Callable[..., Any]) -> None:
        self._view(list(backbone.modules()), _Shell(head, backbone))
        self.head, self.forward = head, forward
        self._last_word: dict[str, Any] = {}

    @property
    def name(self) -> str:
        return type(self.head).__name__

    @property
    def identity(self) -> nn.Module:
        return self.outermost

    @property
    def balances_experts(self) -> bool:
        return False  # the head does, from router logits in the caller's layout

    def calling(self, forward: Callable[..., Any], keywords: dict[str, Any]) -> "Backbone":
        """A view whose calls go to `forward`, with these keywords in place of any others."""
        view = copy.copy(self)
        view.forward, view._last_word = forward, keywords
        return view

    def __call__(self, input_ids: Tensor, attention_mask: Tensor, **keywords: Any) -> Result:
        usual = {
            "input_ids": upload(input_ids, self.device),
            "attention_mask": upload(attention_mask.long(), self.device),
            "use_cache": False,
            "return_dict": True,
        }
        outputs = self.forward(**usual | keywords | self.inputs | self._last_word)
        return Result(self.causal_lm.lm_head(outputs.last_hidden_state), outputs)
