"""Keeps a call, to run it unfolded if its cache is ever used."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from treefold.models._model import FOLDING, pausing
from treefold.models.calls._backbone import Backbone
from treefold.models.readouts import as_it_is_now


def for_later(model: Backbone, given: dict[str, Any], name: str) -> Callable[[], Any]:
    """Gives the output `name`, under the present adapters, hooks, modes and autocast."""
    given = tree_map_only(Tensor, Tensor.clone, given) | {"return_dict": True}
    kind, folding = model.device.type, vars(model.outermost)[FOLDING]
    autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    records = torch.is_grad_enabled()
    weights = [(p, p._version) for p in model.outermost.parameters() if not p.is_inference()]
    run: Any = as_it_is_now(lambda _: model.forward(**given)[name], model.outermost, False)

    def compute() -> Any:
        if model.is_sharded or any(p._version != version for p, version in weights):
            raise RuntimeError(
                f"{name}: is computed when it is first used, but the model is sharded, or its "
                "weights have changed since that call; give the call a new DynamicCache to fill"
            )
        with pausing([folding]), torch.autocast(kind, *autocast), torch.set_grad_enabled(records):
            return run(None)

    eager: Callable[[], Any] = torch.compiler.disable(compute)
    return eager
