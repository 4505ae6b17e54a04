"""The forest's tokens, as a reader would see them."""

import itertools
from dataclasses import dataclass

from treefold.cli.rollouts._sequences import Batch
from treefold.cli.rollouts._tokenizers import Tokenizer

_LONGEST = 8192  # tokens, of which a longer stretch shows the first and the last half


@dataclass(frozen=True)
class Decoder:
    batch: Batch
    tokenizer: Tokenizer | None  # None shows ids

    def ids(self, branch: int, begin: int, end: int) -> list[int]:
        ids: list[int] = self.batch.tree.read(branch, begin, end).tolist()
        return ids

    def text(self, branch: int, begin: int, end: int) -> str:
        if end - begin > _LONGEST:
            starts = begin, end - _LONGEST // 2
            return " [...] ".join(self.text(branch, at, at + _LONGEST // 2) for at in starts)
        return self.decode(self.ids(branch, begin, end))

    def decode(self, ids: list[int]) -> str:
        parts = []
        for image, stretch in itertools.groupby(ids, lambda token: min(token, 0)):
            if image:
                parts.append(f"<image {-image}>")
            elif self.tokenizer:
                parts.append(self.tokenizer.decode(list(stretch)))
            else:
                parts.append("".join(f"{token} " for token in stretch))
        return "".join(parts)
