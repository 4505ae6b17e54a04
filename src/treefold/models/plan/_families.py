"""How each family of vision-language models lays out its images."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treefold.models._model import Model
from treefold.models._undo import Change, restoring

PIXELS = "pixel_values"
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # 1 at an image's placeholders


class Image(NamedTuple):
    """What a tower encodes apart from all else: a picture, or one tile of it."""

    inputs: dict[str, Tensor]  # by keyword; those of several images join along the first axis
    tokens: int  # its placeholders


class Family(ABC):
    names: tuple[str, ...] = (PIXELS,)  # the keywords that describe images
    types: str | None = None  # the keyword of token types, if the model reads any
    two_way = False  # whether an image's tokens see one another both ways, given token types
    two_way_in_windows_only = False
    longest_span: int | None = None  # that folds

    def __init__(self, model: Model) -> None:
        self.base: Any = model.causal_lm.model
        self.config = model.causal_lm.config
        self.vision = self.config.vision_config

    @abstractmethod
    def split(self, inputs: Mapping[str, Tensor]) -> list[Image]:
        """A processor's images, in the order of their placeholders."""

    @abstractmethod
    def example(self, generator: torch.Generator) -> dict[str, Tensor]:
        """One small image of noise, as a processor would give it."""

    def join(self, images: Sequence[Image], device: torch.device) -> dict[str, Tensor]:
        return {
            name: torch.cat([image.inputs[name] for image in images]).to(device)
            for name in images[0].inputs
        }

    def encoder(self) -> tuple[object, str]:
        """The method that turns pixels into a `pooler_output` of features, with its owner."""
        return self.base, "get_image_features"

    def announce(self, inputs: dict[str, Tensor], tokens: int) -> dict[str, Tensor]:
        """What the model gets, where its encoder gets `inputs` and returns `tokens` features."""
        return inputs

    def encode(self, own: Any, inputs: dict[str, Tensor], *args: Any, **keywords: Any) -> Any:
        """Calls the encoder on `inputs`. The other arguments are those that the model gave it."""
        return own(*args, **keywords)

    def positions(self, ids: Tensor, images: Sequence[Image], typed: bool) -> Tensor | None:
        """Of one row, [axes, tokens]; None where a token's position is its depth."""
        return None


