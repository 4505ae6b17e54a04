"""Rollouts as sequences of token ids, kept as a forest so that each prefix is stored once."""

import bisect
from dataclasses import dataclass, field
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from treefold._errors import UserError
from treefold._inspect import Place, PrefixTree
from treefold.cli._terminal import Status, counted, listed
from treefold.cli.rollouts._chat import Plain, Template, UnfitTemplateError
from treefold.cli.rollouts._images import MARK
from treefold.cli.rollouts._processor import Image, Images
from treefold.cli.rollouts._rollout import Chat, Piece, Rollout
from treefold.cli.rollouts._source import Reading
from treefold.cli.rollouts._tokenizers import Ids, Tokenizer


@dataclass(frozen=True)
class Sequence:
    ids: NDArray[np.int64]
    scored: NDArray[np.bool_]  # never the first token, which nothing predicts
    rollout: int
    prompt_length: int
    keys: NDArray[np.int64]  # as `ids`, but different for different images
    images: list[Image] = field(default_factory=list)  # that the model is to encode


@dataclass(frozen=True)
class Path:
    """A sequence, by its place in the forest."""

    end: Place
    edges: list[int]  # the positions at which scoring starts and stops, in turn
    rollout: int

    def scores(self, begin: int, end: int) -> bool:
        """Whether it scores any of these positions."""
        edge = bisect.bisect(self.edges, begin)
        return begin < end and edge < len(self.edges) and (edge % 2 == 1 or self.edges[edge] < end)

    def scores_all(self, begin: int, end: int) -> bool:
        edge = bisect.bisect(self.edges, begin)
        return edge % 2 == 1 and self.edges[edge] >= end

    def scored_tokens(self) -> int:
        return sum(self.edges[1::2]) - sum(self.edges[::2]) - self.scores(0, 1)


@dataclass
class Batch:
    reading: Reading
    tokenizer: str | None  # None where the file gave ids alone
    images: Images
    notes: list[str]  # what the user should know about how the file became tokens
    tree: PrefixTree = field(default_factory=PrefixTree)  # its ids are negative in images
    paths: list[Path] = field(default_factory=list)
    largest_id: int = 0

    @property
    def rollouts(self) -> list[Rollout]:
        return self.reading.rollouts

    def scored_tokens(self) -> int:
        return sum(path.scored_tokens() for path in self.paths)

    def sequences(self, vocabulary: int, *, encoded: bool = False) -> list[Sequence]:
        """Each one whole. Unless images are `encoded`, the vocabulary's last ids stand for them."""
        if not encoded and (count := len(self.images.distinct)) > vocabulary:
            raise UserError(f"the model has fewer ids than the {count:,} distinct images")
        sequences = []
        for path in self.paths:
            tokens = self.tree.read(path.end.branch, 0, path.end.length)
            ids = keys = np.where(tokens < 0, tokens + vocabulary, tokens).astype(np.int64)
            if images := self.images.among(tokens) if encoded else []:
                ids = np.where(tokens < 0, self.images.placeholder or 0, ids)
                keys = np.where(tokens < 0, vocabulary - tokens, ids)
            stretches = np.diff([0, *path.edges, len(ids)])
            scored = np.repeat(np.arange(len(stretches)) % 2 == 1, stretches)
            scored[0] = False
            sequences.append(Sequence(ids, scored, path.rollout, int(stretches[0]), keys, images))
        return sequences

    def describe(self) -> list[tuple[str, str]]:
        columns = self.reading.columns.items()
        used = [name + f" ({role})" * (role != name) for name, role in columns if role]
        unused = [name for name, role in columns if not role]
        return [
            ("Rollouts", f"{len(self.rollouts):,} from {self.reading.name}"),
            ("Columns", ", ".join(used)),
            *([("Not used", listed(unused, 40))] if unused else []),
            ("Tokenizer", self.tokenizer or "none: the file holds ids"),
            *(("Note", note) for note in self.notes),
        ]

    def as_json(self) -> dict[str, object]:
        columns = self.reading.columns.items()
        return {
            "rollouts": len(self.rollouts),
            "sequences": len(self.paths),
            "scored_tokens": self.scored_tokens(),
            "columns": {name: role for name, role in columns if role},
            "unused_columns": [name for name, role in columns if not role],
            "tokenizer": self.tokenizer,
            "distinct_images": len(self.images.distinct),
            "notes": self.notes,
        }


