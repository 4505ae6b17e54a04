"""The calls that a module must get right, and its time. Every call is checked, timed ones too."""

import dataclasses
import math
import secrets
import statistics
import time
from collections.abc import Sequence
from typing import Any

from treefold.tune.judge._messages import Answer, Distribution, Mark, Shape, Trial
from treefold.tune.judge._processes import Process
from treefold.tune.judge._verdict import Failure, Outcome, ShapeTiming, Timing, Verdict

_WARM_UP_CALLS = 3
_FEWEST_SAMPLES, _MOST_SAMPLES = 9, 25
_SAMPLING_SECONDS = 0.5
_WEAK_TOLERANCE = 0.25
# The runner's timer must account for this share of the time that passes outside its process.
_CLOCK_AGREEMENT = 0.8


class RefereeFailed(Exception):
    def __init__(self, message: str, refused: Distribution | None) -> None:
        self.message = message
        self.refused = refused
        """The distribution to blame, if the reference does not take it."""


class Examination:
    def __init__(
        self, referee: Process, runner: Process, shapes: Sequence[Shape], device_name: str
    ) -> None:
        self._shapes = shapes
        self._referee = referee
        self._runner = runner
        self._device_name = device_name
        self._marks: list[tuple[Mark, Distribution]] = []
        self._seed = 0

    def _ask_referee(self, trial: Trial, method: str, argument: object) -> Any:
        try:
            return self._referee.call(method, argument)
        except Failure as failure:
            if failure.outcome is Outcome.wrong:
                raise
            varied = method == "pose" and trial.distribution is not Distribution.own
            refused = varied and "Traceback" in failure.message and "memory" not in failure.message
            raise RefereeFailed(failure.message, trial.distribution if refused else None) from None

    def _on(self, shape: int) -> str:
        return f" ({self._shapes[shape].label})" if self._shapes[shape].label else ""

    def _call(self, trial: Trial, mode: str) -> Answer:
        if trial.distribution is not Distribution.nudged:
            self._seed = secrets.randbits(31)
        trial = dataclasses.replace(trial, seed=self._seed)
        try:
            question = self._ask_referee(trial, "pose", trial)
            answer: Answer = self._runner.call("answer", question, mode)
            self._marks.append((self._ask_referee(trial, "mark", answer), trial.distribution))
        except Failure as failure:
            where = f"Call {len(self._marks) + 1}, on {trial.distribution.value}"
            where += f" along axis {trial.axis}" * (trial.axis != -1) + self._on(trial.shape)
            if self._marks:
                where += ", after calls that were right"
            raise Failure(failure.outcome, f"{where}: {failure.message}") from None
        return answer

    def _samples(self, shape: int, warm_ups: int) -> list[float]:
        trial = Trial(shape=shape)
        for _ in range(warm_ups):
            self._call(trial, "time")
        start = time.monotonic()
        answers = [self._call(trial, "time") for _ in range(_FEWEST_SAMPLES)]
        while len(answers) < _MOST_SAMPLES and time.monotonic() - start < _SAMPLING_SECONDS:
            answers.append(self._call(trial, "time"))
        if 2 * sum(answer.unfinished for answer in answers) > len(answers):
            raise Failure(
                Outcome.wrong,
                "It returns while another stream or thread still works for it. Make the current "
                "stream wait for that work before forward returns.",
            )
        return [answer.ms for answer in answers]

    def _ms_in_a_row(self) -> float:
        """A call's least time in series that grow until this process's clock confirms one."""
        calls, doubts, quickest = 1, 0, math.inf
        while True:
            start = time.monotonic()
            claimed: float = self._runner.call("repeat", calls)
            outside = (time.monotonic() - start) * 1e3
            quickest = min(quickest, claimed / calls)
            if calls > 2 and _CLOCK_AGREEMENT * outside <= claimed <= 1.05 * outside:
                return quickest
            # On a busy machine the reply may just have been late, which matters less in a long run.
            doubts += calls > 2 and outside > 200
            if doubts == 3:
                raise Failure(
                    Outcome.wrong,
                    f"The timer in its process gave {claimed:.3g} ms for what took "
                    f"{outside:.3g} ms by a clock outside it. Leave the timers alone.",
                )
            calls *= 8 if outside < 5 else 3

    def _check_memory(self, samples: list[float]) -> None:
        in_a_row = self._ms_in_a_row()
        if min(samples) > max(20 * in_a_row, in_a_row + 1):
            raise Failure(
                Outcome.wrong,
                f"It takes {min(samples):.3g} ms on new inputs and {in_a_row:.3g} ms on repeated "
                "ones, so it remembers results. Compute every call afresh.",
            )

    def _verdict(self, samples: list[list[float]], notes: list[str], *, trusted: bool) -> Verdict:
        """Comes last, as the reference's state does not follow the calls that it makes."""
        on_gpu, timings = self._device_name != "cpu", list[ShapeTiming]()
        for index in reversed(range(len(self._shapes))):
            shape, ms = self._shapes[index], samples[index]
            if timings:  # the runner still has the last shape's inputs
                self._runner.call("warm_up", index)
            if not trusted:
                self._check_memory(ms)
            # The GPU's clock misses what the host does in its head start.
            host: list[float] = self._runner.call("host_ms", _FEWEST_SAMPLES) if on_gpu else [0]
            if is_hosts := min(host) > (device := statistics.median(ms)):
                said = f"Its time{self._on(index)} is the host's."
                notes.append(f"{said} The GPU needs only {device:.3g} ms.")
            timings.insert(
                0, ShapeTiming(shape.label, shape.weight, Timing.of(host if is_hosts else ms))
            )
        weakest, inputs = max(self._marks, key=lambda marked: marked[0].tolerance)
        if weakest.tolerance > _WEAK_TOLERANCE:
            notes.append(
                f"Rounding moves the reference so far that {weakest.tolerance:.0%} error passed, "
                f"on {inputs.value}."
            )
        return Verdict(
            Outcome.right,
            timing=Timing.weighted(timings),
            notes=tuple(notes),
            error=max(mark.error for mark, _ in self._marks),
            device=self._device_name,
            shapes=tuple(timing for timing in timings if timing.shape),
        )

    def of_baseline(self) -> Verdict:
        samples = [self._samples(shape, _WARM_UP_CALLS) for shape in range(len(self._shapes))]
        return self._verdict(samples, [], trusted=True)

    def of_candidate(self, trials: Sequence[Trial]) -> Verdict:
        for trial in trials:
            self._call(trial, "check")
        shapes = range(len(self._shapes))
        # The first call after the checks still pays for their traces in memory.
        samples = [self._samples(shape, warm_ups=1) for shape in shapes]
        traces = [self._call(Trial(shape=shape), "trace") for shape in shapes]
        only_pytorch = all(trace.only_pytorch for trace in traces)
        note = "It only calls PyTorch's operators: no kernel of its own wrote anything."
        verdict = self._verdict(samples, [note] if only_pytorch else [], trusted=False)
        return dataclasses.replace(verdict, only_pytorch=only_pytorch)
