"""How long a module takes to run."""

from __future__ import annotations

import time
from collections.abc import Callable

_FEWEST_RUNS = 3
_MOST_RUNS = 1000
_ENOUGH_SECONDS = 1.0


def time_runs(run: Callable[[], object], repeat: int | None) -> list[float]:
    """The seconds of each of `repeat` runs, or by default of about a second's worth.

    A module's first run also faults in its memory and starts its threads, so run it once before.
    """
    seconds: list[float] = []
    while not _is_enough(seconds, repeat):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return seconds


def _is_enough(seconds: list[float], repeat: int | None) -> bool:
    if repeat is not None:
        return len(seconds) >= repeat
    if len(seconds) < _FEWEST_RUNS:
        return False
    return len(seconds) >= _MOST_RUNS or sum(seconds) >= _ENOUGH_SECONDS
