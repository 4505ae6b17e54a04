"""`treefold inspect`: what folding saves on a batch."""

from dataclasses import dataclass

import numpy as np
from rich.console import RenderableType

import treefold
from treefold.cli._drawing import Run, draw, list_runs
from treefold.cli._rollouts import Rollout
from treefold.cli._sequences import Batch, describe, has_text, tokenize
from treefold.cli._terminal import Status, facts, savings
from treefold.cli._tokenizers import Bytes, Ids, Pretrained, Tokenizer


@dataclass(frozen=True)
class Inspection:
    name: str
    batch: Batch
    runs: list[Run]
    packed_ids: Ids
    decoder: Tokenizer | None  # None shows ids

    def counts(self) -> dict[str, tuple[int, int]]:
        """Unfolded and folded. A pair is a query and a key that it sees."""
        lengths = [len(sequence.ids) for sequence in self.batch.sequences]
        pairs = sum(_pairs(run.position + run.tokens) - _pairs(run.position) for run in self.runs)
        return {
            "tokens": (sum(lengths), len(self.packed_ids)),
            "attention_pairs": (sum(map(_pairs, lengths)), pairs),
        }

    def as_json(self) -> dict[str, object]:
        return {
            "rollouts": len(self.batch.rollouts),
            "sequences": len(self.batch.sequences),
            "tokenizer": self.batch.tokenizer,
            **{
                name: {"unfolded": unfolded, "folded": folded, "saving": unfolded / folded}
                for name, (unfolded, folded) in self.counts().items()
            },
            "notes": self.batch.notes,
            "runs": [
                {"parent": run.parent, "tokens": run.tokens, "sequences": run.sequences}
                for run in self.runs
            ],
        }

    def as_text(self, lines: int) -> list[RenderableType]:
        return [
            facts(describe(self.batch, self.name)),
            *([draw(self.runs, self._text_of, lines)] if lines else []),
            savings(
                (name.replace("_", " ").capitalize(), f"{old:,}", f"{new:,}", old / new)
                for name, (old, new) in self.counts().items()
            ),
        ]

    def _text_of(self, indices: list[int]) -> str:
        ids = self.packed_ids[indices].tolist()
        return self.decoder.decode(ids) if self.decoder else " ".join(map(str, ids))


def inspect(
    rollouts: list[Rollout], name: str, tokenizer_name: str | None, status: Status
) -> Inspection:
    with status.doing("Loading the tokenizer"):
        tokenizer = Pretrained(tokenizer_name) if tokenizer_name else Bytes()
    batch = tokenize(rollouts, tokenizer, status)
    with status.doing("Packing"):
        packed = treefold.pack([sequence.ids for sequence in batch.sequences])
        ids = np.asarray(packed.input_ids)
        readable = ids.max() < tokenizer.size and (tokenizer_name or any(map(has_text, rollouts)))
        return Inspection(name, batch, list_runs(packed), ids, tokenizer if readable else None)


def _pairs(length: int) -> int:
    return length * (length + 1) // 2
