from __future__ import annotations

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from treefold import _core
from treefold.forest._forest import Forest


class Packed:
    """Sequences with each shared prefix stored once. `treefold.pack` makes one.

    Attributes:
        input_ids: [T] int64; depth first, siblings in order of appearance.
        position_ids: [T] int64; each token's position in the sequences that hold it.
        forest: the structure, for `treefold.attention`.
    """

    def __init__(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor,
        forest: Forest,
        path_runs: NDArray[np.int32],
        path_lengths: NDArray[np.int32],
    ) -> None:
        self.input_ids = input_ids
        self.position_ids = position_ids
        self.forest = forest
        # One Path of csrc/forest/pack.h a sequence.
        self._path_runs = path_runs
        self._path_lengths = path_lengths

    @property
    def ratio(self) -> float:
        """Tokens before packing over tokens after; 1 if there are none."""
        tokens = len(self.input_ids)
        return int(self._path_lengths.sum(dtype=np.int64)) / tokens if tokens else 1.0

    def unpack(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Turns [T, ...] into one [length, ...] tensor a sequence. Differentiable."""
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x: must be a tensor, not {type(x).__name__}")
        tokens = len(self.input_ids)
        if x.ndim == 0 or len(x) != tokens:
            raise ValueError(f"x: must have shape [{tokens}, ...], not {list(x.shape)}")
        if x.device != self.forest.device:
            raise ValueError(
                f"x: is on {x.device}, but the forest is on {self.forest.device}; "
                "use packed.to(x.device)"
            )
        if not self._lengths:
            return []
        # A shared token's gradient is a sum over its sequences, which bf16 would stop at 256.
        sums_gradients = x.requires_grad and torch.is_grad_enabled()
        source = x.to(torch.promote_types(x.dtype, torch.float32)) if sums_gradients else x
        return list(source.index_select(0, self._index).to(x.dtype).split(self._lengths))

    def to(self, device: torch.device | str | int) -> Packed:
        """The same sequences, with the tensors and the forest on `device`."""
        forest = self.forest.to(device)
        return Packed(
            self.input_ids.to(forest.device),
            self.position_ids.to(forest.device),
            forest,
            self._path_runs,
            self._path_lengths,
        )

    def __repr__(self) -> str:
        sequences = len(self._path_lengths)
        return f"Packed(sequences={sequences}, ratio={self.ratio:.2f}, forest={self.forest})"

    @cached_property
    def _lengths(self) -> list[int]:
        lengths: list[int] = self._path_lengths.tolist()
        return lengths

    @cached_property
    def _index(self) -> torch.Tensor:
        """[sum of lengths] int64: the packed index of every token of every sequence, in order."""
        table = self.forest._table
        forest = _core.Forest(table.data_ptr(), len(table))
        index = _core.packed_index(forest, self._path_runs, self._path_lengths)
        with torch.inference_mode(False):  # a later call may need gradients
            return torch.from_numpy(index).to(self.forest.device)
