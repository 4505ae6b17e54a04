from __future__ import annotations

from typing import overload

import torch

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
    rectangular = _inputs.is_rectangular(input_ids)
    is_padded = rectangular or attention_mask is not None
    name = "input_ids" if is_padded else "sequences"
    batch = input_ids if rectangular else _inputs.list_rows(input_ids, name)
    device = _inputs.device_of([batch] if rectangular else batch, name)

    if is_padded:
        padded = _inputs.read_padded(batch, name)
        mask = None if attention_mask is None else _inputs.read_mask(attention_mask, padded.shape)
        ids, positions, table, *paths = _core.pack_padded(padded, mask, name)
    else:
        rows = [_inputs.read_row(row, name, number) for number, row in enumerate(batch)]
        ids, positions, table, *paths = _core.pack_rows(rows, name)

    # Rollouts are often packed under inference mode and trained on afterwards.
    with torch.inference_mode(False):
        forest = Forest(torch.from_numpy(table), "cpu")
        return Packed(torch.from_numpy(ids), torch.from_numpy(positions), forest, *paths).to(device)
