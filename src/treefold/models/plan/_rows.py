"""Checks the arguments of `score` and `backward`, and holds them as unpadded rows on the CPU."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treefold.forest import _inputs
from treefold.models._model import Model


@dataclass(frozen=True)
class Rows:
    """Sequences end to end. Every tensor has one entry a token."""

    shape: tuple[int, int]  # of the caller's batch
    lengths: list[int]
    ids: Tensor
    scored: Tensor  # never at a row's first token
    temperature: Tensor
    slots: Tensor  # where each token is in the caller's [B, L] batch, flattened

    def keys(self) -> list[Tensor]:
        """For each row, what makes its tokens the same as another's."""
        return list(self.ids.split(self.lengths))

    def lengths_of(self, rows: Tensor) -> Tensor:
        return self._starts[rows + 1] - self._starts[rows]

    def tokens_of(self, rows: Tensor) -> Tensor:
        """The indices of these rows' tokens, in order."""
        lengths = self.lengths_of(rows)
        shifts = (self._starts[rows + 1] - lengths.cumsum(0)).repeat_interleave(lengths)
        return torch.arange(len(shifts)) + shifts

    @cached_property
    def _starts(self) -> Tensor:
        return torch.tensor([0, *self.lengths]).cumsum(0)


def read_rows(
    model: Model, input_ids: Any, attention_mask: Any, loss_mask: Any, temperature: Any
) -> Rows:
    """Ragged rows count as padded on the right."""
    ids, real = _read_ids(input_ids, attention_mask)
    lengths = real.sum(axis=1)
    _check_ids(model, ids, real, lengths)
    scored = real & (real.cumsum(axis=1) > 1)
    if loss_mask is not None:
        ragged = lengths.tolist() if attention_mask is None else None
        scored &= _read_loss_mask(loss_mask, ids.shape, ragged)
    temperatures = np.repeat(_read_temperature(temperature, len(ids)), lengths)
    columns = (ids[real], scored[real], temperatures, np.flatnonzero(real))
    return Rows((ids.shape[0], ids.shape[1]), lengths.tolist(), *map(torch.from_numpy, columns))


def _read_ids(input_ids: Any, attention_mask: Any) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    name = "input_ids"
    rectangular = _inputs.is_rectangular(input_ids)
    batch = input_ids if rectangular else _inputs.list_rows(input_ids, name)
    if attention_mask is not None:
        ids = _inputs.read_padded(batch, name)
        return ids, _inputs.read_mask(attention_mask, ids.shape).view(np.bool_)
    if rectangular:
        ids = _inputs.read_padded(batch, name)
        return ids, np.ones(ids.shape, dtype=np.bool_)
    rows = [_inputs.read_row(row, name, number) for number, row in enumerate(batch)]
    lengths = np.array([len(row) for row in rows], dtype=np.int64)
    real = np.arange(lengths.max(initial=0)) < lengths[:, None]
    ids = np.zeros(real.shape, dtype=np.int64)
    if rows:
        ids[real] = np.concatenate(rows)
    return ids, real


def _check_ids(
    model: Model, ids: NDArray[np.int64], real: NDArray[np.bool_], lengths: NDArray[np.int64]
) -> None:
    unknown = real & ((ids < 0) | (ids >= model.vocabulary))
    if unknown.any():
        row, column = np.argwhere(unknown)[0]
        raise ValueError(
            f"input_ids: row {row} holds {ids[row, column]} at column {column}, but the model's "
            f"ids run from 0 to {model.vocabulary - 1}"
        )
    limit = model.longest_row()
    if limit is not None and lengths.max(initial=0) > limit:
        raise ValueError(
            f"input_ids: row {lengths.argmax()} has {lengths.max()} tokens, but the model has "
            f"only {limit} positions"
        )


def _read_loss_mask(mask: Any, shape: tuple[int, ...], ragged: list[int] | None) -> Any:
    if ragged is not None and isinstance(mask, list | tuple):
        rows = [_inputs._as_numpy(row, "loss_mask:") for row in mask]
        if [row.shape for row in rows] == [(length,) for length in ragged]:
            mask = [np.pad(row, (0, shape[1] - len(row))) for row in rows]
    try:
        return _inputs.read_mask(mask, shape).view(np.bool_)
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("attention_mask", "loss_mask", 1)) from None


def _read_temperature(temperature: Any, rows: int) -> NDArray[np.float32]:
    if isinstance(temperature, Tensor) and temperature.requires_grad:
        raise ValueError("temperature: gets no gradient; detach it")
    values = _inputs._as_numpy(temperature, "temperature:")
    if values.dtype.kind not in "iuf":
        raise TypeError(f"temperature: must be a number, or one a row, not {temperature!r:.40}")
    if values.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(
            f"temperature: must be a number, or one for each of {rows} rows, "
            f"but has shape {list(values.shape)}"
        )
    result = torch.tensor(values.astype(np.float64).reshape(-1)).float()
    wrong = ~((result > 0) & (result < math.inf))
    if wrong.any():
        value = values.reshape(-1)[wrong.numpy()][0]
        raise ValueError(f"temperature: must be positive and finite in float32, not {value}")
    return np.broadcast_to(result.numpy(), (rows,))
