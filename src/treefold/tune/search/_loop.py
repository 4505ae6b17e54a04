"""The whole loop: propose, judge and profile, round after round, until a budget is spent."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.pool import ThreadPool

from treefold._errors import UserError
from treefold.tune.judge import OutOfTime
from treefold.tune.search._evaluate import Evaluator
from treefold.tune.search._grid import submit_points
from treefold.tune.search._run import Run, Stopwatch
from treefold.tune.search._state import Node
from treefold.tune.search._steps import open_nodes

# Submits a candidate for an open node by the deadline, a value of time.monotonic().
Proposer = Callable[[Run, Node, float | None], None]

_MOST_DROPS = 5  # in a row; by then the proposer is broken, and more tries only cost money
_GRACE_SECONDS = 2.0  # for a proposer to end its own processes after the deadline


class NoProposal(Exception):
    """The proposer gave nothing usable this time. The message says why."""


class BudgetSpent(Exception):
    """The node stays open, for a run that goes on with a larger budget."""


def search(
    run: Run,
    proposer: Proposer | None,
    evaluator: Evaluator,
    *,
    width: int,
    energy: bool,
    on_settled: Callable[[Node], None],
) -> str:
    """Takes `width` proposals a round, from the grid if there is no proposer. Says why it ended."""
    with run.judging():
        evaluator.check_device(run)
        run.stopwatch = Stopwatch()
        if (minutes := run.state.budget.minutes) is not None:
            evaluator.deadline = time.monotonic() + 60 * minutes - run.state.seconds
        with contextlib.suppress(OutOfTime):
            _take_rounds(run, proposer, evaluator, width, on_settled)
        run.record("spent", tokens=0)  # the time of whatever the deadline cut off
        budget = "minutes" if evaluator.is_late() else run.state.exhausted()
        evaluator.deadline = None
        if energy:
            evaluator.meter(run)
        if proposer and (best := run.state.best()):
            evaluator.profile(run, best)
    return f"the budget of {budget} is spent" if budget else "every point has been tried"


def _take_rounds(
    run: Run,
    proposer: Proposer | None,
    evaluator: Evaluator,
    width: int,
    on_settled: Callable[[Node], None],
) -> None:
    nodes = run.state.waiting()
    drops = 0
    while not evaluator.is_late():
        evaluator.judge_nodes(run, run.state.waiting())
        for node in nodes:
            if node.verdict or node.dropped:
                on_settled(node)
                drops = drops + 1 if node.dropped else 0
        if drops >= _MOST_DROPS:
            reason = next(node.dropped for node in nodes[::-1] if node.dropped)
            raise UserError(f"{drops} proposals in a row failed. The last: {reason}")
        state = run.state
        if state.spent() or (state.exhausted() and not any(node.is_open for node in state.nodes)):
            return
        nodes = open_nodes(run, width) if proposer else submit_points(run, width)
        if not nodes:
            return
        if proposer:
            _propose(run, proposer, evaluator, nodes)


def _propose(run: Run, proposer: Proposer, evaluator: Evaluator, nodes: list[Node]) -> None:
    for node in nodes:  # only now, as most candidates never become a parent
        evaluator.profile(run, run.state.nodes[node.parent or 0])
    deadline = evaluator.deadline

    def fill(node: Node) -> None:
        try:
            proposer(run, node, deadline)
        except BudgetSpent:
            pass
        except NoProposal as refusal:
            with run.exclusive():
                if node.is_open:
                    run.record("dropped", node=node.number, reason=str(refusal))

    # Unlike an executor's, this pool's threads do not hold up Ctrl-C or the deadline.
    with ThreadPool(len(nodes)) as pool, evaluator.doing("Waiting for the proposer"):
        seconds = None if deadline is None else deadline + _GRACE_SECONDS - time.monotonic()
        try:
            pool.map_async(fill, nodes, chunksize=1).get(seconds)
        except multiprocessing.TimeoutError:
            raise OutOfTime from None