class _Tiles(Family):
    """`pixel_values` is [images, channels, height, width]."""

    @abstractmethod
    def tokens(self, patches: int) -> int: ...

    def split(self, inputs: Mapping[str, Tensor]) -> list[Image]:
        pixels = _read(inputs, PIXELS, "images", "channels", "height", "width")
        return [self._image({PIXELS: x[None]}) for x in pixels]

    def example(self, generator: torch.Generator) -> dict[str, Tensor]:
        sides = _pair(self.vision.image_size)
        return {PIXELS: torch.rand(1, self.vision.num_channels, *sides, generator=generator)}

    def _image(self, inputs: dict[str, Tensor]) -> Image:
        (height, width), patch = inputs[PIXELS].shape[-2:], _pair(self.vision.patch_size)
        return Image(inputs, self.tokens((height // patch[0]) * (width // patch[1])))


class _Llava(_Tiles):
    def tokens(self, patches: int) -> int:
        has_class_token = self.vision.model_type == "clip_vision_model"
        drops_first = self.config.vision_feature_select_strategy == "default"
        return patches + int(has_class_token) - int(drops_first)


class _InternVL(_Tiles):
    def tokens(self, patches: int) -> int:
        return round(patches * float(self.config.downsample_ratio) ** 2)


class _TwoWay(Family):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.two_way = "flash" not in str(model.config._attn_implementation)  # which takes no mask
        # Transformers 5.10, which veRL pins, lacks this. There an image's tokens see all of it,
        # even past the window, and in all layers of Gemma 4 too.
        kind = self.config.model_type
        home = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
        if not hasattr(home, "create_masks_for_vision_model"):
            self.longest_span = model.config.sliding_window


class _Gemma3(_Tiles, _TwoWay):
    types = "token_type_ids"

    def tokens(self, patches: int) -> int:
        return int(self.config.mm_tokens_per_image)


class _Idefics3(_Tiles):
    """Each row's tiles are padded to one number with tiles of zeros, which the model skips."""

    names = PIXELS, "pixel_attention_mask"

    def tokens(self, patches: int) -> int:
        return patches // int(self.config.scale_factor) ** 2

    def split(self, inputs: Mapping[str, Tensor]) -> list[Image]:
        pixels = _read(inputs, PIXELS, "rows", "tiles", "channels", "height", "width")
        rows, tiles, _, height, width = pixels.shape
        masks = pixels.new_ones((), dtype=torch.bool).expand(rows, tiles, height, width)
        if self.names[1] in inputs:
            masks = _read(inputs, self.names[1], *masks.shape).bool()
        return [
            self._image({PIXELS: pixels[row, tile][None], self.names[1]: masks[row, tile][None]})
            for row, tile in pixels.flatten(2).any(2).nonzero().tolist()
        ]

    def example(self, generator: torch.Generator) -> dict[str, Tensor]:
        side = 2 * self.vision.patch_size * self.config.scale_factor
        return {PIXELS: torch.rand(1, 1, self.vision.num_channels, side, side, generator=generator)}

    def join(self, images: Sequence[Image], device: torch.device) -> dict[str, Tensor]:
        return {name: x[None] for name, x in super().join(images, device).items()}


class _Gemma4(_TwoWay):
    """Each image's patches are padded to one number, with patches at position -1."""

    names = PIXELS, "image_position_ids"
    types = "mm_token_type_ids"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.two_way &= model.config.use_bidirectional_attention == "vision"
        self.two_way_in_windows_only = self.longest_span is None

    def split(self, inputs: Mapping[str, Tensor]) -> list[Image]:
        pixels = _read(inputs, PIXELS, "images", "patches", "values")
        places = _read(inputs, self.names[1], *pixels.shape[:2], 2)
        counts = (places != -1).all(2).sum(1) // self.vision.pooling_kernel_size**2
        return [
            Image({PIXELS: x[None], self.names[1]: at[None]}, count)
            for x, at, count in zip(pixels, places, counts.tolist(), strict=True)
        ]

    def example(self, generator: torch.Generator) -> dict[str, Tensor]:
        side = torch.arange(2 * self.vision.pooling_kernel_size)
        pixels = torch.rand(1, len(side) ** 2, 3 * self.vision.patch_size**2, generator=generator)
        return {PIXELS: pixels, self.names[1]: torch.cartesian_prod(side, side)[None]}


class _Qwen(Family):
    """`pixel_values` has the patches of all images as its rows, and positions have three axes."""

    names = PIXELS, "image_grid_thw"
    types = "mm_token_type_ids"

    def split(self, inputs: Mapping[str, Tensor]) -> list[Image]:
        pixels = _read(inputs, PIXELS, "patches", "values")
        grids = _read(inputs, self.names[1], "images", 3).cpu()
        sizes, merge = grids.prod(1).tolist(), self.vision.spatial_merge_size
        if sum(sizes) != len(pixels) or (grids < 1).any() or (grids[:, 1:] % merge).any():
            raise ValueError(
                f"image_grid_thw: must describe the {len(pixels)} patches of pixel_values, in "
                f"grids whose sides are multiples of {merge}, but describes {sum(sizes)}"
            )
        return [
            Image({PIXELS: x, self.names[1]: grid[None]}, len(x) // merge**2)
            for x, grid in zip(pixels.split(sizes), grids, strict=True)
        ]

    def example(self, generator: torch.Generator) -> dict[str, Tensor]:
        vision, merge = self.vision, self.vision.spatial_merge_size
        values = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        pixels = torch.rand(6 * merge**2, values, generator=generator)
        return {PIXELS: pixels, self.names[1]: torch.tensor([[1, 2 * merge, 3 * merge]])}

    def encoder(self) -> tuple[object, str]:
        return self.base.visual, "forward"  # veRL's own forward skips get_image_features

    def announce(self, inputs: dict[str, Tensor], tokens: int) -> dict[str, Tensor]:
        """The model splits the tower's result by the grids, so it hears of one image."""
        merge = self.vision.spatial_merge_size
        return inputs | {self.names[1]: torch.tensor([[1, merge, merge * tokens]])}

    def encode(self, own: Any, inputs: dict[str, Tensor], *args: Any, **keywords: Any) -> Any:
        return own(*args, **keywords | {"grid_thw": inputs[self.names[1]]})

    @restoring
    def positions(self, ids: Tensor, images: Sequence[Image], typed: bool) -> Tensor:
        """With the depth as a first axis. The model's own method finds the other three."""
        depth, found = torch.arange(len(ids))[None], None
        deltas = self.base.rope_deltas  # which the method sets, for a generation that follows
        if images:
            with Change(lambda: None, lambda: setattr(self.base, "rope_deltas", deltas)):
                found = self.base.compute_3d_position_ids(
                    input_ids=ids[None],
                    image_grid_thw=torch.cat([image.inputs[self.names[1]] for image in images]),
                    mm_token_type_ids=(ids == self.config.image_token_id)[None] if typed else None,
                    **dict.fromkeys(("inputs_embeds", "video_grid_thw"), None),
                    **dict.fromkeys(("attention_mask", "past_key_values"), None),
                )
        return depth.expand(4, -1) if found is None else torch.cat([depth, found[:, 0]])


_FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), _Qwen),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _Qwen),
    **dict.fromkeys(("idefics3", "smolvlm"), _Idefics3),
    **{"llava": _Llava, "internvl": _InternVL, "gemma3": _Gemma3, "gemma4": _Gemma4},
}


def family_of(model: Model) -> Family | None:
    config = model.causal_lm.config
    kind, vision = _FAMILIES.get(config.model_type), getattr(config, "vision_config", None)
    if kind is None or vision is None or not hasattr(model.causal_lm, "model"):
        return None
    if kind is _Llava and vision.model_type not in ("clip_vision_model", "siglip_vision_model"):
        return None
    return kind(model)


def example_image(family: Family, seed: int) -> Image:
    return family.split(family.example(torch.Generator().manual_seed(seed)))[0]


def _read(inputs: Mapping[str, Tensor], name: str, *axes: int | str) -> Tensor:
    """An axis has a given size, or a name and any size."""
    if name not in inputs:
        raise ValueError(f"{name}: must come with pixel_values, as the processor gives it")
    x = inputs[name]
    sizes = zip(x.shape, axes, strict=False)
    if x.ndim != len(axes) or any(isinstance(axis, int) and size != axis for size, axis in sizes):
        raise ValueError(
            f"{name}: must have shape [{', '.join(map(str, axes))}], not {list(x.shape)}"
        )
    return x


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])
