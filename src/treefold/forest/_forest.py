from __future__ import annotations

import torch

_HEADER = 2  # a table is [tokens, context, parent0, length0, parent1, length1, ...]


class Forest:
    """Which packed tokens precede which. `treefold.pack` makes one; its length is its tokens.

    The structure always stays on the CPU, where tiles are planned. `device` is where the tensors
    that go with it must be.
    """

    def __init__(self, table: torch.Tensor, device: torch.device | str | int) -> None:
        if not (
            isinstance(table, torch.Tensor)
            and table.dtype == torch.int32
            and table.is_cpu
            and table.ndim == 1
            and table.is_contiguous()
        ):
            raise TypeError("table: must be a flat int32 CPU tensor; treefold.pack makes forests")
        # What torch._dynamo.maybe_mark_dynamic does, less the seconds that importing it takes.
        table._dynamo_weak_dynamic_indices = {0}  # type: ignore[attr-defined]
        self._table = table
        # As a tensor would report it: "cuda" becomes "cuda:0".
        self._device = torch.empty(0, device=device).device

    @property
    def device(self) -> torch.device:
        return self._device

    def to(self, device: torch.device | str | int) -> Forest:
        """The same forest, for tensors on `device`. Nothing is copied."""
        return Forest(self._table, device)

    def __len__(self) -> int:
        return int(self._table[0])

    def __repr__(self) -> str:
        parents = self._table[_HEADER::2]
        trees = int((parents < 0).sum())
        return (
            f"Forest(tokens={len(self)}, runs={len(parents)}, trees={trees}, "
            f"device='{self.device}')"
        )
