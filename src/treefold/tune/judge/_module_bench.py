"""Judges PyTorch modules.

The referee, in one process, draws inputs and knows the results. A runner, in another, holds the
candidate. They share memory on the device, and this process carries their messages and the clock
that neither can touch.
"""

import contextlib
import dataclasses
import hashlib
import json
import re
import secrets
import traceback
from collections.abc import Iterator
from pathlib import Path

from treefold._errors import UserError
from treefold.tune.judge._bench import Bench, Launch, Site, Subject, Window
from treefold.tune.judge._cache import fill_once
from treefold.tune.judge._energy import Meter
from treefold.tune.judge._environment import environment
from treefold.tune.judge._examination import Examination, RefereeFailed
from treefold.tune.judge._messages import BUILD_LOG, Distribution, Setup, Shape, Survey
from treefold.tune.judge._processes import ONCE, OutOfTime, Process, python
from treefold.tune.judge._verdict import Failure, Outcome, Verdict
from treefold.tune.tasks import Candidate, ModuleTask, Precision

_NARROW_TYPES = re.compile(r"\b(__half2?|half2|half_t|(__nv_)?b?float16\w*|k?(Half|BFloat16))\b")


class ModuleBench(Bench):
    def __init__(self, task: ModuleTask, site: Site) -> None:
        self._task = task
        self._site = site
        applies = {
            "eager": True,
            "eager_tf32": task.precision is Precision.tf32 and site.device == "cuda",
            "compile": site.settings.compile_baseline,
            "task": task.has_baseline,
        }
        self.baselines = tuple(name for name in applies if applies[name])
        folder = site.cache / "tasks" / hashlib.sha256(task.source.encode()).hexdigest()[:20]
        fill_once(folder, lambda: Candidate({"task.py": task.source}).write(folder))
        self._setup = Setup(
            folder / "task.py", task.precision, site.device, site.cache, gradients=task.gradients
        )
        self._survey = Survey([], [], [])
        self._referee: Process | None = None
        self._compiled: Process | None = None
        self._extensions: dict[str, list[Path]] = {}
        self._refused: set[Distribution] = set()

    def _setup_for(self, subject: Subject) -> Setup:
        if isinstance(subject, str):
            if subject not in self.baselines and subject != "eager_tf32":
                raise UserError(f"The task {self._task.name} has no baseline {subject}.")
            return dataclasses.replace(self._setup, baseline=subject)
        folder = self._site.cache / "candidates" / subject.digest
        fill_once(folder, lambda: subject.write(folder))
        return dataclasses.replace(self._setup, candidate=folder)

    def _environment(self, gpu: bool) -> dict[str, str]:
        env = environment()
        env.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # its pool would import torch anew
        env.setdefault("TORCHINDUCTOR_CACHE_DIR", str(self._site.cache / "inductor"))
        env.setdefault("TRITON_CACHE_DIR", str(self._site.cache / "triton"))
        env["TORCH_CUDA_ARCH_LIST"] = self._site.arch or ""
        if not gpu:
            env["CUDA_VISIBLE_DEVICES"] = ""
        return env

    def _start(self, role: str, setup: Setup, seconds: float, deadline: float | None) -> Process:
        env = self._environment(gpu=role != "builder" and setup.device == "cuda")
        cwd = setup.candidate or setup.task.parent
        return self._site.processes.worker(role, cwd, env, seconds, deadline)

    def build(self, candidate: Candidate, deadline: float | None) -> None:
        if candidate.digest in self._extensions:
            return
        sources = {name: text for name, text in candidate.files.items() if name.endswith(".py")}
        for name, text in sources.items():
            try:
                compile(text, name, "exec", dont_inherit=True)
            except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
                message = "".join(traceback.format_exception_only(error))
                raise Failure(Outcome.does_not_compile, message) from error
        folders = []
        if any("cpp_extension" in text for text in sources.values()):
            setup, seconds = self._setup_for(candidate), self._site.settings.build_seconds
            with self._start("builder", setup, seconds, deadline) as builder:
                folders = builder.call("build", setup)
        self._extensions[candidate.digest] = folders

    def import_task(self) -> None:
        seconds = self._site.settings.build_seconds
        with self._start("builder", self._setup, seconds, None) as builder:
            try:
                builder.call("import_task", self._setup)
            except Failure as failure:
                raise UserError(f"The task {self._task.name} fails. {failure.message}") from failure

    def _runner(self, subject: Subject, deadline: float | None) -> Process:
        """A process that has been told to load the subject, and has yet to say that it has."""
        settings, setup = self._site.settings, self._setup_for(subject)
        # Baselines compile and tune themselves as they run.
        seconds = settings.run_seconds + (settings.build_seconds if setup.candidate is None else 0)
        if subject == "compile" and self._compiled:
            runner, self._compiled = self._compiled, None
            runner.allow(seconds, deadline)
            runner.send("rest")
        else:
            runner = self._start("runner", setup, seconds, deadline)
            runner.send("load", setup, self._site.scratch / "device.lock")
        return runner

    def prepare_baselines(self, deadline: float | None) -> None:
        if "compile" in self.baselines:
            with contextlib.ExitStack() as on_failure:
                runner = on_failure.enter_context(self._runner("compile", deadline))
                runner.receive()
                for shape in range(len(runner.call("shapes"))):
                    runner.call("warm_up", shape)
                runner.call("rest")
                on_failure.pop_all()
            self._compiled = runner

    def _ready_referee(self, deadline: float | None) -> Process:
        settings = self._site.settings
        seconds = settings.run_seconds + settings.build_seconds
        try:
            if not self._referee:
                self._referee = self._start("referee", self._setup, seconds, deadline)
                self._survey = self._referee.call("load", self._setup)
            self._referee.allow(seconds, deadline)
            self._referee.call("begin")
        except Failure as failure:
            self.release()
            raise UserError(f"The task {self._task.name} fails. {failure.message}") from failure
        return self._referee

    def _examine(self, subject: Subject, deadline: float | None) -> Verdict:
        with self._runner(subject, deadline) as runner:
            referee = self._ready_referee(deadline)
            runner.receive()
            examination = Examination(referee, runner, self._survey.shapes, self._site.device_name)
            if isinstance(subject, str):
                return examination.of_baseline()
            trials = [
                each for each in self._survey.trials if each.distribution not in self._refused
            ]
            return examination.of_candidate(trials)

    def _notes(self, candidate: Candidate) -> Iterator[str]:
        yield from self._survey.notes
        for distribution in sorted(self._refused):
            yield f"Not checked on {distribution.value}, on which the reference fails."
        if self._task.precision in (Precision.float32, Precision.tf32) and any(
            _NARROW_TYPES.search(text) for text in candidate.files.values()
        ):
            yield "Its source names a 16-bit type, though its results are within tolerance."

    def measure(self, subject: Subject, deadline: float | None) -> Verdict:
        try:
            verdict = self._examine(subject, deadline)
        except (OutOfTime, KeyboardInterrupt):
            self.release()  # the referee may owe a reply
            raise
        except RefereeFailed as failed:
            self.release()
            if not failed.refused:
                message = f"The reference failed while the candidate was loaded. {failed.message}"
                raise Failure(Outcome.crash, message) from failed
            self._refused.add(failed.refused)
            return self.measure(subject, deadline)
        if isinstance(subject, str):
            return verdict
        return dataclasses.replace(verdict, notes=(*verdict.notes, *self._notes(subject)))

    @contextlib.contextmanager
    def windows(self, subject: Subject, deadline: float | None) -> Iterator[Window]:
        if isinstance(subject, Candidate):
            self.build(subject, deadline)
        settings = self._site.settings
        with self._runner(subject, deadline) as runner:
            runner.receive()
            shapes: list[Shape] = runner.call("shapes")
            total = sum(shape.weight for shape in shapes)

            def window(meter: Meter) -> tuple[float, float]:
                joules = seconds = 0.0
                for index, shape in enumerate(shapes):
                    stop = self._site.scratch / f"stop-{secrets.token_hex(4)}"
                    runner.call("warm_up", index)
                    runner.send("repeat_until", stop)
                    watts = meter.watts(settings.energy_seconds / len(shapes))
                    stop.touch()
                    part = runner.receive() * shape.weight / total
                    joules, seconds = joules + watts * part, seconds + part
                runner.call("rest")
                return joules / seconds, seconds

            yield window

    def launch(self, candidate: Candidate | None) -> Launch:
        folders: list[Path] = []
        if candidate is not None:
            self.build(candidate, None)
            folders = self._extensions[candidate.digest]
        tf32 = self._task.precision is Precision.tf32
        setup = self._setup_for(candidate or ("eager_tf32" if tf32 else "eager"))
        home = setup.candidate or setup.task.parent
        triton_cache = self._site.cache / "triton-profiled" / home.name
        names = candidate.files if candidate else [setup.task.name]
        inline = [folder / name for folder in folders for name in ("cuda.cu", "main.cpp")]
        text = json.dumps(dataclasses.asdict(setup), default=str)
        return Launch(
            command=[*python(ONCE), text],
            cwd=home,
            env={
                **self._environment(setup.device == "cuda"),
                "TRITON_CACHE_DIR": str(triton_cache),
            },
            marked=True,
            binaries=[path for folder in folders for path in folder.glob("*.so")],
            build_log="".join((f / BUILD_LOG).read_text("utf-8", "replace") for f in folders),
            sources=[*(home / name for name in names), *filter(Path.exists, inline)],
            triton_cache=triton_cache,
        )

    def release(self) -> None:
        if self._referee:
            self._referee.close()
            self._referee = None
