"""Chooses what a selftest tries."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

from treadle.errors import InputError, TargetError
from treadle.runtime.families import check_device, is_simulator, runs_here
from treadle.selftest.cases import CASES
from treadle.selftest.isolation import Trial
from treadle.selftest.speed import races, try_race
from treadle.selftest.trials import Bench, Outcome, try_case
from treadle.targets import Target, parse_target


def choose(
    target: Target, device: str | None, words: Sequence[str]
) -> tuple[dict[str, Trial], dict[str, Trial]]:
    """The trials of results and those of speed, whose names hold any of the words."""
    check_device(device, target)
    if not is_simulator(device) and not runs_here(target):
        other = "add `--device sim`" if target.family.has_simulator else "run it on such a machine"
        raise TargetError(
            f"this machine has no {target.name} that Treadle can use",
            f"Check its driver, name another target, or {other}.",
        )
    results: dict[str, Trial] = {case.name: partial(_case, n) for n, case in enumerate(CASES)}
    speeds: dict[str, Trial] = {}
    if not is_simulator(device) and find_spec("torch"):
        names = [f"speed {race.name} {race.dtype}" for race in races(target)]
        speeds = {name: partial(_race, n) for n, name in enumerate(names)}
    for word in words:
        if not any(word in name for name in results | speeds):
            kinds = dict.fromkeys(name.split()[0] for name in results | speeds)
            raise InputError(f"no case is named {word!r}", f"Choose from {', '.join(kinds)}.")

    def chosen(trials: dict[str, Trial]) -> dict[str, Trial]:
        return {name: x for name, x in trials.items() if any(w in name for w in words or [""])}

    return chosen(results), chosen(speeds)


# Cases hold functions that do not pickle, so their numbers travel.
def _case(number: int, bench: Bench) -> Outcome:
    return try_case(bench, CASES[number])


def _race(number: int, bench: Bench) -> Outcome:
    return try_race(bench, list(races(parse_target(bench.target)))[number])
