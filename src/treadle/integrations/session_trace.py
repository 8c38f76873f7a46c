"""A session's profile, in the trace format that ONNX Runtime writes and Chrome shows."""

from __future__ import annotations

import datetime
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from treadle.artifact.files import saving
from treadle.runtime.oversight import Oversight

#: As in ONNX Runtime, later runs are left out.
_MOST_EVENTS = 1_000_000


class Trace:
    def __init__(self, prefix: str) -> None:
        self.start_ns, self._origin = time.time_ns(), time.perf_counter_ns()
        self._path = f"{prefix}_{datetime.datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._events: list[dict[str, Any]] = []

    @contextmanager
    def span(self, name: str, oversight: Oversight, provider: str = "") -> Iterator[None]:
        """Only a kernel's total is measured, so the kernels are laid end to end."""
        start = time.perf_counter_ns()
        yield
        if len(self._events) >= _MOST_EVENTS:
            return
        at, end = start, time.perf_counter_ns()
        for manifest, totals in oversight.timings:
            for site, (nanoseconds, launches) in zip(manifest.sites, totals.tolist(), strict=True):
                if launches:
                    facts = {"op_name": site.kernel, "provider": provider, "nodes": site.sources}
                    self._add("Node", f"{site.kernel}_kernel_time", at, at + nanoseconds, facts)
                    at += nanoseconds
        self._add("Session", name, start, end, {})

    def write(self) -> str:
        with saving(self._path) as file:
            file.write(json.dumps(self._events).encode())
        return self._path

    def _add(self, category: str, name: str, start: int, end: int, facts: dict[str, Any]) -> None:
        where = {"cat": category, "pid": os.getpid(), "tid": threading.get_native_id()}
        when = {"ts": (start - self._origin) // 1000, "dur": (end - start) // 1000}
        self._events.append({**where, **when, "ph": "X", "name": name, "args": facts})
