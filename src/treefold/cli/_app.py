"""The commands and their options. Each imports its work when it runs, so that help is quick."""

import io
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from treefold._errors import UserError
from treefold.cli import _layout, _layout_plan, tune
from treefold.cli._options import Json
from treefold.cli._terminal import facts, printable, show, show_json, working
from treefold.cli.rollouts._shapes import Columns
from treefold.cli.rollouts._source import Source

_SECTIONS = {
    "Folding": ["inspect", "compare"],
    "Tuning GPU kernels": ["tune"],
    "Removing copies from ONNX models": ["layout", "simulate"],
}


class _Sections(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(n, self.commands[n].get_short_help_str(66)) for n in names])


app = typer.Typer(
    cls=_Sections,
    help="Remove wasted work from model training.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Dtype(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"


_FILE = "A JSON Lines, JSON, CSV or Parquet file, gzipped or not; or a folder of them."
_Column = str | None
Skip = Annotated[int, typer.Option(min=0, metavar="N", help="Leave out the first N rollouts.")]
Limit = Annotated[int | None, typer.Option(min=1, metavar="N", help="Take at most N rollouts.")]
Prompt = Annotated[_Column, typer.Option(metavar="NAME", help="The column of prompts.")]
Completion = Annotated[_Column, typer.Option(metavar="NAME", help="The column of completions.")]
Messages = Annotated[_Column, typer.Option(metavar="NAME", help="The column of whole chats.")]
Ids = Annotated[_Column, typer.Option(metavar="NAME", help="The column of token ids.")]
Mask = Annotated[_Column, typer.Option(metavar="NAME", help="The column that marks scored ids.")]
Reward = Annotated[_Column, typer.Option(metavar="NAME", help="The column of rewards.")]
Group = Annotated[_Column, typer.Option(metavar="NAME", help="The column that names groups.")]
Ignore = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A column not to read. Repeatable.")
]
ImageTokens = Annotated[
    int | None,
    typer.Option(min=1, max=100_000, metavar="N", help="The tokens of one image. Default: 1."),
]


@app.callback(invoke_without_command=True)
def _without_command(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", help="Say what was built, and whether this machine can run it."),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print that as JSON.")] = False,
) -> None:
    if not version:
        if as_json:
            context.fail("--json goes after a command, or with --version.")
        if context.invoked_subcommand is None:
            context.fail("Missing command.")
        return
    with working() as status, status.doing("Trying the kernels"):
        from treefold.cli import _version

        found = _version.report()
    if as_json:
        show_json(found)
    else:
        show(facts(_version.as_lines(found)))
    raise typer.Exit


@app.command()
def inspect(
    rollouts: Annotated[Path, typer.Argument(metavar="ROLLOUTS", help=_FILE, readable=False)],
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A hub name or a folder. Default: the model's, or else bytes."
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Say whether this model folds: a hub name, a folder or a config file. "
            "Its weights are not loaded.",
        ),
    ] = None,
    lines: Annotated[
        int, typer.Option(min=0, metavar="N", help="Draw the forest in at most N lines.")
    ] = 24,
    forks: Annotated[
        int, typer.Option(min=1, metavar="N", help="List the N costliest forks of each cause.")
    ] = 2,
    html: Annotated[
        Path | None,
        typer.Option(metavar="PAGE.html", readable=False, help="Also draw it all on one page."),
    ] = None,
    image_tokens: ImageTokens = None,
    skip: Skip = 0,
    limit: Limit = None,
    prompt_column: Prompt = None,
    completion_column: Completion = None,
    messages_column: Messages = None,
    ids_column: Ids = None,
    mask_column: Mask = None,
    ignore_column: Ignore = None,
    as_json: Json = False,
) -> None:
    """Show what rollouts share, the saving, and why it is not larger."""
    columns = Columns(
        prompt_column,
        completion_column,
        messages_column,
        ids_column,
        mask_column,
        ignored=tuple(ignore_column or ()),
    )
    if html and html.suffix.lower() not in (".html", ".htm"):  # it might be the rollouts
        raise UserError(f"--html takes the page to write, whose name ends in .html, not {html}")
    with working() as status:
        with status.doing("Reading"):
            reading = Source(rollouts, columns, skip, limit).read(rewards=False)
            from treefold.cli.inspect import _inspection, _page
        settings = _inspection.Settings(tokenizer, model, image_tokens, forks)
        inspection = _inspection.inspect(reading, settings, status)
        if html:
            _page.write(inspection, html)
    if as_json:
        show_json(inspection.as_json())
    else:
        show(*inspection.as_text(lines))


@app.command()
def compare(
    rollouts: Annotated[
        Path | None,
        typer.Argument(
            metavar="ROLLOUTS", help=f"{_FILE} Default: a built-in batch.", readable=False
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A hub name, a folder, or a config file for random weights. "
            "Default: a small random model.",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A hub name or a folder. Default: the model's, or bytes for random weights.",
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="cpu, cuda or cuda:N. Default: a GPU if there is one."),
    ] = None,
    dtype: Annotated[
        Dtype | None, typer.Option(help="Default: float32 on the CPU, bfloat16 on a GPU.")
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Tokens in a micro-batch, both ways. "
            "Default: four of the longest sequence, and at least 16384.",
        ),
    ] = None,
    image_tokens: ImageTokens = None,
    skip: Skip = 0,
    limit: Limit = None,
    prompt_column: Prompt = None,
    completion_column: Completion = None,
    messages_column: Messages = None,
    ids_column: Ids = None,
    mask_column: Mask = None,
    reward_column: Reward = None,
    group_column: Group = None,
    ignore_column: Ignore = None,
    as_json: Json = False,
) -> None:
    """Run one GRPO update folded and unfolded, and compare them."""
    columns = Columns(
        prompt_column,
        completion_column,
        messages_column,
        ids_column,
        mask_column,
        reward_column,
        group_column,
        tuple(ignore_column or ()),
    )
    with working() as status:
        with status.doing("Reading"):
            reading = Source(rollouts, columns, skip, limit).read(rewards=True)
            from treefold.cli import _compare, _comparison
        settings = _compare.Settings(
            model, tokenizer, device, dtype.value if dtype else None, max_tokens, image_tokens
        )
        result = _compare.compare(reading, settings, status)
    if as_json:
        show_json(_comparison.as_json(result))
    else:
        show(*_comparison.as_text(result))


app.add_typer(tune.app, name="tune")
app.command()(_layout.layout)
app.command()(_layout_plan.simulate)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # rollouts hold text that the locale may not
    try:
        app(prog_name="treefold")
    except UserError as error:
        sys.exit(f"Error: {printable(str(error))}")
    except MemoryError:
        sys.exit("Error: out of memory. For rollouts, take part of the file with --limit.")
