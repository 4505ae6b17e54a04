"""Watches one small folded pass for anything that folding would get wrong.

None of these checks has a tolerance, so they are as sharp in bf16 as in float32. The embeddings of
one branch are NaN, which attention keeps to that branch: NaN anywhere else was mixed in by
something other than attention, however small the weight, even zero, with which that happened.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from treefold.forest import Forest
from treefold.models._attention import CannotFold, Fold, Mask
from treefold.models._model import Model

_APPLIED = {"dropout", "scaling", "sliding_window", "softcap", "s_aux", "is_causal"}
_IRRELEVANT = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}

# These move or make rows without looking at the value of an index.
_MOVES = {
    *("__getitem__", "__setitem__", "index_select", "gather", "take_along_dim"),
    *("index_add", "index_add_", "index_put", "index_put_", "index_copy", "index_copy_"),
    *("scatter", "scatter_", "scatter_add", "scatter_add_"),
}


class Audit(Fold):
    """Notes causes and carries on, since an exception could leave a sharded model half open."""

    def __init__(self, model: Model, forest: Forest, poisoned: Tensor) -> None:
        super().__init__(forest, str(model.config._attn_implementation))
        # A mask gives a chunk's size and a window's under one name, and short rows look the same.
        self.window = getattr(model.config, "sliding_window", None)
        if self.window == getattr(model.config, "attention_chunk_size", None):
            self.window = None
        self.poisoned = poisoned  # [T], bool
        self.causes: list[str] = []
        self.calls = 0
        self.dtype = torch.float32  # in which attention ran
        self.ran: set[str] = set()
        self.first_leak = "it"

    def poison(self, x: Tensor) -> Tensor:
        """For [1, T, ...]."""
        rows = self.poisoned.to(x.device).view(1, -1, *[1] * (x.ndim - 2))
        return x.masked_fill(rows, torch.nan)

    def check_no_leak(self, x: Tensor) -> None:
        if self._leaks(x):
            self.causes.append(f"{self.first_leak} mixes tokens outside attention")

    def watch(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        """A forward hook for every module."""
        self.ran.add(name)
        x = output[0] if isinstance(output, tuple) and output else output
        if self.first_leak == "it" and isinstance(x, Tensor) and self._leaks(x):
            self.first_leak = f"{name} ({type(module).__name__})"

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        self.calls += 1
        try:
            self._check_call(module, q, k, mask, options)
            for x in (q, k, v):
                self.check_no_leak(x.transpose(1, 2))
            # A kernel multiplies hidden values by zero, and so must not meet NaN.
            q, k, v = q.nan_to_num(), k.nan_to_num(), v.nan_to_num()
            out = super().attend(module, q, k, v, mask, options)
        except CannotFold as error:
            self.causes.append(str(error))
        except (TypeError, ValueError) as error:
            self.causes.append(f"treefold.attention does not take its tensors ({error})")
        else:
            self.dtype = out.dtype
            return self.poison(out)
        return v.new_zeros(q.shape[0], q.shape[2], q.shape[1], v.shape[3])

    def _leaks(self, x: Tensor) -> bool:
        if x.shape[:2] != (1, len(self.poisoned)):
            return False
        return bool(x[0, ~self.poisoned.to(x.device)].isnan().any())

    def _check_call(
        self, module: nn.Module, q: Tensor, k: Tensor, mask: Any, options: dict[str, Any]
    ) -> None:
        tokens = len(self.poisoned)
        if (q.shape[0], q.shape[2], k.shape[2]) != (1, tokens, tokens):
            raise CannotFold("its attention is not over the tokens it was given")
        for name, value in options.items():
            known = name in _APPLIED | _IRRELEVANT or name.startswith("output_")
            if not known and value is not None and value is not False:
                raise CannotFold(f"its attention takes {name}, which treefold's does not")
        if not isinstance(mask, Mask):
            raise CannotFold("it does not give attention the mask that Transformers builds")

        index = torch.tensor(range(tokens), device=q.device)
        distance = index[:, None] - index
        causal = (distance >= 0) & (distance < (mask.window or tokens))
        if (
            mask.has_overlay
            or mask.window not in (None, self.window)
            or not (mask.function(index[0], index[0], index[:, None], index) == causal).all()
            or options.get("is_causal") is False
        ):
            raise CannotFold("its attention mask is neither causal nor a sliding window")


class IndexWatch(TorchFunctionMode):
    """Notices a token's index in the row, as opposed to its position, entering the arithmetic.

    Such a term may stay constant for thousands of tokens, where no small comparison would see it.
    """

    def __init__(self, audit: Audit) -> None:
        super().__init__()
        self.audit = audit
        self.indices: dict[int, Tensor] = {}  # by id; the values keep the ids taken

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if isinstance(result, Tensor):
            if name in ("arange", "cumsum"):
                derived = len(self.audit.poisoned) in result.shape
            else:
                derived = any(id(x) in self.indices for x in tree_leaves((args, kwargs)))
            if derived and not result.is_floating_point():
                self.indices[id(result)] = result
            elif derived and name not in _MOVES:
                self.audit.causes.append("it reads a token's index instead of its position_ids")
        return result
