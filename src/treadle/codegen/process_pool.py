"""The one pool of worker processes. They run calls in parallel, out of reach of LLVM's aborts."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from math import inf
from typing import Any

from treadle.codegen.processes import Process, spares
from treadle.codegen.protocol import Failure

STOPPED = Failure("the compile workers were stopped before this function's turn")


class ProcessPool:
    """Lends a worker to each thread that needs one, and has up to `count` threads of its own.

    A call whose worker dies has `tries` in all. A worker is replaced after `calls_per_process`.
    """

    def __init__(self, count: int, tries: int = 1, calls_per_process: float = inf) -> None:
        self._count, self._tries, self._calls_per_process = count, tries, calls_per_process
        self._processes: set[Process] = set()
        self._idle: list[Process] = []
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
            self._idle.append(process := spares.take())
            self._processes.add(process)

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

    def close(self, keeps_idle: bool = False) -> None:
        """Ends the workers, or leaves them as spares. What they have not answered is `STOPPED`."""
        with self._lock:
            self.is_closed = True
            while keeps_idle and self._idle:
                self._processes.remove(process := self._idle.pop())
                spares.keep(process)
            for process in self._processes:
                process.popen.kill()
        for _ in self._threads:
            self._waiting.put((0, next(self._serials), b"", None))
        for thread in self._threads:
            thread.join()
        for process in self._processes:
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

    def _take(self) -> Process | None:
        with self._lock:
            if self.is_closed:
                return None
            while self._idle and self._idle[-1].popen.poll() is not None:
                self._retire(self._idle.pop())
            process = self._idle.pop() if self._idle else Process()
            self._processes.add(process)
            return process

    def _give_back(self, process: Process, has_died: bool) -> None:
        with self._lock:
            process.calls += 1
            if has_died or process.calls >= self._calls_per_process:
                self._retire(process)
            else:
                self._idle.append(process)

    def _retire(self, process: Process) -> None:
        self._processes.remove(process)
        process.reap()


def in_background(work: Callable[..., None], *arguments: object) -> threading.Thread:
    """Unlike a `ThreadPoolExecutor`, this serves a thread that outlives the main one."""
    thread = threading.Thread(target=work, args=arguments, name="treadle-compile", daemon=True)
    thread.start()
    return thread