def tokenize(reading: Reading, tokenizer: Tokenizer, images: Images, status: Status) -> Batch:
    """All chats get the same format, or they would share nothing."""
    rollouts = reading.rollouts
    has_chats = any(isinstance(rollout.body, Chat) for rollout in rollouts)
    batch, cause = None, "There is no chat template"
    if has_chats and tokenizer.chat_tokenizer is not None:
        builder = _Builder(reading, tokenizer, images)
        try:
            batch = builder.build(Template(tokenizer.chat_tokenizer), status)
        except UnfitTemplateError as error:
            cause = f"The chat template {error} ({builder.rollout.where})"
    if batch is None:
        batch = _Builder(reading, tokenizer, images).build(Plain(), status)
        if has_chats:
            batch.notes.append(f"{cause}, so chats are written in treefold's plain format.")
    if len(batch.paths) > len(rollouts):
        batch.notes.append(
            "The chat template rewrites earlier turns, so scoring each turn in its own context "
            f"takes {counted(len(batch.paths), 'sequence')}."
        )
    if images.note:
        batch.notes.append(images.note)
    return batch


class _Builder:
    def __init__(self, reading: Reading, tokenizer: Tokenizer, images: Images) -> None:
        name = tokenizer.name if reading.has_text else None
        self._batch = Batch(reading, name, images, list(reading.notes))
        self._tokenizer = tokenizer
        # The pieces of the last sequence and their ends, since the next often starts with them.
        self._last: list[tuple[Piece, bool, Place]] = []
        self.rollout = reading.rollouts[0]  # the one in hand

    def build(self, writer: Plain | Template, status: Status) -> Batch:
        for index, rollout in enumerate(status.track("Tokenizing", self._batch.rollouts)):
            self.rollout, body = rollout, rollout.body
            for pieces in writer.write(body) if isinstance(body, Chat) else [body]:
                try:
                    self._batch.paths.append(self._add(pieces, index))
                except ValueError as error:
                    raise UserError(f"{self.rollout.where}: {error}") from None
        return self._batch

    def _add(self, pieces: list[Piece], rollout: int) -> Path:
        """Pieces are tokenized apart, as in sampling, so that no token is half prompt."""
        special = not isinstance(self.rollout.body, Chat)  # a template writes its own
        place = Place()
        edges: list[int] = []
        for number, piece in enumerate(pieces):
            begin = place.length
            if number >= len(self._last) or self._last[number][:2] != (piece, special):
                end = self._extend(place, piece, first=not number, special=special and not number)
                self._last[number:] = [(piece, special, end)]
            place = self._last[number][2]
            if piece.scored and place.length > begin:
                edges += [begin, place.length]
        if not place.length:
            raise ValueError("the rollout has no tokens")
        return Path(place, edges, rollout)

    def _extend(self, place: Place, piece: Piece, *, first: bool, special: bool) -> Place:
        batch = self._batch
        parts = MARK.split(piece.content) if isinstance(piece.content, str) else [piece.content]
        for number, part in enumerate(parts):
            if not isinstance(part, str):
                ids = np.array(part, np.int32)
            elif number % 2 and (image := batch.images.by_source.get(unquote(part))):
                ids = image.ids
            else:
                ids = self._encode(part, first=first and not number, special=special and not number)
            batch.largest_id = int(ids.max(initial=batch.largest_id))
            place = batch.tree.extend(place, ids)
        return place

    def _encode(self, text: str, *, first: bool, special: bool) -> Ids:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{text[error.start]!a} is only half of a character") from None
        return self._tokenizer.encode(text, first=first, special=special)
