"""Checks the arguments of `score` and `backward`, and holds them as unpadded rows on the CPU."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treefold.forest import _inputs
from treefold.models._model import Model
from treefold.models.plan._images import Images
from treefold.models.plan._media import Opaque, read_media

_Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Rows:
    """Sequences end to end. Every tensor has one entry a token."""

    shape: tuple[int, int]  # of the caller's batch
    lengths: list[int]
    ids: Tensor
    scored: Tensor  # never at a row's first token
    temperature: Tensor
    slots: Tensor  # where each token is in the caller's [B, L] batch, flattened
    images: Images | None = None
    opaque: Opaque | None = None

    def keys(self) -> list[Tensor]:
        """For each row, what makes its tokens the same as another's.

        That is the id or, at an image's first placeholder, a number that names the image.
        """
        keys = self.ids if self.images is None else self.images.keys[:-1]
        return list(keys.split(self.lengths))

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
    model: Model,
    input_ids: Any,
    attention_mask: Any,
    loss_mask: Any,
    temperature: Any,
    *inputs: Mapping[str, Any],
) -> Rows:
    """Ragged rows count as padded on the right, but never take the memory of that padding.

    `inputs` are a processor's other outputs. Each has the images of the next rows, and one has the
    token types of all.
    """
    shape, ids, slots = _read_ids(input_ids, attention_mask)
    row_of = slots // max(shape[1], 1)
    lengths = np.bincount(row_of, minlength=shape[0])
    _check_ids(model, ids, slots, shape[1], lengths)
    scored = np.diff(row_of, prepend=-1) == 0
    scored &= ids < model.vocabulary  # Gemma 3's placeholder may lie past it
    if loss_mask is not None:
        ragged = lengths.tolist() if attention_mask is None else None
        scored &= _read_loss_mask(loss_mask, shape, slots, ragged)
    temperatures = _read_temperature(temperature, shape[0])[row_of]
    columns = {"ids": ids, "scored": scored, "temperature": temperatures, "slots": slots}
    tensors: dict[str, Any] = {name: torch.from_numpy(x) for name, x in columns.items()}
    rows = Rows(shape, lengths.tolist(), **tensors)
    media = read_media(model, inputs, shape, rows.slots, rows.ids, rows.lengths)
    return replace(rows, opaque=media) if isinstance(media, Opaque) else replace(rows, images=media)


def _read_ids(input_ids: Any, attention_mask: Any) -> tuple[tuple[int, int], _Integers, _Integers]:
    """The batch's shape, and each token's id and slot."""
    name = "input_ids"
    rectangular = _inputs.is_rectangular(input_ids)
    batch = input_ids if rectangular else _inputs.list_rows(input_ids, name)
    if rectangular or attention_mask is not None:
        padded = _inputs.read_padded(batch, name)
        if attention_mask is None:
            slots = np.arange(padded.size)
        else:
            slots = np.flatnonzero(_inputs.read_mask(attention_mask, padded.shape))
        return (padded.shape[0], padded.shape[1]), padded.reshape(-1)[slots], slots
    rows = [_inputs.read_row(row, name, number) for number, row in enumerate(batch)]
    lengths = np.array([len(row) for row in rows], dtype=np.int64)
    width = int(lengths.max(initial=0))
    padding_before = np.cumsum(width - lengths) - (width - lengths)
    ids = np.concatenate([np.zeros(0, dtype=np.int64), *rows])
    return (len(rows), width), ids, np.arange(len(ids)) + padding_before.repeat(lengths)


def _check_ids(
    model: Model, ids: _Integers, slots: _Integers, width: int, lengths: _Integers
) -> None:
    unknown = (ids < 0) | (ids >= model.vocabulary)
    if model.causal_lm.config.model_type == "gemma3":  # which embeds it as another id
        unknown &= ids != model.placeholder
    if unknown.any():
        token = unknown.argmax()
        row, column = divmod(slots[token], width)
        raise ValueError(
            f"input_ids: row {row} holds {ids[token]} at column {column}, but the model's "
            f"ids run from 0 to {model.vocabulary - 1}"
        )
    limit = model.longest_row()
    if limit is not None and lengths.max(initial=0) > limit:
        raise ValueError(
            f"input_ids: row {lengths.argmax()} has {lengths.max()} tokens, but the model has "
            f"only {limit} positions"
        )


def _read_loss_mask(
    mask: Any, shape: tuple[int, int], slots: _Integers, ragged: list[int] | None
) -> NDArray[np.bool_]:
    """One flag a token. `ragged` has the lengths of rows that the mask, too, may give unpadded."""
    try:
        if ragged and isinstance(mask, list | tuple):
            rows = [_inputs._as_numpy(row, "loss_mask:") for row in mask]
            if [row.shape for row in rows] == [(length,) for length in ragged]:
                flags = np.concatenate(rows)
                return _inputs.read_flags(flags, lambda token: slots[token] // shape[1])
        return _inputs.read_mask(mask, shape).reshape(-1)[slots].view(np.bool_)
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
