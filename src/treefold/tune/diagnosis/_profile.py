"""The evidence about one run, kept as the profilers gave it so that later rules can read it too."""

import dataclasses
import gzip
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from treefold import _tune
from treefold._errors import UserError, summary
from treefold._files import replacing
from treefold.tune.diagnosis._csv import rows_of

FORMAT = "treefold profile"
_VERSION = 1


class Event(NamedTuple):
    kind: str  # kernel, copy or call
    name: str
    start: float
    seconds: float
    blocks: int = 0
    block_threads: int = 0
    registers: int = 0
    shared_bytes: int = 0


class Device(NamedTuple):
    """The limits are those of one multiprocessor."""

    name: str = ""
    architecture: int = 0
    multiprocessors: int = 0
    threads: int = 0
    registers: int = 0
    shared_bytes: int = 0


class Work(NamedTuple):
    flops: float
    bytes: float
    precision: str


@dataclass
class Profile:
    texts: list[tuple[str, str]] = field(default_factory=list)
    """Where each came from, and a page of ncu's CSV, a SASS listing or a build log."""
    events: list[Event] = field(default_factory=list)
    device: Device = field(default_factory=Device)
    work: Work | None = None
    sources: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, other: "Profile") -> None:
        if self.events and other.events:
            raise UserError("Give one timeline at a time.")
        self.texts += other.texts
        self.notes += other.notes
        self.sources |= other.sources
        self.work = self.work or other.work
        if other.events:
            self.events, self.device = other.events, other.device

    def save(self, path: Path) -> None:
        text = json.dumps({"format": FORMAT, "version": _VERSION, **dataclasses.asdict(self)})
        try:
            with replacing(path) as draft:
                draft.write_bytes(gzip.compress(text.encode(), compresslevel=6, mtime=0))
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}.") from error

    @classmethod
    def from_json(cls, saved: dict[str, Any], path: Path) -> "Profile":
        if saved["version"] > _VERSION:
            raise UserError(f"{path} was written by a newer treefold. Upgrade to read it.")
        return cls(
            [(origin, text) for origin, text in saved["texts"]],
            [Event(*event) for event in saved["events"]],
            Device(*saved["device"]),
            saved["work"] and Work(*saved["work"]),
            {name: str(text) for name, text in dict(saved["sources"]).items()},
            [str(note) for note in saved["notes"]],
        )

    def parsed(self) -> _tune.Profile:
        profile = _tune.Profile()
        origin = "the profile"
        try:
            profile.events = [
                _tune.Event(_tune.EventKind[event.kind], *event[1:]) for event in self.events
            ]
            profile.device = _tune.Device(*self.device)
            if self.work:
                profile.work = _tune.Work(*self.work)
            for origin, text in self.texts:  # noqa: B007 (the message names it)
                profile.read(text, rows_of(text))
        except ValueError as error:
            raise UserError(f"Cannot read {origin}: {summary(error)}.") from error
        except (TypeError, KeyError) as error:
            raise UserError(f"Cannot read {origin}: a value is of the wrong kind.") from error
        profile.finish()
        return profile
