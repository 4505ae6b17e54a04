"""The rollouts of a file or a folder, and an account of the columns that they came from."""

import math
import os
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treefold._errors import UserError
from treefold.cli._terminal import listed
from treefold.cli.rollouts._files import Located, list_files, read_rows
from treefold.cli.rollouts._rollout import Rollout
from treefold.cli.rollouts._row import Row
from treefold.cli.rollouts._sample import sample_rows
from treefold.cli.rollouts._shapes import Columns, bodies_of

_REWARDS = ("reward", "rewards", "score", "scores", "advantage")
_GROUPS = ("group", "group_id", "prompt_id", "task_id")
_TRUTH = {"": None, "true": 1, "false": 0}  # as a CSV file spells them
_ONE_BATCH = (
    "Several files count as one batch. If each is a step, a trainer folds it alone and saves less."
)


@dataclass
class Reading:
    name: str
    folder: Path  # from which the paths of its images start
    rollouts: list[Rollout] = field(default_factory=list)
    columns: dict[str, str | None] = field(default_factory=dict)  # what each was read as, if at all
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set

    @property
    def has_text(self) -> bool:
        return any(rollout.texts() for rollout in self.rollouts)

    def account_for(self, row: Row) -> None:
        for column in row.filled:
            if column in self.columns and (column in row.used) != bool(self.columns[column]):
                self.notes[f"The column {column!r} is used in some rows only."] = None
        self.columns |= {c: None for c in row.filled if c not in self.columns} | row.used
        self.notes |= dict.fromkeys(row.notes)


@dataclass(frozen=True)
class Source:
    path: Path | None  # None for the built-in batch
    columns: Columns = field(default_factory=Columns)
    skip: int = 0
    limit: int | None = None

    def read(self, *, rewards: bool) -> Reading:
        named = self.columns
        if sum(map(bool, (named.prompt, named.messages, named.ids))) > 1:
            raise UserError("name only one of the columns of prompts, of messages and of ids")
        path = (self.path or Path("built-in batch")).absolute()
        reading = Reading(path.name, path if os.path.isdir(path) else path.parent)
        skip, limit = self.skip, self.limit
        for number, (where, values) in enumerate(self._rows(reading), 1):
            try:
                row = Row(values, named.ignored)
                rollouts = _rollouts(where, number, row, named, rewards)
            except ValueError as error:
                raise UserError(f"{where}: {error}") from None
            if taken := rollouts[skip:][: limit and limit - len(reading.rollouts)]:
                reading.rollouts += taken
                reading.account_for(row)
            skip = max(0, skip - len(rollouts))
            if len(reading.rollouts) == limit:
                break
        if not reading.rollouts:
            after = f" after --skip {self.skip}" if self.skip else ""
            raise UserError(f"{self.path or 'the built-in batch'} has no rollouts{after}")
        return reading

    def _rows(self, reading: Reading) -> Iterator[Located]:
        if self.path is None:
            yield from sample_rows()
            return
        files, others = list_files(self.path)
        if others:
            reading.notes[f"Not read, as no file of rollouts is named so: {listed(others)}."] = None
        for file in files:
            if file != files[0]:
                reading.notes[_ONE_BATCH] = None
            yield from read_rows(file)


def _rollouts(where: str, number: int, row: Row, named: Columns, rewarded: bool) -> list[Rollout]:
    bodies, is_preference = bodies_of(row, named)
    if not rewarded:
        return [Rollout(where, number, body) for body in bodies]
    group_column = row.find(_GROUPS, named.group)
    group = _group(row.take(group_column, "group")) if group_column else None
    rewards: list[float | None]
    if is_preference and not named.reward:
        column, rewards = "chosen", [1.0, 0.0]
    else:
        column = row.find(_REWARDS, named.reward) or ""
        rewards = _rewards(row.take(column, "reward") if column else None, column, len(bodies))
    return [
        Rollout(where, number, body, reward, column or None, group, group_column)
        for body, reward in zip(bodies, rewards, strict=True)
    ]


def _group(value: Any) -> str | None:
    """1, 1.0 and "1" name one group."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if value is None else str(value)


def _rewards(value: Any, column: str, count: int) -> list[float | None]:
    if value in (None, ""):
        return [None] * count
    values = value if isinstance(value, list) else [value]
    if len(values) != count:
        raise ValueError(f"{column!r} needs one reward a completion: {count}, not {len(values)}")
    return [_reward(value, column) for value in values]


def _reward(value: Any, column: str) -> float | None:
    if isinstance(value, str):
        value = _TRUTH.get(value.strip().lower(), value)
    try:
        reward = math.nan if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        reward = math.inf
    if math.isinf(reward):
        raise ValueError(
            f"{column!r} holds {reprlib.repr(value)}, which is not a reward. "
            "Name another column with --reward-column."
        )
    return None if math.isnan(reward) else reward  # TRL logs NaN where it could not score
