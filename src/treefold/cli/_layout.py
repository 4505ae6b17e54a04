"""The `layout` command."""

import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from treefold._errors import UserError
from treefold.cli import _layout_plan
from treefold.cli._options import Json
from treefold.cli._terminal import counted, facts, printable, show, show_json, working

if TYPE_CHECKING:
    from treefold.layout import Report

_Many = list[str] | None
_SHOWN_COPIES = 5


def layout(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", readable=False)],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT.onnx",
            readable=False,
            help="Where the result goes. Without it, only the report is printed.",
        ),
    ] = None,
    shape: Annotated[
        _Many,
        typer.Option(
            metavar="NAME=SIZES",
            help="Fix a symbolic size (batch=1) or an input's shape (x=1,3,224,224). Repeatable.",
        ),
    ] = None,
    typical: Annotated[
        _Many,
        typer.Option(
            metavar="NAME=SIZES",
            help="Count and weigh at these sizes, written as for --shape. They stay symbolic.",
        ),
    ] = None,
    max_rank: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Leave no tensor with more than N axes.")
    ] = None,
    channels_last: Annotated[
        _Many,
        typer.Option(
            metavar="NAME",
            help="Move the channels of this input or output to its last axis; "
            "'all' means those of rank 4. Repeatable.",
        ),
    ] = None,
    avoid: Annotated[
        _Many,
        typer.Option(metavar="OP,OP", help="Operators never to add, and to replace if possible."),
    ] = None,
    keep: Annotated[
        _Many,
        typer.Option(
            metavar="NODE",
            help="Leave this node alone: its name or its output's, with * for any text. "
            "Repeatable.",
        ),
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Make only the rewrites that keep every bit.")
    ] = False,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="INPUTS.npz",
            readable=False,
            help="Check on these arrays, named as the inputs are, not on random ones. Repeatable.",
        ),
    ] = None,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Do not compare the models in ONNX Runtime.")
    ] = False,
    target: _layout_plan.Target = None,
    plan: _layout_plan.PlanPath = None,
    as_json: Json = False,
) -> None:
    """Remove the copies from an ONNX model."""
    sizes, usual = _parse_shapes("--shape", shape), _parse_shapes("--typical", typical)
    avoided = [name for text in avoid or [] for name in text.replace(",", " ").split()]
    with working() as status:
        with status.doing("Loading"):
            from treefold.layout import _optimize
        request = _layout_plan.request(target, plan, model, output)
        if request and channels_last and not output:
            raise UserError("a plan for --channels-last is that of the new model: add -o OUT.onnx")
        options, planned = _optimize.rewrite_options(max_rank, avoided, exact), None
        if request and not channels_last:  # first, so that a refusal leaves no output behind
            planned = _layout_plan.run(request, model, sizes, status)
        report = _optimize.run(
            model,
            output,
            sizes=sizes,
            channels_last=channels_last or [],
            options=options,
            check=not no_check,
            inputs=inputs or [],
            keep=keep or [],
            typical=usual,
            doing=status.doing,
        )
        if request and output and channels_last:
            planned = _layout_plan.run(request, output, {}, status)
    if as_json:
        result = {"output": str(output) if output else None, **dataclasses.asdict(report)}
        show_json(result | ({"plan": planned.as_json()} if planned else {}))
    else:
        show(*_as_text(report, output), *(planned.as_text() if planned else []))


def _parse_shapes(option: str, texts: _Many) -> dict[str, list[int]]:
    sizes: dict[str, list[int]] = {}
    for text in texts or []:
        match = re.fullmatch(
            r"\s*(.+?)\s*[=:]\s*[\[(]?\s*(\d{1,12}(?:\s*[,x]\s*\d{1,12})*)[\s,\])]*", text
        )
        if not match or "=" in match[1]:
            raise UserError(
                f"{option} takes one NAME=SIZES, like batch=1 or x=1,3,8,8, not '{text}'"
            )
        numbers = [int(number) for number in re.findall(r"\d+", match[2])]
        if sizes.setdefault(match[1], numbers) != numbers:
            raise UserError(f"{option} gives '{match[1]}' twice")
    return sizes


def _as_text(report: "Report", output: Path | None) -> list[RenderableType]:
    checked = "no"
    if report.checked_runs:
        difference = f"largest relative difference {report.largest_difference:.1g}"
        checked = (
            f"{counted(report.checked_runs, 'run')} in ONNX Runtime, "
            f"{counted(report.checked_tensors, 'tensor')}; "
            + (difference if report.largest_difference else "all equal")
        )
    left = ", ".join(f"{count:,} {op}" for op, count in report.not_avoided.items())
    sizes = "  ".join(f"{name}={','.join(map(str, shape))}" for name, shape in report.sizes.items())
    lines = [
        *([("Counted at", f"{sizes}  (--typical sets these)")] if sizes else []),
        ("Proved", f"{counted(report.proofs, 'step')}, by isl"),
        ("Checked", checked),
        *([("Not avoided", left)] if left else []),
        *(("Note", note) for note in report.notes),
        ("Written", str(output) if output else "nothing; name a file with -o"),
    ]
    return [_totals(report), *([_copies(report)] if report.largest_copies else []), facts(lines)]


def _totals(report: "Report") -> Table:
    before, after = report.before, report.after
    old, new = before.copied_bytes_by_operator, after.copied_bytes_by_operator
    rows = [
        ("operators", before.operators, after.operators),
        ("copies", before.copies, after.copies),
        ("bytes copied", before.copied_bytes, after.copied_bytes),
        *((f"  {op}", old.get(op, 0), new.get(op, 0)) for op in old | new),
        ("bytes written", before.written_bytes, after.written_bytes),
        ("multiply-adds", before.multiply_adds, after.multiply_adds),
    ]
    table = Table(box=None, pad_edge=False, padding=(0, 2))
    table.add_column(style="bold")
    for heading in ("before", "after", "change"):
        table.add_column(heading, justify="right", overflow="fold")
    for label, was, now in rows:
        change = f"{now / was - 1:+.0%}" if was and now != was else ""
        table.add_row(label, f"{was:,}", f"{now:,}", change)
    return table


def _copies(report: "Report") -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 2))
    table.add_column("largest copies left", overflow="fold")
    table.add_column("bytes", justify="right", no_wrap=True)
    table.add_column("what blocks it", overflow="fold")
    for copy in report.largest_copies[:_SHOWN_COPIES]:
        name = copy.node if copy.operator in copy.node else f"{copy.operator} {copy.node}"
        table.add_row(Text(printable(name)), f"{copy.bytes:,}", Text(printable(copy.blocker)))
    return table
