"""The judge's end of the fork server: processes with a time limit, whose children end too."""

import contextlib
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treefold._errors import UserError
from treefold.tune.judge._environment import environment
from treefold.tune.judge._verdict import Failure, Outcome

WITH_TORCH, WITHOUT_TORCH = b"t", b"c"
ONCE = "treefold.tune.judge.worker._once"

_LOG_BYTES = 16 * 2**20
_ENDING_SECONDS = 60  # a killed process ends only once the driver has let go of it


class OutOfTime(Exception):
    """The caller's deadline has passed. That is no fault of a candidate's."""


@dataclass(frozen=True)
class Job:
    """A command to run, or the role of a Python worker and its arguments."""

    command: Sequence[str]
    role: str
    cwd: Path
    env: Mapping[str, str]
    log: Path


def python(module: str) -> list[str]:
    """The command that calls a module's `main`, and finds modules where this process does."""
    path = [os.path.abspath(entry) for entry in sys.path]
    code = f"import sys; sys.path[:] = {path!r}; from {module} import main; main()"
    return [sys.executable, "-u", "-c", code]


def shortened(text: str, limit: int = 4000) -> str:
    """The start and the end of a long text, where compilers and programs say what went wrong."""
    text = text.strip()
    return text if len(text) <= limit else f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"


def ending(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"ended with status {status}"


class Process:
    def __init__(
        self, job: Job, channel: socket.socket, control: socket.socket, cut_off: threading.Event
    ) -> None:
        self._log = job.log
        self._cut_off = cut_off
        self.awaited = False
        self._channel = channel
        self._replies = channel.makefile("rb")
        self._control = control
        self._status: int | None = None
        self.allow(None, None)

    def allow(self, seconds: float | None, deadline: float | None) -> None:
        """Limits the time spent waiting for this process from now on."""
        self._limit = seconds
        self._waited = 0.0
        self._deadline = deadline

    def _read(self) -> Any:
        """The next message, or None if the process has ended."""
        self.awaited = True
        message = None if self._cut_off.is_set() else self._read_in_time()
        self.awaited = False
        if self._cut_off.is_set():  # even after a reply, it may have been killed
            self.close()
            raise OutOfTime
        return message

    def _read_in_time(self) -> Any:
        start = time.monotonic()
        own = float("inf") if self._limit is None else self._limit - self._waited
        callers = float("inf") if self._deadline is None else self._deadline - start
        try:
            self._channel.settimeout(min(max(min(own, callers), 1e-6), 1e9))
            return pickle.load(self._replies)
        except TimeoutError:
            self.close()
            if callers < own:
                raise OutOfTime from None
            raise Failure(Outcome.timeout, f"It did not end within {self._limit:g} s.") from None
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            return None
        finally:
            self._waited += time.monotonic() - start

    def send(self, method: str, *arguments: object) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports it
            self._channel.settimeout(None)
            self._channel.sendall(pickle.dumps((method, arguments)))

    def receive(self) -> Any:
        message = self._read()
        if message is None:
            status, output = self.close(), shortened(self.output(), 2000)
            raise Failure(Outcome.crash, f"Its process {ending(status)}.\n{output}".strip())
        (reply,) = message
        if isinstance(reply, Failure):
            raise reply
        return reply

    def call(self, method: str, *arguments: object) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def wait(self) -> int:
        """A command's exit status."""
        self._read()
        return self.close()

    def output(self) -> str:
        with contextlib.suppress(FileNotFoundError), self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - _LOG_BYTES))
            return log.read(_LOG_BYTES).decode(errors="replace")
        return ""

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def close(self) -> int:
        """Ends the process and its children, and waits until they are gone."""
        if self._status is None:
            self.kill()
            self._status = -signal.SIGKILL
            self._control.settimeout(_ENDING_SECONDS)
            with contextlib.suppress(OSError, ValueError):
                self._status = int(self._control.recv(16))
            for end in (self._replies, self._channel, self._control):
                end.close()
        return self._status

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self._log.unlink(missing_ok=True)


class Processes:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._server: subprocess.Popen[bytes] | None = None
        self._requests: socket.socket | None = None
        self._started: list[Process] = []
        self._cut_off = threading.Event()

    def _request(self, kind: bytes, ends: list[socket.socket]) -> None:
        if self._server is None or self._server.poll() is not None:
            self._stop_server()
            self._requests, theirs = socket.socketpair()
            with theirs, (self._scratch / "server.log").open("wb") as log:
                self._server = subprocess.Popen(
                    [*python("treefold.tune.judge._server"), str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    cwd=self._scratch,
                    env=environment(),
                    start_new_session=True,
                )
        assert self._requests
        socket.send_fds(self._requests, [kind], [end.fileno() for end in ends])

    def _start(self, job: Job, seconds: float | None, deadline: float | None) -> Process:
        if self._cut_off.is_set() or (deadline is not None and time.monotonic() >= deadline):
            raise OutOfTime
        (channel, their_channel), (control, their_control) = (socket.socketpair() for _ in "12")
        with self._lock, their_channel, their_control:
            self._request(WITH_TORCH if job.role else WITHOUT_TORCH, [their_channel, their_control])
        try:
            control.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-6))
            control.sendall(pickle.dumps(job))
            if not control.recv(1):  # comes after PyTorch's import, which is not the job's time
                raise ConnectionError
        except (TimeoutError, ConnectionError) as error:
            channel.close()
            control.close()
            if isinstance(error, TimeoutError):
                raise OutOfTime from None
            log = (self._scratch / "server.log").read_text(errors="replace")
            raise UserError(f"The judge could not start a process: {log[-300:].strip()}") from None
        process = Process(job, channel, control, self._cut_off)
        process.allow(seconds, deadline)
        with self._lock:
            self._started = [*(p for p in self._started if p._status is None), process]
        return process

    def _new_log(self) -> Path:
        return self._scratch / f"{next(self._numbers)}.log"

    def command(
        self,
        command: Sequence[str | os.PathLike[str]],
        cwd: Path,
        env: Mapping[str, str],
        seconds: float | None,
        deadline: float | None,
    ) -> Process:
        parts, ours = [os.fspath(part) for part in command], python(ONCE)
        # Where no profiler wraps our own command, a fork spares it the import of PyTorch.
        role, parts = (ONCE, parts[len(ours) :]) if parts[: len(ours)] == ours else ("", parts)
        return self._start(Job(parts, role, cwd, env, self._new_log()), seconds, deadline)

    def worker(
        self,
        role: str,
        cwd: Path,
        env: Mapping[str, str],
        seconds: float | None,
        deadline: float | None,
    ) -> Process:
        return self._start(Job([], role, cwd, env, self._new_log()), seconds, deadline)

    @contextlib.contextmanager
    def cutting_off(self) -> Iterator[None]:
        """In this block, whoever waits for a process gets OutOfTime. Idle processes live on."""
        self._cut_off.set()
        try:
            for process in self._started:
                if process.awaited:
                    process.kill()
            yield
        finally:
            self._cut_off.clear()

    def kill_all(self) -> None:
        """Safe while other threads wait for their processes."""
        for process in self._started:
            process.kill()

    def _stop_server(self) -> None:
        if self._server and self._requests:
            self._requests.close()
            self._server.kill()
            self._server.wait()
        self._server = None

    def close(self) -> None:
        self.kill_all()
        for process in self._started:
            process.close()
        self._stop_server()
