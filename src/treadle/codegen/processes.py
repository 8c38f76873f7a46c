"""A worker process, and those that wait between one compile and the next."""

from __future__ import annotations

import atexit
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.codegen import protocol
from treadle.codegen.protocol import Failure
from treadle.system.calls import after_fork

#: All else waits for the thread that plans and packs. At this priority two workers weigh as much as
#: it does, so they share a core before either takes its own.
_PROGRAM = """
import os, sys
os.nice(3)
sys.path += sys.argv[1:]
from treadle.codegen.worker import serve
serve()
"""
#: LLVM frees nearly all that it allocates for each function, and wants it again for the next.
_MALLOC = "glibc.malloc.tcache_count=4000:glibc.malloc.top_pad=16777216"
#: To start a worker takes several times as long as to compile a small model.
_WAITING_SECONDS = 10.0
#: LLVM keeps a little from each module.
_MOST_CALLS = 2000


class Process:
    """One worker. It ignores the caller's script, current directory and terminal signals."""

    def __init__(self) -> None:
        self.calls = 0
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        environment = {**os.environ, "PYTHONPATH": "", "OPENBLAS_NUM_THREADS": "1"}
        environment.setdefault("GLIBC_TUNABLES", _MALLOC)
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
        self.close_files()

    def close_files(self) -> None:
        for stream in (self.popen.stdin, self.popen.stdout, self._errors):
            assert stream
            with suppress(OSError):
                stream.close()


class Spares:
    """Idle workers, which end once no compile has wanted them for a while."""

    def __init__(self) -> None:
        self._processes: list[Process] = []
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()

    def take(self) -> Process:
        """A new one if none is waiting."""
        with self._lock:
            while self._processes:
                if (process := self._processes.pop()).popen.poll() is None:
                    return process
                process.reap()
        return Process()

    def keep(self, process: Process) -> None:
        if process.calls >= _MOST_CALLS:
            process.reap()
            return
        with self._lock:
            self._processes.append(process)
            if self._timer:
                self._timer.cancel()
            self._timer = timer = threading.Timer(_WAITING_SECONDS, self.dismiss)
        timer.name, timer.daemon = "treadle-spares", True
        try:
            timer.start()
        except RuntimeError:  # Python is ending, or has no more threads to give.
            self.dismiss()

    def dismiss(self) -> None:
        with self._lock:
            while self._processes:
                self._processes.pop().reap()

    def disown(self) -> None:
        """After a fork they are still the parent's."""
        for process in self._processes:
            process.close_files()
            process.popen.returncode = 0
        self._processes, self._timer, self._lock = [], None, threading.Lock()


spares = Spares()
atexit.register(spares.dismiss)
after_fork(spares.disown)


def _package_roots() -> list[str]:
    """Where this process finds the packages that a worker needs."""
    specs = map(importlib.util.find_spec, ("treadle", "numpy", "llvmlite", "ml_dtypes"))
    roots = [Path(spec.origin).absolute().parents[1] for spec in specs if spec and spec.origin]
    return [str(root) for root in dict.fromkeys(roots)]
