"""What a run's events add up to."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from treefold import _tune
from treefold.tune import judge
from treefold.tune.diagnosis import Report
from treefold.tune.judge import Energy, Verdict
from treefold.tune.search._log import Event
from treefold.tune.search._settings import Budget, Settings
from treefold.tune.tasks import Candidate

ROOT = 0


@dataclass
class Node:
    number: int
    parent: int | None
    plan: str = ""
    candidate: Candidate | None = None  # all that differs from the task's own code
    note: str = ""
    author: str = ""
    dropped: str = ""  # why it was never written
    cut_offs: int = 0  # how often a deadline ended its judging
    verdict: Verdict | None = None
    speedup: float | None = None  # over the fastest baseline on the same device
    diagnosis: Report | None = None

    @property
    def is_open(self) -> bool:
        return self.candidate is None and not self.dropped

    @property
    def waits(self) -> bool:
        return self.number != ROOT and self.candidate is not None and self.verdict is None

    @property
    def failed(self) -> bool:
        return self.verdict is not None and not self.verdict.right


def median_ms(verdict: Verdict) -> float:
    if verdict.timing is None:
        raise ValueError("a right verdict has no timing")
    return verdict.timing.median_ms


def _read_diagnosis(found: dict[str, Any]) -> Report:
    return Report(
        roofline=str(found.get("roofline", "")),
        kernels=list(found["kernels"]),
        findings=list(found["findings"]),
        notes=list(found["notes"]),
    )


@dataclass
class State:
    settings: Settings
    budget: Budget = field(default_factory=Budget)
    nodes: list[Node] = field(
        default_factory=lambda: [Node(ROOT, None, candidate=Candidate({}, {}), speedup=1.0)]
    )
    baselines: dict[str, dict[str, Verdict]] = field(default_factory=dict)  # by device, by name
    handicapped: set[str] = field(default_factory=set)  # devices with baselines on shared memory
    tokens: int = 0
    seconds: float = 0.0
    tree: _tune.Tree = field(default_factory=_tune.Tree)

    def apply(self, event: Event) -> None:
        """Raises KeyError, TypeError or ValueError for an event that makes no sense here."""
        match event["event"]:
            case "budgeted":
                self.budget = Budget(**event["budget"])
            case "opened":
                if event["node"] != len(self.nodes):
                    raise ValueError(f"candidate {len(self.nodes)} should come next")
                self.nodes.append(Node(self.tree.add(event["parent"]), event["parent"]))
            case "planned":
                self.node(event["node"]).plan = str(event["plan"])
            case "submitted":
                node = self._open_node(event["node"])
                node.candidate = Candidate.from_json(event["candidate"])
                node.note, node.author = str(event["note"]), str(event["author"])
            case "dropped":
                self._open_node(event["node"]).dropped = str(event["reason"])
                self.tree.drop(event["node"])
            case "timed_baselines":
                self.baselines[event["device"]] = {
                    name: Verdict.from_json(verdict) for name, verdict in event["verdicts"].items()
                }
                if not event.get("own_memory"):
                    self.handicapped.add(event["device"])
            case "judged":
                self._settle(self.node(event["node"]), Verdict.from_json(event["verdict"]))
            case "profiled":
                self.node(event["node"]).diagnosis = _read_diagnosis(event["diagnosis"])
            case "metered":
                self._attach_energy(event)
            case "spent":
                self.tokens += int(event["tokens"])
                if "cut_off" in event:
                    self.node(event["cut_off"]).cut_offs += 1
            case other:
                raise ValueError(f"{other!r} is no event")
        self.seconds += float(event.get("seconds", 0))

    def node(self, number: int) -> Node:
        if not 0 <= number < len(self.nodes):
            raise ValueError(f"there is no candidate {number}")
        return self.nodes[number]

    def _open_node(self, number: int) -> Node:
        node = self.node(number)
        if not node.is_open:
            raise ValueError(f"candidate {number} is not open")
        return node

    def _settle(self, node: Node, verdict: Verdict) -> None:
        if not node.waits:
            raise ValueError(f"candidate {node.number} is not waiting for a verdict")
        if verdict.right:
            baselines = self.baselines[verdict.device].values()
            node.speedup = min(median_ms(v) for v in baselines if v.right) / median_ms(verdict)
            self.tree.succeed(node.number, node.speedup)
        else:
            self.tree.fail(node.number)
        node.verdict = verdict

    def _attach_energy(self, event: Event) -> None:
        for number, energy in event["nodes"].items():
            node = self.node(int(number))
            if node.verdict is None:
                raise ValueError(f"candidate {number} has no verdict")
            node.verdict = dataclasses.replace(node.verdict, energy=Energy(**energy))
        baselines = self.baselines[event["device"]]
        for name, energy in event["baselines"].items():
            baselines[name] = dataclasses.replace(baselines[name], energy=Energy(**energy))

    @property
    def candidates(self) -> int:
        """Those written or being written."""
        return sum(not node.dropped for node in self.nodes[1:])

    def waiting(self) -> list[Node]:
        return [node for node in self.nodes if node.waits]

    def verdicts_on(self, device: str) -> dict[int, Verdict]:
        return {n.number: n.verdict for n in self.nodes if n.verdict and n.verdict.device == device}

    def best(self) -> Node | None:
        """Times from two devices do not compare, so speed-ups choose the device."""
        working = [node for node in self.nodes[1:] if node.speedup]
        leader = max(working, key=lambda node: node.speedup or 0, default=None)
        if leader is None or leader.verdict is None:
            return None
        number = judge.best(self.verdicts_on(leader.verdict.device))
        return None if number is None else self.nodes[number]

    def lineage(self, node: Node) -> list[Node]:
        """From the root down to `node`."""
        nodes = [node]
        while (parent := nodes[-1].parent) is not None:
            nodes.append(self.nodes[parent])
        return nodes[::-1]

    def aim(self, node: Node) -> str:
        """Its note or, for a repair, that of the idea which it repairs."""
        while node.parent is not None and self.nodes[node.parent].failed:
            node = self.nodes[node.parent]
        return node.note

    def spent(self) -> str | None:
        """The budget of minutes or tokens that has run out, if any."""
        if self.budget.minutes is not None and self.seconds >= 60 * self.budget.minutes:
            return "minutes"
        if self.budget.tokens is not None and self.tokens >= self.budget.tokens:
            return "tokens"
        return None

    def exhausted(self) -> str | None:
        """The budget that allows no further candidate, if any."""
        if self.budget.candidates is not None and self.candidates >= self.budget.candidates:
            return "candidates"
        return self.spent()
