"""A run as plain data, from which the terminal, the page and the JSON are all made."""

import dataclasses
import difflib
from typing import Any

from treefold.tune.judge import Verdict
from treefold.tune.search._prompt import gist, outcome
from treefold.tune.search._run import Run
from treefold.tune.search._settings import REPAIRS
from treefold.tune.search._state import ROOT, Node, State, median_ms

Summary = dict[str, Any]


def _cause(node: Node) -> str:
    if node.waits and node.cut_offs > 1:  # once is only bad luck
        return f"the deadline cut it off {node.cut_offs} times; allow more seconds than --timeout"
    return node.dropped or (gist(node.verdict.message) if node.verdict else "")


def describe_node(node: Node) -> Summary:
    verdict = node.verdict
    return {
        "candidate": node.number,
        "parent": node.parent,
        "outcome": verdict.outcome.value if verdict else outcome(node),
        "label": outcome(node),
        "speedup": node.speedup,
        "note": node.note if node.number != ROOT else "the task's own code",
        "author": node.author,
        "parameters": dict(node.candidate.parameters) if node.candidate else {},
        "cause": _cause(node),
        "verdict": verdict.to_json() if verdict else None,
    } | ({"outcome": "start", "label": "start", "speedup": None} if node.number == ROOT else {})


def summarise(run: Run) -> Summary:
    state = run.state
    best = state.best()
    dead = [statistics.dead for statistics in state.tree.statistics(REPAIRS)]
    return {
        "task": run.name,
        "precision": run.task.precision.value,
        "settings": {key: getattr(it, "value", it) for key, it in vars(state.settings).items()},
        "budget": dataclasses.asdict(state.budget),
        "spent": {
            "candidates": state.candidates,
            "minutes": state.seconds / 60,
            "tokens": state.tokens,
        },
        "best": _describe_best(run, best) if best else None,
        "baselines": [
            {"name": name, "verdict": verdict.to_json(), "speedup": _speedup(best, verdict)}
            for baselines in state.baselines.values()
            for name, verdict in baselines.items()
        ],
        "tree": [
            describe_node(node)
            | {"depth": depth, "dead": dead[node.number], "plan": node.plan}
            | {"diagnosis": node.diagnosis}
            for node, depth in _depth_first(state)
        ],
    }


def _speedup(best: Node | None, baseline: Verdict) -> float | None:
    if best and best.verdict and baseline.right and baseline.device == best.verdict.device:
        return median_ms(baseline) / median_ms(best.verdict)
    return None


def _describe_best(run: Run, best: Node) -> Summary:
    return describe_node(best) | {
        "parameters": dict(run.whole(best.candidate).parameters),
        "lineage": [node.number for node in run.state.lineage(best)],
        "diff": diff(run, run.state.nodes[ROOT], best),
    }


def diff(run: Run, old: Node, new: Node) -> str:
    before, after = run.whole(old.candidate).files, run.whole(new.candidate).files
    return "\n".join(
        line
        for name, text in after.items()
        for line in difflib.unified_diff(
            before.get(name, "").splitlines(),
            text.splitlines(),
            f"a/{name}",
            f"b/{name}",
            lineterm="",
        )
    )


def _depth_first(state: State) -> list[tuple[Node, int]]:
    children: dict[int | None, list[Node]] = {}
    for node in state.nodes:
        children.setdefault(node.parent, []).append(node)
    order, stack = [], [(state.nodes[ROOT], 0)]
    while stack:
        node, depth = stack.pop()
        order.append((node, depth))
        stack += [(child, depth + 1) for child in reversed(children.get(node.number, []))]
    return order
