"""The cache that a folded call returns, in the caller's layout. Importing this takes seconds."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache


class SpreadingCache(DynamicCache):
    """Stays empty, so that attention gets the folded keys and values. `filled` gets them spread."""

    def __init__(self, config: Any, spread: Callable[[Tensor], Tensor]) -> None:
        super().__init__(config=config)
        self.filled, self._spread = DynamicCache(config=config), spread

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.filled.update(self._spread(key_states), self._spread(value_states), *args, **kwargs)
        return key_states, value_states


class DeferredCache(DynamicCache):
    """Is computed, unfolded, when it is first used. Most callers never use the one that they get.

    It is for what a folded pass does not make: a recurrence's last state in each row, or keys at
    positions that count padding.
    """

    is_deferred = True

    def __init__(self, config: Any, compute: Callable[[], DynamicCache]) -> None:
        super().__init__(config=config)
        del vars(self)["layers"]
        self._compute = compute

    @functools.cached_property
    def layers(self) -> Any:  # type: ignore[override]
        cache = self._compute()
        del self._compute
        vars(self).update(vars(cache))
        self.__class__ = DynamicCache  # type: ignore[assignment]
        return cache.layers

    def __reduce_ex__(self, protocol: Any) -> Any:
        len(self.layers)  # a copy must not wait for a model
        return self.__reduce_ex__(protocol)
