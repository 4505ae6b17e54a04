"""Text to ids and back, by bytes or by a Transformers tokenizer."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treefold.cli._hub import loading

Ids = NDArray[np.int32]


class Bytes:
    name = "bytes"
    size = 256
    chat_tokenizer: Any = None

    def encode(self, text: str, *, first: bool, special: bool) -> Ids:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")


class Pretrained:
    def __init__(self, name: str) -> None:
        with loading("a tokenizer", name) as transformers:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
            # From a model's folder without tokenizer files, Transformers builds an empty one.
            if not set(self._ids("some text")) - set(self._tokenizer.all_special_ids):
                raise ValueError("it has no vocabulary. Name another with --tokenizer.")
        self.name = name
        self.size = len(self._tokenizer)
        self.chat_tokenizer: Any = self._tokenizer if self._tokenizer.chat_template else None
        # SentencePiece puts a space before a text. A line break in front takes that space.
        adds_space = self._ids("\na") != self._ids("\n") + self._ids("a")
        self._lead = "\n" if adds_space else ""
        self._lead_ids = self._ids(self._lead)
        self.encode = functools.lru_cache(maxsize=256)(self._encode)  # prompts repeat

    def _encode(self, text: str, *, first: bool, special: bool) -> Ids:
        """`first`: the text starts a sequence. `special`: it gets tokens such as begin-of-text."""
        if not first and self._lead:
            ids = self._ids(self._lead + text)
            if ids[: len(self._lead_ids)] == self._lead_ids:
                return np.array(ids[len(self._lead_ids) :], np.int32)
        start = self._tokenizer.bos_token
        written = bool(start) and text.startswith(start)  # by a chat template, which adds its own
        return np.array(self._ids(text, special and not written), np.int32)

    def _ids(self, text: str, special: bool = False) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=special, verbose=False)
        return ids

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids))


Tokenizer = Bytes | Pretrained
