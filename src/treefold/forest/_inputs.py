"""Checks ids and masks as users hold them, and turns them into the arrays that C++ reads."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

Array: TypeAlias = torch.Tensor | NDArray[Any]
Batch: TypeAlias = Array | Iterable[Array | Sequence[int]]

_MAX_ID = 2**63 - 1


def is_rectangular(batch: object) -> bool:
    """Whether `batch` is one array of numbers, and not a collection of rows."""
    if isinstance(batch, torch.Tensor):
        return not batch.is_nested
    return isinstance(batch, np.ndarray) and batch.dtype != object


def list_rows(batch: Any, name: str) -> list[Any]:
    if not _is_ordered(batch):
        raise TypeError(f"{name}: must be a list of rows or a 2-D tensor, not {_kind(batch)}")
    return list(batch)


def device_of(rows: Iterable[object], name: str) -> torch.device:
    devices = {row.device for row in rows if isinstance(row, torch.Tensor)}
    if len(devices) > 1:
        raise ValueError(f"{name}: rows lie on {' and '.join(sorted(map(str, devices)))}")
    return devices.pop() if devices else torch.device("cpu")


def read_row(row: Any, name: str, number: int) -> NDArray[np.int64]:
    """One sequence's ids. C++ looks for negative ones, as padding may be negative."""
    where = f"{name}: row {number}"
    if is_rectangular(row):
        if row.ndim == 1:
            return _as_int64(row, where)
        raise ValueError(f"{where} must be a sequence of ids, but has shape {list(row.shape)}")
    if not _is_ordered(row):
        raise TypeError(f"{where} must be a sequence of ids, not {_kind(row)}")
    items = list(row)
    if set(map(type, items)) <= {int}:  # NumPy would take True for 1, and 1.5 too
        with contextlib.suppress(OverflowError):
            return np.array(items, dtype=np.int64)
    return np.array([_as_id(item, where) for item in items], dtype=np.int64)


def read_padded(batch: Any, name: str) -> NDArray[np.int64]:
    """The ids of a batch whose rows are equally long."""
    if is_rectangular(batch):
        if batch.ndim != 2:
            raise ValueError(f"{name}: must have shape [rows, length], not {list(batch.shape)}")
        return _as_int64(batch, f"{name}:")
    rows = [read_row(row, name, number) for number, row in enumerate(batch)]
    for number, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"{name}: row {number} has {len(row)} ids and row 0 has {len(rows[0])}, "
                "but a batch with an attention_mask must be padded to one length"
            )
    return np.stack(rows) if rows else np.empty((0, 0), dtype=np.int64)


def read_mask(attention_mask: Any, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """The mask as bytes, 1 at each token."""
    if isinstance(attention_mask, list | tuple):
        attention_mask = [_as_numpy(row, "attention_mask:") for row in attention_mask]
        if any(row.shape != shape[1:] for row in attention_mask):
            raise ValueError(f"attention_mask: must have the shape of input_ids, {list(shape)}")
        attention_mask = np.array(attention_mask).reshape(len(attention_mask), shape[1])
    elif not is_rectangular(attention_mask):
        raise TypeError(f"attention_mask: must be a 2-D tensor, not {_kind(attention_mask)}")
    mask = _as_numpy(attention_mask, "attention_mask:")
    if mask.shape != shape:
        raise ValueError(
            f"attention_mask: must have the shape of input_ids, {list(shape)}, "
            f"not {list(mask.shape)}"
        )
    return read_flags(mask, lambda slot: slot // shape[1]).view(np.uint8)


def read_flags(mask: NDArray[Any], row_of: Callable[[int], int]) -> NDArray[np.bool_]:
    """Checks a mask's values. `row_of` gives the row of an index into the flattened mask."""
    if mask.dtype.kind not in "biuf":
        raise TypeError(f"attention_mask: must hold 0 and 1, not {mask.dtype}")
    keep: NDArray[np.bool_] = np.equal(mask, mask.dtype.type(1), order="C")
    if np.count_nonzero(keep) != np.count_nonzero(mask):
        at = int(np.argmax(~keep & (mask != 0)))
        raise ValueError(f"attention_mask: row {row_of(at)} holds {mask.flat[at]}, not 0 or 1")
    return keep


def read_count(count: Any, name: str) -> int:
    if isinstance(count, bool) or not isinstance(count, Integral):
        raise TypeError(f"{name}: must be an integer, not {type(count).__name__}")
    if int(count) < 1:
        raise ValueError(f"{name}: must be at least 1, not {count}")
    return int(count)


def check_flags(**flags: Any) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name}: must be True or False, not {type(flag).__name__}")


def _as_numpy(array: Any, where: str) -> NDArray[Any]:
    try:
        if not isinstance(array, torch.Tensor):
            return np.asarray(array)
        # NumPy has no bf16.
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
    except (TypeError, ValueError, RuntimeError) as error:  # a meta or sparse tensor, say
        raise TypeError(f"{where} cannot be read: {error}") from None


def _as_int64(array: Array, where: str) -> NDArray[np.int64]:
    ids = _as_numpy(array, where)
    # torch.tensor([]) is float32, and still an empty row.
    if ids.dtype != np.int64 and ids.size > 0:
        if ids.dtype.kind not in "iu":
            raise TypeError(f"{where} must hold integers, not {array.dtype}")
        if not np.can_cast(ids.dtype, np.int64) and int(ids.max()) > _MAX_ID:
            *row, _ = np.unravel_index(ids.argmax(), ids.shape)
            _as_id(ids.max(), f"{where} row {row[0]}" if row else where)
    return np.ascontiguousarray(ids, dtype=np.int64)


def _as_id(item: Any, where: str) -> int:
    value = item.tolist() if isinstance(item, torch.Tensor | np.generic | np.ndarray) else item
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{where} holds {reprlib.repr(value)}, which is not an integer")
    if abs(value) > _MAX_ID:
        raise ValueError(f"{where} holds an id that does not fit in int64")
    return value


def _is_ordered(items: object) -> bool:
    return isinstance(items, Iterable) and not isinstance(items, str | Mapping | Set)


def _kind(value: object) -> str:
    return type(value).__name__
