"""Reads a processor's other outputs than ids: as images that fold, or else as they are."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treefold.models._model import Model
from treefold.models._obstacle import Obstacle
from treefold.models.plan._families import PIXELS, TOKEN_TYPES, Family, family_of
from treefold.models.plan._images import Images, find_distinct, place

# A model takes these, but they do not describe a batch.
_NOT_MEDIA = {
    *("self", "args", "kwargs", "input_ids", "attention_mask", "position_ids", "inputs_embeds"),
    *("cache", "past_key_values", "use_cache", "cache_position"),
    *("labels", "logits_to_keep", "return_dict"),
}


@dataclass(frozen=True)
class Opaque:
    """Inputs that treefold cannot share out among rows, so that the batch runs as it was given."""

    inputs: dict[str, Any]
    obstacle: Obstacle


def check_keywords(model: Model, inputs: Mapping[str, Any]) -> None:
    """Models swallow unknown keywords, and would hide a misspelt argument."""
    taken: set[str] = set()
    if inputs and model.is_multimodal:
        modules = model.causal_lm, model.causal_lm.base_model
        taken = {name for m in modules for name in inspect.signature(type(m).forward).parameters}
        taken = {name for name in taken - _NOT_MEDIA if not name.startswith("output_")}
        taken.update(TOKEN_TYPES)
    for name in inputs:
        if name not in taken:
            raise TypeError(
                f"{name}: is neither an argument of treefold nor an image, video or audio input "
                f"of {model.name}"
            )


def read_media(
    model: Model,
    parts: Sequence[Mapping[str, Any]],
    shape: tuple[int, int],
    slots: Tensor,
    ids: Tensor,
    lengths: list[int],
) -> Images | Opaque | None:
    """Each of `parts` has the images of the next rows. One has the token types of all."""
    parts = [{name: x for name, x in part.items() if x is not None} for part in parts]
    inputs = {name: x for part in parts for name, x in part.items()}
    family = family_of(model) if inputs else None
    known = {*TOKEN_TYPES, *family.names} if family else set()
    if isinstance(marks := inputs.get("mm_token_type_ids"), Tensor) and not (family or marks.any()):
        known.add("mm_token_type_ids")  # which says that all is text
    if others := sorted(inputs.keys() - known):
        return _opaque(inputs, f"treefold does not fold its {', '.join(others)}")
    if family is None or PIXELS not in inputs:
        return None

    for name, x in (item for part in parts for item in part.items()):
        if not isinstance(x, Tensor):
            raise TypeError(
                f"{name}: must be a tensor, not {type(x).__name__}; call the processor with "
                'return_tensors="pt"'
            )
        if x.requires_grad and torch.is_grad_enabled():
            return _opaque(inputs, f"each row's {name} needs a gradient of its own")
    images = [image for part in parts if PIXELS in part for image in family.split(part)]
    types = inputs.get(family.types or "")
    if types is not None and types.shape != shape:
        raise ValueError(
            f"{family.types}: must have the shape of input_ids, {list(shape)}, not "
            f"{list(types.shape)}; extend it with zeros over the responses"
        )
    placed = place(family, ids, lengths, *find_distinct(images), typed=types is not None)
    if types is not None and (types.cpu().flatten()[slots] != (placed.features[:-1] >= 0)).any():
        return _opaque(inputs, f"its {family.types} are not 1 at just the image placeholders")
    return placed if images else None


def no_images(family: Family, ids: Tensor, lengths: list[int]) -> Images:
    """For a rank that has none, and must run the tower because another has."""
    return place(family, ids, lengths, [], [], typed=False)


def _opaque(inputs: dict[str, Any], cause: str) -> Opaque:
    return Opaque(inputs, Obstacle(f"{cause}, so the whole batch is one call of the model"))
