"""What a proposer is told: the parent, what the judge and the profiler said of it, the memory."""

import re
from dataclasses import dataclass

from treefold.tune import diagnosis
from treefold.tune.judge import Verdict
from treefold.tune.search._run import Run
from treefold.tune.search._settings import Feedback
from treefold.tune.search._state import ROOT, Node, median_ms
from treefold.tune.tasks import spelled

_MEMORY = 5  # entries of each kind


@dataclass(frozen=True)
class Assignment:
    number: int
    parent: int
    is_repair: bool
    task: str
    source: str  # the parent's
    situation: str

    @property
    def prompt(self) -> str:
        return f"# Task\n\n{self.task}\n\n{self.source}\n\n{self.situation}"

    def to_json(self) -> dict[str, object]:
        return {
            "candidate": self.number,
            "parent": self.parent,
            "repair": self.is_repair,
            "source": self.source,
            "situation": self.situation,
        }


def assignment(run: Run, node: Node) -> Assignment:
    assert node.parent is not None
    parent = run.state.nodes[node.parent]
    sections = {
        "Verdict": _verdict(run, parent),
        "Profile": _profile(run, parent),
        "Earlier attempts": _memory(run, node),
        "Your job": _job(parent),
    }
    situation = "\n\n".join(f"# {title}\n\n{text}" for title, text in sections.items() if text)
    return Assignment(
        node.number,
        parent.number,
        parent.failed,
        run.task.describe(),
        _source(run, parent),
        situation,
    )


def fenced(text: str, label: str = "") -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{label}\n{text.rstrip()}\n{fence}"


def outcome(node: Node) -> str:
    """In a few words."""
    if node.speedup:
        return f"{node.speedup:.2f}x"
    if node.verdict:
        return str(node.verdict.outcome.value).replace("_", " ")
    return "dropped" if node.dropped else "open" if node.is_open else "waiting"


def _source(run: Run, parent: Node) -> str:
    if parent.number == ROOT or parent.candidate is None:
        return "# Current code\n\nThe task's own, as above."
    parts = [f"# Current code\n\nCandidate {parent.number}: {parent.note}"]
    parts += [f"File: {name}\n{fenced(text)}" for name, text in parent.candidate.files.items()]
    parameters = run.whole(parent.candidate).parameters
    parts += [f"Set: {name}={spelled(value)}" for name, value in parameters.items()]
    return "\n\n".join(parts)


def _on_shape(run: Run, verdict: Verdict, index: int) -> str:
    own = verdict.shapes[index]
    rivals = [
        f"; {name} {baseline.shapes[index].timing.median_ms:.4g} ms"
        for name, baseline in run.state.baselines.get(verdict.device, {}).items()
        if baseline.shapes
    ]
    return f"On {own.shape}: {own.timing.median_ms:.4g} ms{''.join(rivals)}."


def _verdict(run: Run, parent: Node) -> str:
    state, verdict = run.state, parent.verdict
    if verdict and not verdict.right:
        aim = state.aim(parent)
        return f"It fails ({outcome(parent)}). Its aim: {aim}\n\n{fenced(verdict.message)}"
    lines = []
    if verdict:
        lines += [
            f"It is right and takes {median_ms(verdict):.4g} ms: a speed-up of {outcome(parent)} "
            "over the fastest baseline.",
            *(_on_shape(run, verdict, index) for index in range(len(verdict.shapes))),
            *verdict.notes,
        ]
    for device, baselines in state.baselines.items():
        times = [f"{name} {median_ms(v):.4g} ms" for name, v in baselines.items() if v.right]
        lines.append(f"Baselines on {device}: {', '.join(times)}.")
    if (best := state.best()) and best is not parent:
        lines.append(f"The best so far is candidate {best.number}, at {outcome(best)}: {best.note}")
    return "\n".join(lines)


def _profile(run: Run, parent: Node) -> str:
    feedback = run.state.settings.feedback
    if feedback is Feedback.none or parent.diagnosis is None:
        return ""
    if feedback is Feedback.tools:
        return diagnosis.as_text(parent.diagnosis)
    path = run.profile_path(parent.number)
    return diagnosis.raw_metrics(diagnosis.load([path])) if path.exists() else ""


def _memory(run: Run, node: Node) -> str:
    nodes = run.state.nodes
    memory = run.state.tree.recall(node.number, _MEMORY)
    lists = {
        "Already tried on the current code": [_attempt(nodes[n]) for n in memory.siblings],
        "What helped elsewhere, against the code that it changed": [
            f"{run.state.aim(nodes[lesson.node])} ({lesson.gain:.2f}x)" for lesson in memory.helped
        ],
        "What made it slower": [
            f"{run.state.aim(nodes[lesson.node])} ({lesson.gain:.2f}x)" for lesson in memory.hurt
        ],
        "What failed": [_attempt(nodes[number]) for number in memory.failed],
    }
    return "\n\n".join(
        "\n- ".join([f"{title}:", *filter(None, entries)])
        for title, entries in lists.items()
        if any(entries)
    )


def _attempt(node: Node) -> str:
    if node.is_open:
        return node.plan and f"{node.plan.splitlines()[0]} (being written)"
    cause = f": {gist(node.verdict.message)}" if node.verdict and node.failed else ""
    return f"{node.note} ({outcome(node)}{cause})"


def gist(message: str) -> str:
    """One line of a verdict's message: a compiler's first error, if it has one."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    return next((line for line in lines if "error:" in line.lower()), "".join(lines[:1]))[:200]


def _job(parent: Node) -> str:
    if parent.failed:
        return "Repair the current code. Keep its aim, and change only what the failure needs."
    return "Make the current code faster, with one idea that has not been tried on it."
