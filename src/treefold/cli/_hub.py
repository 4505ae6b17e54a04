"""Loading through Transformers, with its failures as one message."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treefold._errors import UserError, summary


def has_weights(name: str | None) -> bool:
    return name is not None and not Path(name).is_file()


def model_class(config: Any, *, with_images: bool) -> Any:
    """Transformers' class for a causal language model of this config, or None."""
    import transformers

    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if takes_images and (with_images or not is_causal):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM if is_causal else None


@contextlib.contextmanager
def loading(what: str, name: str) -> Iterator[Any]:
    """Yields the `transformers` module."""
    looks_local = name.startswith((".", "/", "~")) or name.endswith(".json") or name.count("/") > 1
    if looks_local and not Path(name).exists():
        raise UserError(f"cannot load {what} from {name}: no such file or folder")
    import transformers  # takes seconds, and `inspect` on bytes does without it

    # Its progress bars would be drawn over ours.
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield transformers
    except Exception as error:  # the hub, the file formats and each model have their own types
        raise UserError(f"cannot load {what} from {name}: {summary(error)}") from error
