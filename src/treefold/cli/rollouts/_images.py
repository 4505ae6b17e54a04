"""Images, as far as a file shows them: where each stands, and which are the same.

An image goes into the text as a mark, which passes through any chat template. The mark holds the
image's source: its name, or its bytes as a data URL.
"""

import base64
import re
from typing import Any
from urllib.parse import quote, unquote

IMAGE_PARTS = ("image", "image_url", "input_image")
MARK = re.compile("\ufdd0([!-~]*)\ufdd1")  # Unicode keeps these two for a program's own use

_UNNAMED = "<image>"
_PLACEHOLDER = re.compile(
    r"<\|?image(?:_\d+)?\|?>|<start_of_image>|<img></img>|(?:\[IMG\])+"
    r"|(?:<\|vision_start\|>)?(?:<\|image_pad\|>)+(?:<\|vision_end\|>)?"
)


def mark_of_part(part: dict[str, Any]) -> str:
    """A part with nothing but its type takes its image from the row's column."""
    keys = ("image", "image_url", "url", "path", "base64", "source", "file_id")
    image = next((part[key] for key in keys if part.get(key)), None)
    return _UNNAMED if image is None else _mark(image)


def place_images(texts: list[str], images: Any, default: int) -> list[str]:
    """Puts a row's images at its placeholders or, if it has none, before `texts[default]`."""
    listed = images if isinstance(images, list) else [images]
    marks = [_mark(image) for image in listed if image not in (None, {})]  # as Parquet has none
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


def sources_in(text: str) -> list[str]:
    return list(map(unquote, MARK.findall(text)))


def _mark(image: Any) -> str:
    if isinstance(image, dict):  # as the datasets library, veRL and OpenAI wrap one
        keys = ("bytes", "url", "image", "path")
        image = next((image[key] for key in keys if image.get(key)), image)
    if isinstance(image, bytes):
        image = f"data:image/*;base64,{base64.b64encode(image).decode()}"
    return f"\ufdd0{quote(str(image), safe='/:;,+=*')}\ufdd1"
