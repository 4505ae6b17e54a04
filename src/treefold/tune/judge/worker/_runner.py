"""Holds one candidate or baseline, and calls it."""

import contextlib
import fcntl
import gc
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from treefold.tune.judge._messages import Answer, Setup
from treefold.tune.judge._verdict import Failure, Outcome
from treefold.tune.judge.worker._extensions import use_cache
from treefold.tune.judge.worker._guards import Guard
from treefold.tune.judge.worker._memory import Borrowed, Shared, poison_gpu, poisoned_heap
from treefold.tune.judge.worker._models import Workshop, candidate_class, seed_all, weights
from treefold.tune.judge.worker._operators import Authorship
from treefold.tune.judge.worker._question import Question
from treefold.tune.judge.worker._stopwatch import CpuStopwatch, GpuStopwatch
from treefold.tune.judge.worker._trees import leaves, tensors
from treefold.tune.tasks import Precision

_PLAIN_VALUES = (bool, int, float, complex, str, type(None))


def _wrong(message: str) -> Failure:
    return Failure(Outcome.wrong, message)


class Runner:
    def load(self, setup: Setup, device_lock: Path | None = None) -> None:
        use_cache(setup)
        self.workshop = workshop = Workshop(setup)
        self._on_gpu = setup.device == "cuda"
        self._stopwatch = GpuStopwatch() if self._on_gpu else CpuStopwatch()
        self._shared: Shared | None = None
        self._lock = device_lock.open("w") if device_lock else None
        self.inputs: list[Any] = []
        plain_eager = setup.candidate is None and setup.baseline == "eager"
        tf32 = setup.precision is not Precision.float32 and not plain_eager
        self._guard = Guard(setup.device, tf32)
        if setup.candidate:
            self.module = workshop.rival(candidate_class(setup.candidate))
        elif setup.baseline == "task":
            self.module = workshop.rival(workshop.task.Baseline)
        else:
            self.module = workshop.reference()
        self._model: Callable[..., Any] = self.module
        if setup.baseline == "compile":
            self._model = torch.compile(self.module, backend=self._inductor)
        self._guard.check()
        self.synchronize()

    def _inductor(self, graph: Any, examples: Any) -> Any:
        """Compiles beside other processes, and then runs alone, for the first run tunes kernels."""
        assert self._lock
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        compiled = torch._dynamo.lookup_backend("inductor")(graph, examples)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        return compiled

    def synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def call(self) -> Any:
        return self._model(*self.inputs)

    def warm_up(self) -> None:
        """Runs on inputs of its own, which later calls use too."""
        self.inputs = self.workshop.inputs(0)
        self.call()
        self.synchronize()

    def rest(self) -> None:
        """Gives back memory and the device, to wait while others are measured."""
        self.inputs = []
        gc.collect(0)
        if self._on_gpu:
            torch.cuda.empty_cache()
        if self._lock:
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def _deliver(self, result: Any, question: Question) -> list[object]:
        """Copies tensors to the referee, and gives the other outputs."""
        assert self._shared
        outputs, values = dict(leaves(result, "output")), []
        if outputs.keys() != question.outputs.keys():
            got, wanted = (", ".join(names) or "nothing" for names in (outputs, question.outputs))
            raise _wrong(f"It returns {got}; the reference returns {wanted}.")
        for name, slot in question.outputs.items():
            value, kind = outputs[name], type(outputs[name]).__name__
            if slot is None:
                if type(value) not in _PLAIN_VALUES:
                    raise _wrong(f"{name} is a {kind}; the reference's is no tensor.")
                values.append(value)
            elif type(value) not in (torch.Tensor, torch.nn.Parameter):
                raise _wrong(f"{name} is a {kind}, and must be a plain torch.Tensor.")
            elif (value.shape, value.dtype) != (slot.shape, slot.dtype):
                raise _wrong(
                    f"{name} is {value.dtype} of shape {list(value.shape)}, and should be "
                    f"{slot.dtype} of shape {list(slot.shape)}."
                )
            elif value.device.type != self.workshop.device and value.dim():
                raise _wrong(
                    f"{name} is on {value.device}, and should be on {self.workshop.device}."
                )
            else:
                self._shared.tensor(slot).copy_(value)
        return values

    def _trace(self, narrowest: torch.dtype) -> tuple[Any, bool]:
        held = [*weights(self.module).values(), *(tensors(vars(m)) for m in self.module.modules())]
        with contextlib.ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # so that compiled code shows its operators
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            trace = stack.enter_context(Authorship(tensors([self.inputs, held])))
            result = self.call()
        trace.use(result)
        if trace.narrowest and trace.narrowest.itemsize < narrowest.itemsize:
            raise _wrong(
                f"It multiplies in {trace.narrowest}, which is below the task's precision."
            )
        return result, trace.only_pytorch

    def answer(self, posed: bytes, mode: str) -> Answer:
        """`mode` is check, time or trace."""
        question: Question = pickle.loads(posed)
        if not self._shared or self._shared.handle != question.handle:
            self._shared = Shared(self.workshop.device, question.size, question.handle)
            self._borrowed = Borrowed(self._shared)
        self.inputs = self._borrowed.take(question.inputs)
        self._guard.reset()
        seed_all(question.seed)
        if self._on_gpu:
            poison_gpu()
        ms, unfinished, only_pytorch = 0.0, False, False
        with contextlib.nullcontext() if self._on_gpu or mode == "time" else poisoned_heap():
            if mode == "trace":
                result, only_pytorch = self._trace(question.narrowest)
            else:
                lap = self._stopwatch.time(self.call)
                result, ms, unfinished = lap.result, lap.ms, lap.unfinished
        values = self._deliver(result, question)
        self._borrowed.give_back()
        self.synchronize()
        self._guard.check()
        return Answer(values, ms, unfinished, only_pytorch)

    def repeat(self, calls: int) -> float:
        """The milliseconds that so many calls take in a row."""

        def series() -> None:
            for _ in range(calls):
                self.call()

        return self._stopwatch.time(series).ms

    def host_ms(self, calls: int) -> list[float]:
        """How long each of several calls in a row keeps the host busy."""
        ms = [CpuStopwatch().time(self.call).ms for _ in range(calls)]
        self.synchronize()
        return ms

    def repeat_until(self, stop: Path) -> float:
        """Keeps the device busy until a file appears, and gives the seconds a call."""
        start, calls, batch = perf_counter(), 0, 1
        while not (calls and stop.exists()):
            for _ in range(batch):
                self.call()
            self.synchronize()
            calls += batch
            batch = max(1, round(0.02 * calls / (perf_counter() - start)))
        return (perf_counter() - start) / calls
