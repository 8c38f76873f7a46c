"""Checks a candidate and times it beside the default. This runs in a worker, which may crash."""

from __future__ import annotations

import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from treadle.debug.check import TOLERANCES, relative_error
from treadle.errors import Error, TargetError
from treadle.frozen import frozen
from treadle.ir.dtypes import Array, DType
from treadle.module import Module, load
from treadle.runtime.timing import sample, seconds_of
from treadle.system.calls import dying_after

#: A model's inputs by name, or a function's arguments in order.
Arguments: TypeAlias = Mapping[str, Array] | Sequence[Any]

#: Stands for the whole program among the descriptions of kernels.
WHOLE = ""
_FEWEST_ROUNDS = 5
#: A candidate is stopped after this many times the default's time, plus these seconds.
_PATIENCE, _GRACE_SECONDS = 100, 10
#: After a kernel's fault, a GPU's driver refuses all further work from the process.
_has_faulted = threading.Event()


@frozen
class Entrant:
    artifact: Path
    #: By kernel name.
    description_of: Mapping[str, str]


@frozen
class Race:
    default: Entrant
    candidate: Entrant
    arguments: Arguments
    threads: int
    seconds: float
    #: The least that is allowed, whatever the dtype.
    tolerance: float


@frozen
class Times:
    """Medians over the rounds, by description."""

    seconds: dict[str, float]
    #: The candidate's time over the default's.
    ratios: dict[str, float]


def run_race(race: Race) -> Times | str:
    """Gives the times, or what was wrong with the candidate."""
    if _has_faulted.is_set():
        os._exit(1)  # The job then has its second try, in a new worker.
    try:
        return _race(race)
    except Error as error:
        if isinstance(error, TargetError):
            _has_faulted.set()
        return str(error)


def _race(race: Race) -> Times | str:
    entrants = race.default, race.candidate
    default, candidate = modules = [load(e.artifact, threads=race.threads) for e in entrants]
    expected: list[Array] = []
    usual = seconds_of(lambda: expected.extend(_results(default, race.arguments)))
    with dying_after(int(_PATIENCE * usual) + _GRACE_SECONDS):
        found = _results(candidate, race.arguments)
    for ours, theirs in zip(found, expected, strict=True):
        allowed = max(TOLERANCES.get(DType.of(theirs), 0), race.tolerance)
        if (difference := relative_error(ours, theirs)) > allowed:
            return f"its result differs from the default's by {difference:.1e} of the largest value"

    orders = itertools.cycle((1, -1))

    def one_round() -> list[dict[str, float]]:
        order = next(orders)
        turns = list(zip(modules, entrants, strict=True))[::order]
        return [_turn(*each, race.arguments) for each in turns][::order]

    rounds = sample(one_round, _FEWEST_ROUNDS, race.seconds)
    names = rounds[0][0].keys() & rounds[0][1].keys()
    return Times(
        {name: float(np.median([old[name] for old, _ in rounds])) for name in names},
        {name: float(np.median([new[name] / old[name] for old, new in rounds])) for name in names},
    )


def _copies(arguments: Sequence[Any]) -> list[Any]:
    return [each.copy() if isinstance(each, np.ndarray) else each for each in arguments]


def _results(module: Module, arguments: Arguments) -> list[Array]:
    if isinstance(arguments, Mapping):
        return list(module.run(arguments).values())
    module(*(copies := _copies(arguments)))
    return [each for each in copies if isinstance(each, np.ndarray)]


def _turn(module: Module, entrant: Entrant, arguments: Arguments) -> dict[str, float]:
    """Kernels are timed inside the model, where their weights are cold, after a run to warm up."""
    seconds: dict[str, float] = defaultdict(lambda: 1e-9)
    if isinstance(arguments, Mapping):
        for launch in module.profile(arguments, repeat=1):
            for name in (WHOLE, entrant.description_of[launch.kernel]):
                seconds[name] += launch.seconds
        return seconds
    timing = module.time_evaluator(module.entry_name, number=1)(*_copies(arguments))
    return dict.fromkeys((WHOLE, *entrant.description_of.values()), timing.mean)
