"""The tokens of a batch's images: those that the model's processor gives, or else stand-ins."""

import hashlib
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from treefold._errors import UserError, summary
from treefold.cli._hub import loading
from treefold.cli._terminal import Status, counted
from treefold.cli.rollouts._images import sources_in
from treefold.cli.rollouts._source import Reading
from treefold.cli.rollouts._tokenizers import Ids


@dataclass(frozen=True)
class Image:
    ids: Ids  # image number n has -1 - n at its placeholders, between any tokens that frame them
    placeholders: int
    inputs: dict[str, Any] = field(default_factory=dict)  # the processor's, such as its pixels


@dataclass
class Images:
    note: str | None = None
    placeholder: int | None = None  # the model's id; None for stand-ins
    distinct: list[Image] = field(default_factory=list)
    by_source: dict[str, Image] = field(default_factory=dict)

    def among(self, ids: Ids) -> list[Image]:
        """In order. No fork or end falls inside an image, so a stretch has only whole ones."""
        numbers, found, at = -1 - ids[ids < 0], [], 0
        while at < len(numbers):
            found.append(self.distinct[numbers[at]])
            at += found[-1].placeholders
        return found


def count_images(
    reading: Reading, name: str | None, size: int | None, status: Status, *, pixels: bool
) -> Images:
    """With `name`'s processor, unless a `size` is given. `pixels`: keep all, not just the first."""
    texts = dict.fromkeys(text for rollout in reading.rollouts for text in rollout.texts())
    sources = list(dict.fromkeys(source for text in texts for source in sources_in(text)))
    if not sources:
        return Images()
    advice = ""
    if size is None:
        advice = " For the true number, give a vision model or --image-tokens."
    if size is None and name:
        try:
            return _processed(sources, reading, name, status, pixels)
        except UserError as error:
            advice = f" Give the true number with --image-tokens, since treefold {error}"
    size = size or 1
    distinct = [Image(np.full(size, -1 - n, np.int32), size) for n in range(len(sources))]
    note = (
        f"{counted(len(sources), 'distinct image')}, told apart by name or bytes. Each counts as "
        f"{counted(size, 'token')}.{advice}"
    )
    return Images(note, None, distinct, dict(zip(sources, distinct, strict=True)))


def _processed(
    sources: list[str], reading: Reading, name: str, status: Status, pixels: bool
) -> Images:
    with loading("an image processor", name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if getattr(config, "image_token_id", None) is None:
            raise ValueError("the model takes no images")
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    # Qwen's chat template writes these two, where other families' processors do.
    opening, closing = (
        [token] if (token := getattr(config, f"vision_{end}_token_id", None)) else []
        for end in ("start", "end")
    )
    images = Images(placeholder=config.image_token_id)
    by_pixels: dict[object, Image] = {}
    for source in status.track("Processing images", sources):
        try:
            picture = transformers.image_utils.load_image(_located(source, reading))
            key = picture.size, hashlib.sha256(picture.tobytes()).digest()
            if key not in by_pixels:
                inputs = processor(
                    text=[str(processor.image_token)],
                    images=[[picture]],
                    add_special_tokens=False,
                    return_tensors="pt",
                )
                ids = np.array([*opening, *inputs.pop("input_ids")[0].tolist(), *closing], np.int32)
                inputs.pop("attention_mask", None)
                is_placeholder = ids == images.placeholder
                if not is_placeholder.any():
                    raise ValueError("the processor gives it no placeholder")
                ids[is_placeholder] = -1 - len(by_pixels)
                kept = dict(inputs) if pixels or not by_pixels else {}
                by_pixels[key] = Image(ids, int(is_placeholder.sum()), kept)
        except Exception as error:  # each file format and each processor has its own types
            raise UserError(f"cannot read the image {source[:80]!r}: {summary(error)}") from error
        images.by_source[source] = by_pixels[key]
    images.distinct = list(by_pixels.values())
    tokens = sum(len(image.ids) for image in images.distinct)
    images.note = (
        f"{counted(len(by_pixels), 'distinct image')}, told apart by pixels. The model's "
        f"processor makes {counted(tokens, 'token')} of them."
    )
    return images


def _located(source: str, reading: Reading) -> str:
    """Transformers would download a URL, so it gets only data or the path of a file."""
    if source.startswith("data:image/"):
        return source
    for folder in (reading.folder, ""):
        if os.path.isfile(path := os.path.join(folder, source.removeprefix("file://"))):
            return os.path.abspath(path)
    raise ValueError("no such file" + "; nothing is downloaded" * source.startswith("http"))
