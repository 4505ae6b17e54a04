"""`tune run`, the whole loop, and `tune mcp`, which leaves it to an agent."""

import shlex
import sys
from enum import Enum
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated

import typer

from treefold._errors import UserError
from treefold.cli._options import Json
from treefold.cli._terminal import printable, show, show_json, working
from treefold.cli.tune import _options as judging
from treefold.cli.tune import _report
from treefold.cli.tune import _search_options as options

if TYPE_CHECKING:
    from treefold.tune.proposers._chat import Endpoint
    from treefold.tune.search._loop import Proposer
    from treefold.tune.search._state import Node

_DEFAULT_CANDIDATES = 30


class Api(str, Enum):
    openai = "openai"
    responses = "openai-responses"
    completions = "openai-chat"
    anthropic = "anthropic"


def run(
    task: options.TaskOrRun,
    output: options.Output = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Propose with this model.")
    ] = None,
    command: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Propose with a shell command: prompt in, reply out."),
    ] = None,
    grid: Annotated[bool, typer.Option("--grid", help="Propose the task's parameters.")] = False,
    api: Annotated[
        Api,
        typer.Option(help="The server's protocol. openai is Responses at OpenAI, chat elsewhere."),
    ] = Api.openai,
    base_url: Annotated[
        str | None, typer.Option(metavar="URL", help="The server. Default: the API's own.")
    ] = None,
    reply_tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="The longest reply of the model.")
    ] = 16384,
    reply_seconds: Annotated[
        float, typer.Option(min=0, max=1e6, metavar="S", help="The longest wait for one reply.")
    ] = 600,
    retries: Annotated[
        int, typer.Option(min=0, metavar="N", help="Tries after a rate limit or a timeout.")
    ] = 6,
    tools: Annotated[bool, typer.Option(help="Let the model call tools.")] = True,
    parallel: Annotated[
        int, typer.Option(min=1, max=256, metavar="N", help="Proposals in a round.")
    ] = 1,
    candidates: options.Candidates = None,
    minutes: options.Minutes = None,
    tokens: options.Tokens = None,
    precision: judging.AllowedPrecision = None,
    search: options.Search = None,
    feedback: options.FeedbackKind = None,
    exploration: options.Exploration = None,
    seed: options.Seed = None,
    energy: options.EnergySeconds = 5,
    device: judging.Device = None,
    cache: judging.Cache = None,
    timeout: judging.Timeout = judging.TIMEOUT,
    build_timeout: judging.BuildTimeout = judging.BUILD_TIMEOUT,
    no_compile: judging.NoCompile = False,
    as_json: Json = False,
) -> None:
    """Search for a faster kernel. The same command goes on with a run that was stopped.

    With no budget it tries 30 candidates. Keys come from OPENAI_API_KEY or ANTHROPIC_API_KEY.
    """
    from treefold.tune.judge import Judge
    from treefold.tune.proposers._chat import Endpoint
    from treefold.tune.report._summary import summarise
    from treefold.tune.search import _loop
    from treefold.tune.search._evaluate import Evaluator
    from treefold.tune.search._run import open_run

    if bool(model) + bool(command) + grid != 1:
        raise UserError("give one proposer: --model NAME, --command TEXT or --grid.")
    proposer = None
    if model:
        endpoint = Endpoint(model, base_url, reply_tokens, reply_seconds, retries)
        proposer = _model_proposer(api, endpoint, tools)
    elif command:
        proposer = _command_proposer(command, reply_seconds)

    settings = {"search": search, "feedback": feedback, "exploration": exploration, "seed": seed}
    budget = {"candidates": candidates, "minutes": minutes, "tokens": tokens}
    opened = open_run(task, output, precision, settings, budget)
    limits = opened.state.budget
    if limits.candidates is None and limits.minutes is None and not (model and limits.tokens):
        opened.set_budget({"candidates": opened.state.candidates + _DEFAULT_CANDIDATES})
    rules = judging.settings(device, cache, None, timeout, build_timeout, no_compile, energy)
    with working() as status, Judge(rules) as judge:
        evaluator = Evaluator(judge, doing=lambda what: status.doing(printable(what)))
        ending = _loop.search(
            opened, proposer, evaluator, width=parallel, energy=energy > 0, on_settled=_announce
        )
    summary = summarise(opened)
    if as_json:
        show_json({"run": str(opened.folder), "ended": ending} | summary)
    else:
        last = printable(f"The run in {opened.folder} has ended: {ending}.")
        show(*_report.as_text(summary, _report.LINES), last)


def _announce(node: "Node") -> None:
    from treefold.tune.report._summary import describe_node

    print(_report.node_line(describe_node(node)).plain, file=sys.stderr, flush=True)


def _model_proposer(api: Api, endpoint: "Endpoint", use_tools: bool) -> "Proposer":
    from treefold.tune.proposers._model import ModelProposer

    author = f"the model {endpoint.model}"
    if api is Api.anthropic:
        from treefold.tune.proposers._anthropic import AnthropicChat

        return ModelProposer(AnthropicChat(endpoint), author, use_tools)
    from treefold.tune.proposers._openai import openai_chat

    responses = None if api is Api.openai else api is Api.responses
    return ModelProposer(openai_chat(endpoint, responses), author, use_tools)


def _command_proposer(command: str, seconds: float) -> "Proposer":
    from treefold.tune.proposers._command import CommandProposer

    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UserError(f"cannot read --command: {error}.") from error
    # Only the program's name goes into the log: its variables and arguments may hold a key.
    program = next((PurePath(word).name for word in words if "=" not in word), "sh")
    return CommandProposer(command, seconds, f"the command {program}")


def mcp(
    device: judging.Device = None,
    cache: judging.Cache = None,
    timeout: judging.Timeout = judging.TIMEOUT,
    build_timeout: judging.BuildTimeout = judging.BUILD_TIMEOUT,
    no_compile: judging.NoCompile = False,
) -> None:
    """Serve the steps, the diagnosis and the code search to an agent, over MCP on stdio."""
    from treefold.tune._mcp import serve

    serve(judging.settings(device, cache, None, timeout, build_timeout, no_compile))
