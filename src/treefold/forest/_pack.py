from __future__ import annotations

from typing import overload

import numpy as np
import torch
from numpy.typing import NDArray

from treefold import _core
from treefold.forest import _inputs
from treefold.forest._forest import Forest
from treefold.forest._packed import Packed


@overload
def pack(sequences: _inputs.Batch, /) -> Packed: ...
@overload
def pack(input_ids: _inputs.Batch, attention_mask: _inputs.Batch | None = None) -> Packed: ...
def pack(input_ids: _inputs.Batch, attention_mask: _inputs.Batch | None = None) -> Packed:
    """Finds every prefix that sequences share, and stores it once.

    Args:
        sequences: lists, arrays or 1-D tensors of ids, of any lengths. Or, in their place:
        input_ids: [B, L], a padded batch.
        attention_mask: [B, L]; 1 at tokens and 0 at padding, wherever that is.

    Returns:
        The packed tokens and their forest, on the device of the ids.
    """
    if attention_mask is None and not _inputs.is_rectangular(input_ids):
        (ids, positions, table, *paths), device = _pack_rows(input_ids)
    else:
        (ids, positions, table, *paths), device = _pack_padded(input_ids, attention_mask)

    # Rollouts are often packed under inference mode and trained on afterwards.
    with torch.inference_mode(False):
        forest = Forest(torch.from_numpy(table), "cpu")
        return Packed(torch.from_numpy(ids), torch.from_numpy(positions), forest, *paths).to(device)


def _pack_rows(sequences: object) -> tuple[_core._Packing, torch.device]:
    rows = _inputs.list_rows(sequences, "sequences")
    all_on_cpu = True

    def read_other(row: object, number: int) -> NDArray[np.int64]:
        nonlocal all_on_cpu
        all_on_cpu &= not isinstance(row, torch.Tensor) or row.is_cpu
        return _inputs.read_row(row, "sequences", number)

    packing = _core.pack_rows(rows, read_other, "sequences")
    return packing, torch.device("cpu") if all_on_cpu else _inputs.device_of(rows, "sequences")


def _pack_padded(input_ids: object, attention_mask: object) -> tuple[_core._Packing, torch.device]:
    if _inputs.is_rectangular(input_ids):
        device = _inputs.device_of([input_ids], "input_ids")
    else:
        input_ids = _inputs.list_rows(input_ids, "input_ids")
        device = _inputs.device_of(input_ids, "input_ids")
    ids = _inputs.read_padded(input_ids, "input_ids")
    mask = None if attention_mask is None else _inputs.read_mask(attention_mask, ids.shape)
    return _core.pack_padded(ids, mask, "input_ids"), device
