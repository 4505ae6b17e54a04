"""Reads saved evidence, telling its kind by its content."""

import gzip
import json
import time
import zlib
from collections.abc import Iterable
from pathlib import Path

from treefold import _tune
from treefold._errors import UserError, summary
from treefold.tune.diagnosis._binaries import read_binary
from treefold.tune.diagnosis._csv import check_whole, rows_of
from treefold.tune.diagnosis._ncu import read_report
from treefold.tune.diagnosis._profile import FORMAT, Profile
from treefold.tune.diagnosis._programs import complaint
from treefold.tune.diagnosis._timelines import read_nsys_export, read_nsys_report, read_trace

_LARGEST_TEXT = 512 * 2**20
_BINARIES = (b"\x7fELF", b"!<arch>", b"\x50\xed\x55\xba")  # the last is a fatbin
_KNOWN = (
    "a cubin, object, library or executable; ncu's report or CSV; a SASS listing; "
    "a log of ptxas -v; a PyTorch profiler's trace; or nsys's report or export"
)


def _read_json(text: str, path: Path) -> Profile:
    try:
        content = json.loads(text)
        if content.get("format") == FORMAT:
            return Profile.from_json(content, path)
        if "traceEvents" in content:
            return read_trace(content, path)
    except KeyError as error:
        raise UserError(f"{path} is damaged: it lacks {error}.") from error
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {summary(error)}.") from error
    raise UserError(f"{path} is JSON, but neither a trace nor a saved profile.")


def _read_text(path: Path, compressed: bool) -> Profile:
    with gzip.open(path) if compressed else path.open("rb") as file:
        data = file.read(_LARGEST_TEXT + 1)
    if len(data) > _LARGEST_TEXT:
        raise UserError(f"{path} is over {_LARGEST_TEXT >> 20} MiB. Profile fewer launches.")
    text = data.decode("utf-8-sig", errors="replace")
    if "\0" in text[:100]:
        raise UserError(f"{path} is not UTF-8 text. Give {_KNOWN}.")
    if text[:1000].lstrip().startswith("{"):
        return _read_json(text, path)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    try:
        check_whole(text)
        if _tune.Profile().read(text, rows_of(text)):
            return Profile([(path.name, text)])
    except ValueError as error:
        raise UserError(f"Cannot read {path}: {error}.") from error
    if "==ERROR==" in text:
        raise UserError(f"{path} holds no metrics, for ncu failed: {complaint(text)}")
    if "Section: " in text:
        raise UserError(f"{path} is ncu's output for reading. Run ncu with --csv, or with -o.")
    raise UserError(f"{path} holds nothing to diagnose. Give {_KNOWN}.")


def read_file(path: Path, deadline: float, kernel: str = "") -> Profile:
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a file.")
        with path.open("rb") as file:
            start = file.read(16)
        if start.startswith(_BINARIES):
            return read_binary(path, deadline)
        if start.startswith(b"NVR\0") or path.suffix == ".ncu-rep":
            return read_report(path, deadline, kernel)
        if start.startswith(b"SQLite format 3"):
            return read_nsys_export(path)
        if path.suffix == ".nsys-rep":
            return read_nsys_report(path, deadline)
        return _read_text(path, compressed=start.startswith(b"\x1f\x8b"))
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or summary(error)
        raise UserError(f"Cannot read {path}: {cause}.") from error


def load(paths: Iterable[Path | str], *, kernel: str = "", timeout: float = 600.0) -> Profile:
    """Joins files that describe one program. `kernel` narrows what is read of an ncu report."""
    profile, deadline = Profile(), time.monotonic() + timeout
    for path in paths:
        profile.add(read_file(Path(path), deadline, kernel))
    return profile
