"""A call that fills the caller's cache, as the first of `generate` does.

Each distinct row runs once through the model's own code, and the cache then repeats it. So every
kind of layer keeps its state as it always does.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from treefold.models.calls._arguments import Arguments, refuse
from treefold.models.calls._backbone import Backbone
from treefold.models.calls._encoded import ENCODED, Encoded
from treefold.models.calls._spread import Spread
from treefold.models.plan import TOKEN_TYPES, Rows, family_of


@dataclass(frozen=True)
class Prefill:
    arguments: Arguments
    cache: Any
    rows: Rows
    encoded: Encoded | None
    distinct: Tensor  # the numbers of the rows that run
    same_as: Tensor  # for each row, an index into those

    @property
    def is_worth_folding(self) -> bool:
        return len(self.distinct) < len(self.same_as)

    @property
    def computed_tokens(self) -> int:
        return int(self.rows.lengths_of(self.distinct).sum())

    def run(self, model: Backbone, forward: Callable[..., Any], given: dict[str, Any]) -> Any:
        arguments, images, own = self.arguments, self.rows.images, {}
        for name in "input_ids", "attention_mask", *TOKEN_TYPES:
            if (x := given.get(name)) is not None:
                own[name] = x[self.distinct.to(x.device)]
        if arguments.positions is not None:
            own["position_ids"] = arguments.positions[..., self.distinct, :].to(model.device)
        if images is not None:
            order = images.in_order(self.rows.tokens_of(self.distinct))
            own |= images.family.join([images.distinct[n] for n in order], model.device)
        if self.encoded is not None:
            own[ENCODED] = self.encoded.of_rows(self.distinct)

        backbone: Any = model.outermost
        deltas = getattr(backbone, "rope_deltas", None)  # Qwen's, one a row, noted for decoding
        outputs = forward(**given | own | {"return_dict": True})
        same_as = self.same_as.to(model.device)
        self.cache.reorder_cache(same_as)
        if getattr(backbone, "rope_deltas", None) is not deltas:
            outputs["rope_deltas"] = backbone.rope_deltas = backbone.rope_deltas[same_as]

        ids = arguments.ids[self.distinct]
        spread = Spread(model, ids, torch.arange(ids.numel()).view_as(ids)[self.same_as])
        return spread.outputs(outputs, count_images(self.rows))


def read_prefill(model: Backbone, arguments: Arguments, cache: Any) -> Prefill:
    """Raises `CannotFold`."""
    from transformers import DynamicCache

    if type(cache) is not DynamicCache or any(map(_has_a_size, cache.layers)):
        refuse(f"a call fills a {type(cache).__name__}", "pass a new DynamicCache, or none")
    if arguments.boundaries:
        refuse("a call fills a cache from a padding-free batch")
    real, media, encoded = arguments.real, dict(arguments.media), None
    if media.keys() - TOKEN_TYPES == {ENCODED} and family_of(model):
        encoded = Encoded(media.pop(ENCODED), arguments.ids.eq(model.placeholder or -1))
        arguments = replace(arguments, media=media)
    rows = arguments.rows(model, real.flatten().nonzero()[:, 0], real.sum(1).tolist())
    columns = [arguments.ids.long().masked_scatter(real, torch.cat(rows.keys())), real]
    if encoded is not None:
        columns.append(encoded.keys)
    if arguments.positions is not None:
        columns += arguments.positions.reshape(-1, *real.shape)
    columns += [arguments.media[name].cpu() for name in TOKEN_TYPES if name in arguments.media]

    contents = [row.tobytes() for row in torch.cat(columns, 1).numpy()]
    first = {content: row for row, content in reversed(list(enumerate(contents)))}
    distinct, same_as = torch.tensor([first[x] for x in contents]).unique(return_inverse=True)
    return Prefill(arguments, cache, rows, encoded, distinct, same_as)


def count_images(rows: Rows) -> int:
    return len(rows.images.in_order(torch.arange(len(rows.ids)))) if rows.images else 0


def _has_a_size(layer: Any) -> bool:
    return getattr(layer, "device", None) is not None
