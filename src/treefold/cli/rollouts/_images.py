"""Images, as far as a file shows them: where each stands, and which are the same.

An image goes into the text as a mark that holds its digest, which passes through any chat template.
No image is opened or fetched.
"""

import hashlib
import json
import re
from typing import Any

IMAGE_PARTS = ("image", "image_url", "input_image")
MARK = re.compile("\ufdd0([0-9a-f]{32})\ufdd1")  # Unicode keeps these two for a program's own use

_UNNAMED = "<image>"
_PLACEHOLDER = re.compile(
    r"<\|?image(?:_\d+)?\|?>|<start_of_image>|<img></img>|(?:<\|image_pad\|>)+|(?:\[IMG\])+"
)


def mark_of_part(part: dict[str, Any]) -> str:
    """A part with nothing but its type takes its image from the row's column."""
    keys = ("image", "image_url", "url", "path", "base64", "source", "file_id")
    image = next((part[key] for key in keys if part.get(key)), None)
    return _UNNAMED if image is None else _mark(image)


def place_images(texts: list[str], images: Any, default: int) -> list[str]:
    """Puts a row's images at its placeholders or, if it has none, before `texts[default]`."""
    marks = [_mark(image) for image in (images if isinstance(images, list) else [images])]
    places = sum(len(_PLACEHOLDER.findall(text)) for text in texts)
    if not places:
        return [*texts[:default], "".join(marks) + texts[default], *texts[default + 1 :]]
    if places != len(marks):
        raise ValueError(
            f"the numbers of images ({len(marks)}) and of placeholders such as <image> ({places}) "
            "differ. To count the text alone, leave the images out with --ignore-column."
        )
    waiting = iter(marks)
    return [_PLACEHOLDER.sub(lambda _: next(waiting), text) for text in texts]


def has_placeholder(text: str) -> bool:
    return _PLACEHOLDER.search(text) is not None


def _mark(image: Any) -> str:
    if isinstance(image, dict):  # as the datasets library, veRL and OpenAI wrap one
        keys = ("bytes", "url", "image", "path")
        image = next((image[key] for key in keys if image.get(key)), image)
    data = image if isinstance(image, bytes) else json.dumps(image, default=repr).encode()
    return f"\ufdd0{hashlib.sha256(data).hexdigest()[:32]}\ufdd1"
