"""`tune check`: is one candidate right, and how fast?"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from treefold._errors import UserError
from treefold.cli._options import Json
from treefold.cli._terminal import facts, printable, show, show_json, working
from treefold.cli.tune import _options as judging
from treefold.tune.tasks import Candidate, Task, export, load_task

if TYPE_CHECKING:
    from treefold.tune.judge import Timing, Verdict

_LABELS = {
    "eager_tf32": "eager, TF32",
    "compile": "torch.compile",
    "task": "the task's baseline",
    "project": "the unchanged project",
}


def _candidate(task: Task, path: Path | None, assignments: list[str]) -> Candidate:
    values = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"Write --set {assignment} as --set NAME=VALUE.")
        values[name.strip()] = task.value_of(name.strip(), text.strip())
    return Candidate((task.read_candidate(path) if path else task.start()).files, values)


def _speedup(verdict: "Verdict", baseline: "Verdict") -> float | None:
    if not (verdict.timing and baseline.timing):
        return None
    return baseline.timing.median_ms / verdict.timing.median_ms


def _timings(verdict: "Verdict", baselines: dict[str, "Verdict"]) -> Table:
    table = Table("", box=None, pad_edge=False, padding=(0, 2))
    for heading in ("median ms", "quartiles", *["joules"] * bool(verdict.energy), "speed-up"):
        table.add_column(heading, justify="right")

    def add(label: str, timing: "Timing", own: "Timing", joules: str = "") -> None:
        cells = [f"{timing.median_ms:.4g}", f"{timing.low_ms:.4g} - {timing.high_ms:.4g}"]
        cells += [joules] * bool(verdict.energy)
        cells += ["" if timing is own else f"{timing.median_ms / own.median_ms:.2f}x"]
        table.add_row(Text(printable(label)), *cells)

    for name, each in {"candidate": verdict, **baselines}.items():
        label = _LABELS.get(name, name)
        if each.timing and verdict.timing:
            add(
                label,
                each.timing,
                verdict.timing,
                f"{each.energy.joules:.3g}" if each.energy else "",
            )
        else:
            table.add_row(label, each.outcome.value.replace("_", " "))
        for its, own in zip(each.shapes, verdict.shapes, strict=False):
            add(f"  {its.shape}", its.timing, own.timing)
    return table


def _as_text(
    task: Task, verdict: "Verdict", baselines: dict[str, "Verdict"], remarks: list[tuple[str, str]]
) -> list[RenderableType]:
    lines = [
        ("Task", f"{task.name}, {task.precision.value} allowed, on {verdict.device}"),
        ("Verdict", verdict.outcome.value.replace("_", " ")),
    ]
    if verdict.error is not None:
        lines.append(("Error", f"{verdict.error:.1e} of the output's scale"))
    lines += [("Note", note) for note in verdict.notes] + remarks
    if verdict.right:
        return [facts(lines), _timings(verdict, baselines)]
    message = "\n".join(printable(line.expandtabs()) for line in verdict.message.split("\n"))
    return [facts(lines), Text(message)]


def check(
    task_path: Annotated[
        Path,
        typer.Argument(
            metavar="TASK", help="A KernelBench file, or a task.toml or its folder.", readable=False
        ),
    ],
    path: Annotated[
        Path | None,
        typer.Argument(
            metavar="CANDIDATE",
            help="A file, or a folder of files. Default: the task's own code.",
            readable=False,
        ),
    ] = None,
    values: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Change a parameter.")
    ] = None,
    precision: judging.AllowedPrecision = None,
    energy: Annotated[
        float,
        typer.Option(min=0, metavar="SECONDS", help="Measure energy, in windows this long."),
    ] = 0,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--export", metavar="FOLDER", help="If it is right, write it as files that stand alone."
        ),
    ] = None,
    device: judging.Device = None,
    cache: judging.Cache = None,
    timeout: judging.Timeout = judging.TIMEOUT,
    build_timeout: judging.BuildTimeout = judging.BUILD_TIMEOUT,
    no_compile: judging.NoCompile = False,
    as_json: Json = False,
) -> None:
    """Check a candidate and time it. The status is 0 only if it is right."""
    from treefold.tune.judge import Judge, fastest

    task = load_task(task_path, precision)
    candidate = _candidate(task, path, values or [])
    settings = judging.settings(device, cache, None, timeout, build_timeout, no_compile, energy)
    baselines: dict[str, Verdict] = {}
    remarks = []
    with working() as status, Judge(settings) as judge:
        with status.doing("Judging the candidate"):
            ((_, verdict),) = judge.judge(task, [candidate])
        if verdict.right:
            with status.doing("Timing the baselines"):
                baselines = judge.baselines(task)
        if verdict.right and energy:
            names = [name for name, baseline in baselines.items() if baseline.right]
            with status.doing("Measuring energy"):
                own, *others = judge.energy(task, [candidate, *names])
            verdict = dataclasses.replace(verdict, energy=own)
            for name, other in zip(names, others, strict=True):
                baselines[name] = dataclasses.replace(baselines[name], energy=other)
            if not own:
                remarks.append(
                    ("Energy", "not measured: it needs NVML, and a project's repeat command")
                )
    if folder and verdict.right:
        export(task, candidate, folder)
        remarks.append(("Exported", str(folder)))
    if as_json:
        rival = fastest(baselines)
        show_json(
            {
                "task": task.name,
                "precision": task.precision.value,
                "verdict": verdict.to_json(),
                "baselines": {name: baseline.to_json() for name, baseline in baselines.items()},
                "speedup": _speedup(verdict, baselines[rival]) if rival else None,
            }
        )
    else:
        show(*_as_text(task, verdict, baselines, remarks))
    raise typer.Exit(0 if verdict.right else 1)
