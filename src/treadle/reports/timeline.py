"""A profile in the Trace Event format, which Perfetto and Chrome open."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.module import KernelProfile


def trace_events(kernels: Sequence[KernelProfile], title: str) -> dict[str, Any]:
    """Launches in the program's order. A profile has mean times, so they are laid end to end."""
    track = {"pid": 1, "tid": 1}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "args": {"name": title}, **track},
        {"ph": "M", "name": "thread_name", "args": {"name": "kernels"}, **track},
    ]
    # Whole nanoseconds, as Perfetto keeps them, so that rounding cannot make two overlap.
    now = 0
    for kernel in kernels:
        nanoseconds = max(round(kernel.seconds * 1e9), 2)
        details: dict[str, Any] = {"nodes": ", ".join(kernel.sources)}
        if kernel.flops:
            details |= {"operations": kernel.flops, "GFLOP/s": round(kernel.flops / nanoseconds, 2)}
        span = {"ts": now / 1e3, "dur": (nanoseconds - 1) / 1e3}
        events.append({"ph": "X", "name": kernel.kernel, "args": details, **span, **track})
        now += nanoseconds
    return {"traceEvents": events, "displayTimeUnit": "ms"}
