"""A row of a file, which remembers the columns that were read."""

import itertools
import reprlib
from collections.abc import Iterable
from typing import Any

from treefold.cli.rollouts._files import Record, Unreadable


class Row:
    """Names match whatever their case. `used` gives each column that was read, and as what."""

    def __init__(self, values: Any, ignored: Iterable[str]) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"a row must be an object, not {reprlib.repr(values)}")
        self._values = {name: value for name, value in values.items() if name not in ignored}
        self._repeated = values.repeated if isinstance(values, Record) else []
        self._spellings = {name.strip().lower(): name for name in reversed(self._values)}
        self.filled = [name for name, value in values.items() if value not in (None, "", [])]
        self.used: dict[str, str] = {}
        self.notes: list[str] = []

    def find(self, usual: Iterable[str], named: str | None = None) -> str | None:
        """The column that the user named, or else the first usual one that is not null."""
        if named is None:
            names = (name if name in self._values else self._spellings.get(name) for name in usual)
            return next((name for name in names if name and self._values[name] is not None), None)
        if named not in self._values:
            raise ValueError(f"no column {named!r}; {self.listing()}")
        return named

    def peek(self, column: str) -> Any:
        if column in self._repeated:
            raise ValueError(f"there are several columns called {column!r}; keep one")
        value = self._values[column]
        if isinstance(value, Unreadable):
            raise ValueError(f"cannot read the column {column!r} ({value.cause})")
        return value

    def take(self, column: str, role: str) -> Any:
        self.used[column] = role
        return self.peek(column)

    def optional(self, usual: Iterable[str], role: str) -> Any:
        column = self.find(usual)
        return self.take(column, role) if column else None

    def listing(self) -> str:
        items = itertools.islice(self._values.items(), 20)
        names = [f"{name!r:.60}" + " (null)" * (value is None) for name, value in items]
        return f"the row has {', '.join(names) or 'no columns'}"
