"""Poses each call's inputs in memory that a runner shares, and marks what comes back."""

import pickle

import torch

from treefold.tune.judge._messages import Answer, Mark, Setup, Survey, Trial
from treefold.tune.judge._verdict import Failure, Outcome
from treefold.tune.judge.worker._call import named_arguments
from treefold.tune.judge.worker._extensions import use_cache
from treefold.tune.judge.worker._marker import Marker, comparable
from treefold.tune.judge.worker._memory import Shared, Slot, bits, lay_out
from treefold.tune.judge.worker._question import Question
from treefold.tune.judge.worker._reference import Reference, Run
from treefold.tune.judge.worker._trees import mapped, tensors


class Referee:
    def load(self, setup: Setup) -> Survey:
        use_cache(setup)
        self._setup = setup
        self._reference = Reference(setup)
        self._shared: Shared | None = None
        return self._reference.survey()

    def begin(self) -> None:
        """Starts on a new subject."""
        self._run: Run | None = None
        self._reference.forget()
        torch.cuda.empty_cache()
        self._marker = Marker(self._reference, self._setup.precision)

    def pose(self, trial: Trial) -> bytes:
        self._run = None
        self._run = run = self._reference.run(trial)
        given = [run.arguments, run.state, run.upstream]
        inputs = tensors(given)
        names = [name for name, value in run.results.items() if torch.is_tensor(value)]
        slots, size = lay_out([*inputs, *(run.results[name] for name in names)])
        if not self._shared or self._shared.size < size:
            # The runner still has the old memory open, so it stays until this process ends.
            self._shared = Shared(self._setup.device, size * (2 if self._shared else 1))
        shared, remaining = self._shared, iter(slots)
        for slot, tensor in zip(slots, inputs, strict=False):
            bits(shared.tensor(slot)).copy_(bits(tensor))
        self._slots = dict(zip(names, slots[len(inputs) :], strict=True))
        for slot in self._slots.values():
            bits(shared.tensor(slot)).fill_(-1)
        self._synchronize()
        self._question = Question(
            run.seed,
            trial.shape,
            shared.size,
            shared.handle,
            mapped(given, torch.Tensor, lambda _: next(remaining)),
            run.differentiated,
            {name: self._slots.get(name) for name in run.results},
            self._reference.narrowest,
        )
        return pickle.dumps(self._question)

    def _synchronize(self) -> None:
        if self._setup.device == "cuda":
            torch.cuda.synchronize()

    def _check_writes(self, run: Run, shared: Shared) -> None:
        arguments, _, upstream = mapped(self._question.inputs, Slot, shared.tensor)
        old = named_arguments(run.arguments) | run.upstream
        for name, now in (named_arguments(arguments) | upstream).items():
            may_change = name in run.results and name not in upstream
            if not may_change and not torch.equal(bits(now), bits(old[name])):
                what = f"the gradient that it is given for {name}" if name in upstream else name
                raise Failure(Outcome.wrong, f"It overwrites {what}; the reference does not.")

    def mark(self, answer: Answer) -> Mark:
        assert self._shared
        assert self._run
        run, shared = self._run, self._shared
        self._check_writes(run, shared)
        values, marks = iter(answer.values), [Mark(0, 0)]
        for name, expected in run.results.items():
            if name in self._slots:
                actual = shared.tensor(self._slots[name]).to(expected.device)
                marks.append(self._marker.mark(run, name, actual))
            elif type(value := next(values)) is float and type(expected) is float:
                marks.append(self._marker.mark(run, name, comparable(value)))
            elif type(value) is not type(expected) or value != expected:
                raise Failure(Outcome.wrong, f"{name} is {value!r} and should be {expected!r}.")
        self._synchronize()
        return Mark(max(mark.error for mark in marks), max(mark.tolerance for mark in marks))
