"""An inspection as one HTML page, which loads nothing and runs no script."""

import heapq
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from treefold._pages import write_page
from treefold.cli._terminal import counted, printable
from treefold.cli.inspect._drawing import outline
from treefold.cli.inspect._inspection import NO_FORKS, Inspection, fork_title

_MOST_BOXES = 3000
_LINES = 400
_PREVIEW_TOKENS = 600
_HINT_TOKENS = 80


@dataclass(frozen=True)
class _Box:
    """In tokens across, and in sequences down."""

    x: int
    y: int
    width: int
    height: int
    kind: str
    hint: str


def write(inspection: Inspection, path: Path) -> None:
    runs, paths = inspection.runs, inspection.batch.paths
    write_page(
        Path(__file__).with_name("page.html.jinja"),
        path,
        inspection=inspection,
        boxes=_boxes(inspection),
        left_out=max(0, len(runs) - _MOST_BOXES),
        width=max(path.end.length for path in paths),
        height=len(paths),
        roots=outline(runs, inspection.decoder, _LINES, _PREVIEW_TOKENS),
        fork_title=fork_title,
        no_forks=NO_FORKS,
        printable=printable,
    )


def _boxes(inspection: Inspection) -> list[_Box]:
    """A box for each of the largest runs, and on it one for each stretch that is lost."""
    runs, text = inspection.runs, inspection.decoder.text
    tops: list[int] = []
    free: dict[int | None, int] = {None: 0}  # by run, where its next child goes
    for index, run in enumerate(runs):
        tops.append(free[run.parent])
        free[index] = tops[-1]
        free[run.parent] += run.sequences
    repeats = defaultdict(list)
    for loss in inspection.losses:
        for repeat in loss.repeats:
            repeats[repeat.branch].append((repeat, loss.cause.value[0]))

    boxes = []
    placed = zip(runs, tops, strict=True)
    for run, top in heapq.nlargest(_MOST_BOXES, placed, lambda x: x[0].tokens * x[0].sequences):
        start, stop = run.position, run.position + run.tokens
        label = f"{counted(run.tokens, 'token')} in {counted(run.sequences, 'sequence')}"
        stretches = [(start, stop, "shared" if run.sequences > 1 else "own", label)]
        stretches += [
            (max(start, repeat.begin), min(stop, repeat.end), "lost", f"{title} repeats this")
            for repeat, title in repeats[run.branch]
        ]
        for begin, end, kind, title in stretches:
            if begin < end:
                hint = f"{title}: {text(run.branch, begin, min(end, begin + _HINT_TOKENS))}"
                boxes.append(_Box(begin, top, end - begin, run.sequences, kind, hint))
    return boxes
