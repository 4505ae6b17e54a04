"""The order of the judge's work: builds side by side, then one measurement at a time."""

import contextlib
import functools
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path

from treefold._errors import UserError
from treefold.tune.judge._bench import Bench, Launch, Site, Subject, Window
from treefold.tune.judge._cache import default_cache
from treefold.tune.judge._driver import first_gpu
from treefold.tune.judge._energy import energy_of, open_meter
from treefold.tune.judge._environment import environment
from treefold.tune.judge._module_bench import ModuleBench
from treefold.tune.judge._processes import OutOfTime, Processes
from treefold.tune.judge._project_bench import ProjectBench
from treefold.tune.judge._settings import Settings
from treefold.tune.judge._verdict import Energy, Failure, Outcome, Verdict
from treefold.tune.tasks import Candidate, ModuleTask, ProjectTask, Task

_NO_GPU = "needs a GPU, and the CUDA driver shows none."
_BASELINES = ""  # in the place of a candidate's digest


class Judge:
    """Serves any number of tasks. Deadlines are values of `time.monotonic()`."""

    def __init__(self, settings: Settings | None = None) -> None:
        settings = settings or Settings()
        if settings.device not in (None, "cpu", "cuda"):
            raise UserError(
                f"The device {settings.device} is not cpu or cuda. "
                "CUDA_VISIBLE_DEVICES chooses among GPUs."
            )
        if settings.arch and not re.fullmatch(r"\d+\.\da?", settings.arch):
            raise UserError(f"Write the architecture {settings.arch} in the form 9.0a or 8.0.")
        self._gpu = gpu = None if settings.device == "cpu" else first_gpu()
        self.device = settings.device or ("cuda" if gpu else "cpu")
        arch = settings.arch or (gpu.arch if gpu else os.environ.get("TORCH_CUDA_ARCH_LIST"))
        cache = Path(settings.cache or default_cache()).resolve()
        try:
            cache.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot keep builds in {cache}: {error.strerror}.") from error
        self._scratch = tempfile.TemporaryDirectory(prefix="treefold-", ignore_cleanup_errors=True)
        scratch = Path(self._scratch.name)
        self.device_name = name = gpu.name if gpu else "cpu"
        self._site = Site(settings, Processes(scratch), self.device, name, arch, cache, scratch)
        self._benches: dict[object, Bench] = {}
        self._failed_builds: dict[tuple[Bench, str], Verdict] = {}
        self._prepared: set[tuple[Bench, str]] = set()

    def __enter__(self) -> "Judge":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._site.processes.close()
        self._scratch.cleanup()

    def _bench(self, task: Task) -> Bench:
        if isinstance(task, ModuleTask):
            key: object = (task.source, task.precision)
            if key not in self._benches:
                self._benches[key] = ModuleBench(task, self._site)
        else:
            assert isinstance(task, ProjectTask)
            key = (task.path, task.digest)
            self._benches.setdefault(key, ProjectBench(task, self._site))
        return self._benches[key]

    def _alone(self, task: Task) -> Bench:
        """The task's bench, with the device to itself."""
        if self.device == "cuda" and not self._gpu:
            raise UserError(f"The device cuda {_NO_GPU}")
        if isinstance(task, ProjectTask) and task.device == "cuda" and not self._gpu:
            raise UserError(f"The task {task.name} {_NO_GPU}")
        bench = self._bench(task)
        for other in self._benches.values():
            if other is not bench:
                other.release()
        return bench

    def _failed(self, failure: Failure) -> Verdict:
        return Verdict(failure.outcome, failure.message.strip(), device=self.device_name)

    def _side_by_side(
        self, jobs: Sequence[Callable[[], None]], patience: float | None, enough: Callable[[], bool]
    ) -> None:
        """From the time `patience` on, gives up the remaining jobs once there is `enough`."""
        pool = ThreadPoolExecutor(self._site.settings.jobs or len(os.sched_getaffinity(0)))
        try:
            futures = [pool.submit(job) for job in jobs]
            left = wait(futures, None if patience is None else patience - time.monotonic()).not_done
            while left and not enough():
                left = wait(left, return_when=FIRST_COMPLETED).not_done
            if left:
                with self._site.processes.cutting_off():
                    wait(left)
            for future in futures:
                with contextlib.suppress(OutOfTime):
                    future.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            self._site.processes.kill_all()
            raise
        finally:
            pool.shutdown()

    def prepare(
        self,
        work: Sequence[tuple[Task, Candidate]],
        baselines: Sequence[Task] = (),
        deadline: float | None = None,
        patience: float | None = None,
    ) -> None:
        """Builds candidates and compiles baselines side by side, so that later calls need not.

        From the time `patience` on, it stops as soon as some candidate can be measured.
        """

        def build(task: Task, bench: Bench, candidate: Candidate) -> None:
            try:
                try:
                    task.validate(candidate)
                except UserError as error:
                    raise Failure(Outcome.does_not_compile, str(error)) from error
                bench.build(candidate, deadline)
            except Failure as failure:
                self._failed_builds[bench, candidate.digest] = self._failed(failure)
            self._prepared.add((bench, candidate.digest))

        def warm(bench: Bench) -> None:
            with contextlib.suppress(Failure):  # `baselines` meets it again, and reports it
                bench.prepare_baselines(deadline)
            self._prepared.add((bench, _BASELINES))

        def enough() -> bool:
            left = jobs.keys() - self._prepared
            return any(not left & {(bench, digest), (bench, _BASELINES)} for bench, digest in keys)

        keys = [(self._bench(task), candidate.digest) for task, candidate in work]
        jobs = {
            (self._alone(task), _BASELINES): functools.partial(warm, self._bench(task))
            for task in baselines
        }
        for key, (task, candidate) in zip(keys, work, strict=True):
            if key not in self._failed_builds:
                jobs[key] = functools.partial(build, task, key[0], candidate)
        self._side_by_side(list(jobs.values()), patience, enough)

    def is_prepared(self, task: Task, candidate: Candidate | None = None) -> bool:
        """Whether `prepare` has got through a candidate or, with none, the task's baselines."""
        return (self._bench(task), candidate.digest if candidate else _BASELINES) in self._prepared

    def build(self, work: Sequence[tuple[Task, Candidate]]) -> list[Verdict | None]:
        """Compiles with no GPU. Gives a verdict for each candidate that does not build."""
        for bench in dict.fromkeys(self._bench(task) for task, _ in work):
            if isinstance(bench, ModuleBench):
                bench.import_task()  # better found now than on a GPU's time
        self.prepare(work)
        return [self._failed_builds.get((self._bench(task), c.digest)) for task, c in work]

    def _measure(self, bench: Bench, subject: Subject, deadline: float | None) -> Verdict:
        try:
            return bench.measure(subject, deadline)
        except Failure as failure:
            return self._failed(failure)

    def baselines(self, task: Task, deadline: float | None = None) -> dict[str, Verdict]:
        """Raises OutOfTime at the deadline."""
        bench = self._alone(task)
        own, *others = bench.baselines
        verdict = self._measure(bench, own, deadline)
        if not verdict.right:
            raise UserError(f"The task {task.name} fails as it stands. {verdict.message}")
        return {own: verdict, **{name: self._measure(bench, name, deadline) for name in others}}

    def judge(
        self, task: Task, candidates: Sequence[Candidate], deadline: float | None = None
    ) -> Iterator[tuple[int, Verdict]]:
        """Each candidate's index and verdict. One that the deadline cuts off gets none."""
        bench = self._alone(task)
        self.prepare([(task, candidate) for candidate in candidates], deadline=deadline)
        for index, candidate in enumerate(candidates):
            verdict = self._failed_builds.get((bench, candidate.digest))
            with contextlib.suppress(OutOfTime):
                if not verdict and (deadline is None or time.monotonic() < deadline):
                    verdict = self._measure(self._alone(task), candidate, deadline)
            if verdict:
                yield index, verdict

    def energy(
        self, task: Task, subjects: Sequence[Subject], deadline: float | None = None
    ) -> list[Energy | None]:
        """Of candidates and named baselines, in alternating windows, since a GPU warms up."""
        bench, settings = self._alone(task), self._site.settings
        meter = open_meter(self._gpu) if self._gpu and subjects else None
        if not meter:
            return [None] * len(subjects)
        bench.release()
        readings: list[list[tuple[float, float]]] = [[] for _ in subjects]
        with contextlib.suppress(OutOfTime), contextlib.ExitStack() as stack:
            ready: dict[int, Window] = {}
            for index, subject in enumerate(subjects):
                with contextlib.suppress(Failure):
                    if window := stack.enter_context(bench.windows(subject, deadline)):
                        ready[index] = window
            for turn in range(settings.energy_windows):
                for index in sorted(ready, reverse=turn % 2 == 1):
                    if deadline and time.monotonic() + settings.energy_seconds > deadline:
                        raise OutOfTime
                    try:
                        readings[index].append(ready[index](meter))
                    except Failure:
                        del ready[index]
                        readings[index].clear()
        return [energy_of(windows) for windows in readings]

    def launch(self, task: Task, candidate: Candidate | None = None) -> Launch:
        """For a profiler. With no candidate, it runs the task's own code."""
        if candidate is not None:
            task.validate(candidate)
        for bench in self._benches.values():
            bench.release()
        try:
            return self._bench(task).launch(candidate)
        except Failure as failure:
            raise UserError(f"It does not build. {failure.message}") from failure

    def run(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        seconds: float | None = None,
    ) -> tuple[int | None, str]:
        """A command's status, which is None if it ran out of time, and all that it printed."""
        cwd, env = Path(cwd or ".").resolve(), dict(environment() if env is None else env)
        with self._site.processes.command(command, cwd, env, seconds, None) as process:
            try:
                return process.wait(), process.output()
            except Failure:
                return None, process.output()
