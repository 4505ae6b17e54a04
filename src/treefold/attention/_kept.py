"""Lets a checkpointed layer keep its attention's results for its recomputation.

The operator asks here when it runs, so one compiled graph serves the first pass, the recomputation
and every layer, whether or not anything is kept.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

Results = tuple[Tensor, Tensor]

_running: ContextVar["KeepingLayer | None"] = ContextVar("treefold_keeping_layer", default=None)


class KeepingLayer:
    """Stands for a layer in one call of a checkpoint function, and lives as long as its graph.

    The first recomputation takes the results over, which frees them with that layer's other
    activations. Any later one, as after `retain_graph`, runs attention again.
    """

    def __init__(self, layer: Callable[..., Any]) -> None:
        self._layer = layer
        self._passes = 0
        self._attended = False
        self._results: Results | None = None

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        self._passes += 1
        if _running.get() is not None:  # the enclosing checkpoint has to see all of its calls
            return self._layer(*args, **keywords)
        token = _running.set(self)
        try:
            return self._layer(*args, **keywords)
        finally:
            _running.reset(token)

    def results(self, compute: Callable[[], Results]) -> Results:
        if self._passes > 1:
            kept, self._results = self._results, None
            return kept or compute()
        out, lse = compute()
        # Copies, since a compiled graph may reuse the memory of its own. And nothing if the layer
        # attends twice: the graph that recomputes it may make the two calls in another order.
        self._results = None if self._attended else (out.clone(), lse.clone())
        self._attended = True
        return out, lse


def kept_or(compute: Callable[[], Results]) -> Results:
    """What the running layer kept for this call, or else `compute()`."""
    layer = _running.get()
    return compute() if layer is None else layer.results(compute)


def keeping_contexts() -> Any:
    """A `context_fn` to the same end, for a checkpoint that torch.compile makes part of a graph."""
    return create_selective_checkpoint_contexts(_policy)


def _policy(_: Any, operator: Any, *args: Any, **keywords: Any) -> CheckpointPolicy:
    ours = operator.name() in ("treefold::attention", "treefold::held_attention")
    return CheckpointPolicy.MUST_SAVE if ours else CheckpointPolicy.PREFER_RECOMPUTE
