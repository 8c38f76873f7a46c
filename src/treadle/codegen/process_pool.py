"""The one pool of worker processes. They run calls in parallel, out of reach of LLVM's aborts."""

from __future__ import annotations

import importlib.util
import itertools
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any

from treadle.codegen import protocol
from treadle.codegen.protocol import Failure

STOPPED = Failure("the compile workers were stopped before this function's turn")

_PROGRAM = "import sys; sys.path += sys.argv[1:]; from treadle.codegen.worker import serve; serve()"


class ProcessPool:
    """Lends a worker to each thread that needs one, and has up to `count` threads of its own.

    A call whose worker dies has `tries` in all. A worker is replaced after `calls_per_process`.
    """

    def __init__(self, count: int, tries: int = 1, calls_per_process: float = inf) -> None:
        self._count, self._tries, self._calls_per_process = count, tries, calls_per_process
        #: Every worker, with the number of its calls so far.
        self._calls: dict[_Process, int] = {}
        self._idle: list[_Process] = []
        #: The largest first, so that none is left running alone at the end. None stops a thread.
        self._waiting = queue.PriorityQueue[tuple[int, int, bytes, Future[Any] | None]]()
        self._serials = itertools.count()
        self._threads: list[threading.Thread] = []
        #: Held to add a process or a call, so that neither happens once the pool is closed.
        self._lock = threading.Lock()
        self.is_closed = False

    @staticmethod
    def lasting(count: int) -> ProcessPool:
        """For work of hours. A worker may be killed, and LLVM keeps a little from each module."""
        return ProcessPool(count, tries=2, calls_per_process=100)

    def start_processes(self) -> None:
        """Otherwise each starts when it is first needed. This does not wait for them."""
        for _ in range(self._count):
            self._idle.append(process := _Process())
            self._calls[process] = 0

    def submit(self, call: bytes, future: Future[Any]) -> Future[Any]:
        """Returns at once. The future gets what `answer` gives."""
        with self._lock:
            if self.is_closed:
                future.set_result(STOPPED)
                return future
            self._waiting.put((-len(call), next(self._serials), call, future))
            if len(self._threads) < self._count:
                self._threads.append(in_background(self._serve))
        return future

    def answer(self, call: bytes) -> Any:
        """The result of an encoded call, or a `Failure`."""
        for _ in range(self._tries):
            if not (process := self._take()):
                return STOPPED
            answer = process.ask(call)
            has_died = process.popen.returncode is not None
            self._give_back(process, has_died)
            if not has_died:
                return answer
        return STOPPED if self.is_closed else answer

    def close(self) -> None:
        """Ends the workers. What they have not answered is `STOPPED`."""
        with self._lock:
            self.is_closed = True
            for process in self._calls:
                process.popen.kill()
        for _ in self._threads:
            self._waiting.put((0, next(self._serials), b"", None))
        for thread in self._threads:
            thread.join()
        for process in self._calls:
            process.reap()

    def _serve(self) -> None:
        while True:
            *_, call, future = self._waiting.get()
            if future is None:
                return
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self.answer(call))
                except Exception as error:
                    future.set_result(Failure(f"A worker could not be run: {error!r}"))

    def _take(self) -> _Process | None:
        with self._lock:
            if self.is_closed:
                return None
            while self._idle and self._idle[-1].popen.poll() is not None:
                self._retire(self._idle.pop())
            process = self._idle.pop() if self._idle else _Process()
            self._calls.setdefault(process, 0)
            return process

    def _give_back(self, process: _Process, has_died: bool) -> None:
        with self._lock:
            self._calls[process] += 1
            if has_died or self._calls[process] >= self._calls_per_process:
                self._retire(process)
            else:
                self._idle.append(process)

    def _retire(self, process: _Process) -> None:
        del self._calls[process]
        process.reap()


def in_background(work: Callable[..., None], *arguments: object) -> threading.Thread:
    """Unlike a `ThreadPoolExecutor`, this serves a thread that outlives the main one."""
    thread = threading.Thread(target=work, args=arguments, name="treadle-compile", daemon=True)
    thread.start()
    return thread


class _Process:
    """One worker. It ignores the caller's script, current directory and terminal signals."""

    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        environment = {**os.environ, "PYTHONPATH": "", "OPENBLAS_NUM_THREADS": "1"}
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-S", "-c", _PROGRAM, *_package_roots()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=environment,
            process_group=0,
        )

    def ask(self, encoded: bytes) -> Any:
        assert self.popen.stdin and self.popen.stdout
        try:
            protocol.send(self.popen.stdin, encoded)
            return protocol.receive(self.popen.stdout)
        except (EOFError, OSError):
            return Failure(self._last_words())

    def _last_words(self) -> str:
        status = self.popen.wait()
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._errors.seek(0)
        return f"The worker process died ({how}).\n" + self._errors.read(4000).decode(
            errors="replace"
        )

    def reap(self) -> None:
        self.popen.kill()
        self.popen.wait()
        for stream in (self.popen.stdin, self.popen.stdout, self._errors):
            assert stream
            with suppress(OSError):
                stream.close()


def _package_roots() -> list[str]:
    """Where this process finds the packages that a worker needs."""
    specs = map(importlib.util.find_spec, ("treadle", "numpy", "llvmlite", "ml_dtypes"))
    roots = [Path(spec.origin).absolute().parents[1] for spec in specs if spec and spec.origin]
    return [str(root) for root in dict.fromkeys(roots)]
