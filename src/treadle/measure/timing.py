"""How long a module takes to run, and on what."""

from __future__ import annotations

from collections.abc import Callable

from treadle.module import Module
from treadle.runtime.families import is_simulator
from treadle.runtime.timing import Timing, sample, seconds_of

_FEWEST_RUNS, _ENOUGH_SECONDS, _MOST_RUNS = 3, 1.0, 1000


def time_runs(run: Callable[[], object], repeat: int | None) -> Timing:
    """Of `repeat` runs, or by default of about a second's worth."""
    fewest, most = repeat or _FEWEST_RUNS, repeat or _MOST_RUNS
    return Timing.of(sample(lambda: seconds_of(run), fewest, _ENOUGH_SECONDS, most))


def place_of(module: Module, device: str | None) -> str:
    if is_simulator(device):
        return "in the simulator"
    if module.device:
        return f"on {module.target.name}"
    return f"on {module.threads} thread{'s' * (module.threads > 1)}"
