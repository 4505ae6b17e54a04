"""A rollout, whatever shape its file gave it."""

import os
from dataclasses import dataclass
from typing import Any

from treefold.cli.rollouts._messages import Message


@dataclass(frozen=True)
class Piece:
    """A stretch of a sequence, as text or as ids, that is either all scored or not at all."""

    content: str | list[int]
    scored: bool


@dataclass(frozen=True)
class Chat:
    given: list[Message]  # to the policy, whatever their role. Completions share one such list
    sampled: list[Message]
    tools: list[dict[str, Any]] | None = None

    def scored_turns(self) -> list[int]:
        """Places in `given + sampled`."""
        turns = enumerate(self.sampled, len(self.given))
        return [turn for turn, message in turns if is_scored(message)]


def is_scored(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def common_start(a: str, b: str) -> str:
    return os.path.commonprefix([a, b])  # noqa: RUF071, as these are no paths


Body = list[Piece] | Chat


@dataclass(frozen=True)
class Rollout:
    where: str
    row: int  # from 1, through all the files
    body: Body
    reward: float | None = None
    reward_column: str | None = None
    group: str | None = None
    group_column: str | None = None

    def texts(self) -> list[str]:
        body = self.body
        if isinstance(body, Chat):
            return [message["content"] for message in body.given + body.sampled]
        return [piece.content for piece in body if isinstance(piece.content, str)]
