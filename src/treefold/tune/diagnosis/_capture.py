"""Runs a candidate under the profilers. One that fails leaves a note, and the others go on."""

import contextlib
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from treefold._errors import UserError
from treefold.tune.diagnosis import _ncu
from treefold.tune.diagnosis._files import read_file
from treefold.tune.diagnosis._profile import Profile, Work
from treefold.tune.diagnosis._programs import complaint, find, seconds_until
from treefold.tune.judge import Judge, Launch
from treefold.tune.tasks import Candidate, ProjectTask, Task

_DENIED = (
    "the driver denies this user the GPU's counters (ERR_NVGPUCTRPERM). An administrator can "
    "allow them with the module option NVreg_RestrictProfilingToAdminUsers=0."
)
_COVERED = 0.95  # ncu is slow, so it skips the kernels that make up the rest of the time
_NCU_SHARE = 0.8  # of the time left; reading its report needs the rest


class _Capture:
    def __init__(self, judge: Judge, launch: Launch, folder: Path, deadline: float) -> None:
        self.profile = Profile()
        self._judge, self._launch, self._folder, self._deadline = judge, launch, folder, deadline

    @contextlib.contextmanager
    def _or_note(self, lacking: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.profile.notes.append(f"No {lacking}: {error}")

    def _run(self, command: Sequence[str], result: Path, share: float = 1) -> None:
        seconds = share * seconds_until(self._deadline)
        status, output = self._judge.run(
            command, cwd=self._launch.cwd, env=self._launch.env, seconds=seconds
        )
        if status is None:
            raise UserError(f"profiling did not end within {seconds:.0f} s.")
        if "ERR_NVGPUCTRPERM" in output:
            raise UserError(_DENIED)
        if status:
            raise UserError(complaint(output))
        if not result.exists():
            program = Path(command[0]).name
            raise UserError(f"{program} wrote no {result.name}. It said: {complaint(output)}")

    def trace(self) -> None:
        trace, work = self._folder / "trace.json", self._folder / "work.json"
        with self._or_note("timeline"):
            self._run([*self._launch.command, "--trace", str(trace), "--work", str(work)], work)
            self.profile.work = Work(**json.loads(work.read_bytes()))
            self.profile.add(read_file(trace, self._deadline))

    def nsys(self) -> None:
        report = self._folder / "timeline.nsys-rep"
        with self._or_note("timeline"):
            if not (nsys := find("nsys")):
                raise UserError("nsys is not installed.")
            options = ["profile", "--trace=cuda", "--sample=none", f"--output={report}"]
            options += ["--cuda-graph-trace=node"]  # or a graph shows none of its kernels
            self._run([nsys, *options, *self._launch.command], report, 0.5)
            self.profile.add(read_file(report, self._deadline))

    def code(self) -> None:
        launch = self._launch
        self.profile.texts.append(("the build's log", launch.build_log))
        cubins = sorted(launch.triton_cache.rglob("*.cubin")) if launch.triton_cache else []
        # An autotuner leaves many builds under one name, and nothing here says which one ran.
        names = [cubin.name for cubin in cubins]
        for path in [*launch.binaries, *(c for c in cubins if names.count(c.name) == 1)]:
            with self._or_note("SASS"):
                self.profile.add(read_file(path, self._deadline))
        self.profile.sources = {
            str(path): path.read_text("utf-8", "replace")
            for path in launch.sources
            if path.exists()
        }

    def _longest_functions(self) -> list[str]:
        kernels = Profile(events=self.profile.events).parsed().kernels
        left = _COVERED * sum(kernel.seconds for kernel in kernels)
        functions = set()
        for kernel in kernels:
            if left > 0:
                functions.add(kernel.function)
            left -= kernel.seconds
        return sorted(functions)

    def counters(self) -> None:
        report = self._folder / "counters.ncu-rep"
        with self._or_note("counters"):
            if not (ncu := find("ncu")):
                raise UserError("ncu (Nsight Compute) is not installed.")
            options = _ncu.collecting(report, self._longest_functions())
            options += ["--profile-from-start", "off"] if self._launch.marked else []
            self._run([ncu, *options, *self._launch.command], report, _NCU_SHARE)
            self.profile.add(read_file(report, self._deadline))


def profile_candidate(
    task: Task,
    candidate: Candidate | None = None,
    *,
    judge: Judge | None = None,
    timeout: float = 300.0,
) -> Profile:
    """With no candidate, profiles the task's own code. With no GPU, reads only what it builds."""
    with contextlib.ExitStack() as stack:
        judge = judge or stack.enter_context(Judge())
        launch = judge.launch(task, candidate)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="treefold-")))
        capture = _Capture(judge, launch, folder, time.monotonic() + timeout)
        project = task if isinstance(task, ProjectTask) else None
        on_gpu = judge.device == "cuda" and not (project and project.device == "cpu")
        if not on_gpu:
            capture.profile.notes.append("Nothing was profiled, for it does not run on a GPU here.")
        elif not project:
            capture.trace()
        elif "profile" in project.commands:  # a timing loop's timeline shows only its waits
            capture.nsys()
        capture.code()
        if on_gpu:
            capture.counters()
        return capture.profile
