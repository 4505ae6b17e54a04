"""Judges what waits in some runs, and gathers the evidence for the next proposals."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from treefold._errors import UserError
from treefold.tune import diagnosis
from treefold.tune.judge import Judge, OutOfTime, finalists
from treefold.tune.search._run import Run, Stopwatch
from treefold.tune.search._settings import Feedback, Profiling
from treefold.tune.search._state import ROOT, Node
from treefold.tune.tasks import ModuleTask

# Says what is being done, for as long as the block lasts.
Doing = Callable[[str], contextlib.AbstractContextManager[None]]

_PROFILE_SECONDS = 120.0
_LEAST_PROFILE_SECONDS = 5.0  # with less, a profile would only be cut off
_MOST_FINALISTS = 4
_BUILDS_SHARE = 0.75  # of the time; then slow builds make way for what is ready
_UNFAIR = (
    "An earlier treefold timed this run's baselines on shared memory, so the speed-up may be too "
    "high. tune check gives the true one."
)


@dataclass
class Evaluator:
    judge: Judge
    deadline: float | None = None  # a value of time.monotonic()
    doing: Doing = lambda what: contextlib.nullcontext()

    def evaluate(self, runs: Sequence[Run], profiling: Profiling, *, energy: bool) -> list[str]:
        """Every run's verdicts come before any energy or profile. Returns whole runs' faults."""
        faults: dict[Run, str] = {}

        def each_run(step: Callable[[Run], None]) -> None:
            for run in runs:
                try:
                    if run not in faults:
                        step(run)
                except UserError as error:  # one broken task must not cost the others their turn
                    faults[run] = f"{run.folder}: {error}"

        with contextlib.ExitStack() as locks, contextlib.suppress(OutOfTime):
            stopwatch = Stopwatch()
            for run in runs:
                locks.enter_context(run.judging())
                run.stopwatch = stopwatch
                self.check_device(run)
            self._prepare(runs)
            # What a deadline has cut off goes last, or one hang would use up every evaluation.
            for turn in sorted({node.cut_offs for run in runs for node in run.state.nodes}):
                each_run(functools.partial(self._take_turn, turn=turn))
            if energy:
                each_run(self.meter)
            for run in runs:
                for node in [] if run in faults else _to_profile(run, profiling):
                    self.profile(run, node)
        return list(faults.values())

    def build(self, run: Run) -> None:
        """Compiles what waits, with no GPU. What does not compile gets its verdict now."""
        with run.judging(), self.doing(f"Compiling {run.name}"):
            run.stopwatch = Stopwatch()
            nodes = run.state.waiting()
            wholes = [run.whole(node.candidate) for node in nodes] + [run.whole(None)]
            verdicts = self.judge.build([(run.task, whole) for whole in wholes])
            for node, verdict in zip(nodes, verdicts, strict=False):
                if verdict is not None:
                    run.record("judged", node=node.number, verdict=verdict.to_json())

    def is_late(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline

    def check_device(self, run: Run) -> None:
        """On a CPU, every candidate of a GPU's run would fail for good."""
        for device in run.state.baselines:
            if (device == "cpu") != (self.judge.device == "cpu"):
                raise UserError(
                    f"{run.folder} was timed on {device}, and this is {self.judge.device_name}. "
                    "Evaluate it there, or only compile here with --build-only."
                )

    def _prepare(self, runs: Sequence[Run]) -> None:
        waiting = [(run.task, run.whole(n.candidate)) for run in runs for n in run.state.waiting()]
        new = [run.task for run in runs if self.judge.device_name not in run.state.baselines]
        now = time.monotonic()
        patience = self.deadline and now + _BUILDS_SHARE * (self.deadline - now)
        with self.doing("Compiling"):
            self.judge.prepare(waiting, new, self.deadline, patience)

    def _take_turn(self, run: Run, turn: int) -> None:
        """Judges what is built and was cut off at most `turn` times. The root is the baselines."""

        def is_due(node: Node) -> bool:
            whole = None if node.number == ROOT else run.whole(node.candidate)
            return node.cut_offs <= turn and self.judge.is_prepared(run.task, whole)

        def left() -> list[Node]:
            if self.judge.device_name not in run.state.baselines:
                return [*filter(is_due, [run.state.nodes[ROOT]])]
            return [*filter(is_due, run.state.waiting())]

        if self.is_late() or not left():
            return
        with contextlib.suppress(OutOfTime):
            self.judge_nodes(run, [*filter(is_due, run.state.waiting())])
        if unfinished := left():
            run.record("spent", tokens=0, cut_off=unfinished[0].number)

    def time_baselines(self, run: Run) -> None:
        device = self.judge.device_name
        if device not in run.state.baselines:
            with self.doing(f"Timing the baselines of {run.name}"):
                verdicts = self.judge.baselines(run.task, deadline=self.deadline)
            found = {name: verdict.to_json() for name, verdict in verdicts.items()}
            run.record("timed_baselines", device=device, verdicts=found, own_memory=True)

    def judge_nodes(self, run: Run, nodes: Sequence[Node]) -> None:
        self.time_baselines(run)
        if not nodes:
            return
        candidates = [run.whole(node.candidate) for node in nodes]
        is_module = isinstance(run.task, ModuleTask)
        is_unfair = is_module and self.judge.device_name in run.state.handicapped
        with self.doing(f"Judging {len(nodes)} of {run.name}"):
            for index, verdict in self.judge.judge(run.task, candidates, deadline=self.deadline):
                if verdict.right and is_unfair:
                    verdict = dataclasses.replace(verdict, notes=(*verdict.notes, _UNFAIR))
                run.record("judged", node=nodes[index].number, verdict=verdict.to_json())

    def meter(self, run: Run) -> None:
        """Measures the energy of the finalists and the baselines together, if one lacks it."""
        device = self.judge.device_name
        verdicts = run.state.verdicts_on(device)
        numbers = finalists(verdicts)[:_MOST_FINALISTS]
        if all(verdicts[number].energy for number in numbers):
            return
        names = [name for name, verdict in run.state.baselines[device].items() if verdict.right]
        wholes = [run.whole(run.state.nodes[number].candidate) for number in numbers]
        with self.doing(f"Measuring the energy of {run.name}"):
            energies = self.judge.energy(run.task, [*wholes, *names], deadline=self.deadline)
        found = {
            key: dataclasses.asdict(energy)
            for key, energy in zip([*numbers, *names], energies, strict=True)
            if energy
        }
        if found:
            run.record(
                "metered",
                device=device,
                nodes={number: found[number] for number in numbers if number in found},
                baselines={name: found[name] for name in names if name in found},
            )

    def profile(self, run: Run, node: Node) -> None:
        """Does nothing for a node that has a profile, has no use for one, or does not work."""
        if node.diagnosis or not node.speedup or run.state.settings.feedback is Feedback.none:
            return
        seconds = _PROFILE_SECONDS
        if self.deadline is not None:
            seconds = min(seconds, self.deadline - time.monotonic())
            if seconds < _LEAST_PROFILE_SECONDS:
                return
        candidate = None if node.number == ROOT else run.whole(node.candidate)
        try:
            with self.doing(f"Profiling candidate {node.number} of {run.name}"):
                profile = diagnosis.profile_candidate(
                    run.task, candidate, judge=self.judge, timeout=seconds
                )
            run.profile_path(node.number).parent.mkdir(exist_ok=True)
            profile.save(run.profile_path(node.number))
            found = diagnosis.diagnose(profile)
        except UserError as error:
            notes = [f"Profiling failed: {error}"]
            found = diagnosis.Report(roofline="", kernels=[], findings=[], notes=notes)
        if not self.is_late():  # else it was cut short
            run.record("profiled", node=node.number, diagnosis=found)


def _to_profile(run: Run, profiling: Profiling) -> list[Node]:
    if profiling is Profiling.none:
        return []
    if profiling is Profiling.best:
        return [run.state.best() or run.state.nodes[ROOT]]
    return sorted(run.state.nodes, key=lambda node: -(node.speedup or 0))
