"""Images that reach a call as features: `generate` encodes them first in Transformers 5.27."""

from typing import Any

import torch
from torch import Tensor

from treefold.models.calls._arguments import refuse
from treefold.models.plan import Image, find_distinct

ENCODED = "mm_encoder_outputs"


class Encoded:
    """Raises `CannotFold`.

    Attributes:
        keys: [B, L]; at each placeholder, a number that equal images share.
    """

    def __init__(self, outputs: dict[str, Any], is_placeholder: Tensor) -> None:
        if outputs.keys() != {"image"}:
            refuse(f"a call's {ENCODED} hold more than images")
        self._kind, last = type(outputs["image"]), outputs["image"].pooler_output
        self._layers = [last, *(outputs["image"].get("deepstack_features") or ())]
        if torch.is_grad_enabled() and last[0].requires_grad:
            refuse(f"each row's {ENCODED} need a gradient of their own")
        sizes, rows = torch.tensor([len(x) for x in last]), is_placeholder.nonzero()[:, 0]
        ends = sizes.cumsum(0)
        if ends[-1] != len(rows) or not rows[ends - 1].repeat_interleave(sizes).equal(rows):
            refuse(f"a call's {ENCODED} do not match the placeholders of its rows")
        self._rows = rows[ends - 1]

        _, numbers = find_distinct(
            [
                Image({str(depth): x for depth, x in enumerate(layers)}, len(layers[0]))
                for layers in zip(*self._layers, strict=True)
            ]
        )
        keys = torch.tensor(numbers).repeat_interleave(sizes)
        self.keys = keys.new_zeros(is_placeholder.shape).masked_scatter(is_placeholder, keys)

    def of_rows(self, rows: Tensor) -> dict[str, Any]:
        """For the rows with these ascending numbers."""
        kept = torch.isin(self._rows, rows).nonzero()[:, 0].tolist()
        last, *inner = (
            x[kept] if isinstance(x, Tensor) else [x[n] for n in kept] for x in self._layers
        )
        others = {"deepstack_features": inner} if inner else {}
        return {"image": self._kind(pooler_output=last, **others)}
