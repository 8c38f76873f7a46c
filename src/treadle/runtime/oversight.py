"""Lets a caller stop or time the runs that it makes, through whatever wraps their modules."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from treadle.artifact import Manifest
from treadle.errors import Error
from treadle.ir import abi
from treadle.ir.dtypes import Array

STOPPED = "the run was stopped, because the terminate flag of its options was set."


class Stop:
    """A flag that any thread may set, which ends the runs that are under it."""

    def __init__(self) -> None:
        self._is_set = False
        # A signal's handler may set the flag while its own thread holds this.
        self._lock = threading.RLock()
        #: The addresses of the contexts that are in use.
        self._running: set[int] = set()

    @property
    def is_set(self) -> bool:
        return self._is_set

    def set(self, value: bool) -> None:
        was_set, self._is_set = self._is_set, value
        if value and not was_set and self._tell():
            threading.Thread(target=self._insist, name="treadle-stop", daemon=True).start()

    def check(self) -> None:
        if self._is_set:
            raise Error(STOPPED)

    @contextmanager
    def over(self, context: int) -> Iterator[None]:
        try:
            with self._lock:
                self._running.add(context)
            self.check()
            yield
        finally:
            with self._lock:
                self._running.discard(context)

    def _insist(self) -> None:
        """A call clears the word as it starts, so one that was just about to has missed it."""
        while self._is_set and self._tell():
            time.sleep(0.005)

    def _tell(self) -> bool:
        with self._lock:
            for context in self._running:
                (ctypes.c_int64 * abi.Context.WORDS).from_address(context)[abi.Context.STOPPED] = 1
            return bool(self._running)


@dataclass
class Oversight:
    stop: Stop | None = None
    is_timed: bool = False
    #: For each timed run, its model and the `profile` of `abi.CALL`.
    timings: list[tuple[Manifest, Array]] = field(default_factory=list)

    @contextmanager
    def of_this_thread(self) -> Iterator[None]:
        if self.stop:
            self.stop.check()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def profile(self, manifest: Manifest) -> Array | None:
        if not self.is_timed:
            return None
        totals = np.zeros((len(manifest.sites), 2), np.int64)
        self.timings.append((manifest, totals))
        return totals

    def call(
        self, run: Callable[[ctypes.c_void_p | None], int], context: int, manifest: Manifest
    ) -> int:
        """Makes a prepared `abi.CALL`, and gives its status."""
        totals = self.profile(manifest)
        profile = None if totals is None else ctypes.c_void_p(totals.ctypes.data)
        if not self.stop or manifest.abi_version == abi.OLDEST_VERSION:
            return run(profile)
        with self.stop.over(context):
            status = run(profile)
        if status == abi.STOPPED:
            raise Error(STOPPED)
        return status


_current: ContextVar[Oversight | None] = ContextVar("oversight", default=None)
current_oversight = _current.get
