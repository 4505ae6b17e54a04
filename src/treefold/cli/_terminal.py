"""What every command shares: results on stdout, progress on stderr, users' text kept as text."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

_Item = TypeVar("_Item")


def printable(text: str) -> str:
    """Spells out line breaks, escapes and whatever else a terminal would act on or hide."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def size(number: int) -> str:
    return f"{number / 2**30:,.2f} GiB" if number >= 2**30 else f"{number / 2**20:,.1f} MiB"


def facts(lines: Iterable[tuple[str, str]]) -> Table:
    """Labelled lines that wrap under themselves."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in lines:
        table.add_row(label, Text(printable(text)))
    return table


def savings(lines: Iterable[tuple[str, str, str, float]]) -> Table:
    """Lines of: what was measured, its value unfolded, its value folded, and their ratio."""
    table = Table(box=None, pad_edge=False, padding=(0, 2))
    table.add_column(style="bold")
    for heading in ("unfolded", "folded", "saving"):
        table.add_column(heading, justify="right", overflow="fold")
    for label, unfolded, folded, ratio in lines:
        table.add_row(label, unfolded, folded, f"{ratio:.2f}x")
    return table


def show(*parts: RenderableType) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for number, part in enumerate(parts):
        if number:
            console.print()
        with console.capture() as captured:
            console.print(part)
        for line in captured.get().splitlines():
            print(line.rstrip())  # tables pad their lines, which spoils pasted output


def show_json(result: Mapping[str, object]) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


class Status:
    """One line that says what a command is doing."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    @contextlib.contextmanager
    def doing(self, what: str) -> Iterator[None]:
        task = self._progress.add_task(what, total=None)
        try:
            yield
        finally:
            self._progress.remove_task(task)

    def track(self, what: str, items: list[_Item]) -> Iterator[_Item]:
        task = self._progress.add_task(what, total=len(items))
        try:
            for item in items:
                yield item
                self._progress.advance(task)
        finally:
            self._progress.remove_task(task)


@contextlib.contextmanager
def working() -> Iterator[Status]:
    """Shows progress if stderr is a terminal, and keeps libraries' prints off stdout."""
    progress = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        disable=not sys.stderr.isatty(),
    )
    with contextlib.redirect_stdout(sys.stderr), progress:
        yield Status(progress)
