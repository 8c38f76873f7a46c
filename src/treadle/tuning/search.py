"""The search: change one choice at a time, in all of the costliest kernels at once.

The profiler times each kernel by itself, so one build of a model tests many candidates.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import field

from treadle.artifact.records import History, Records, Trial
from treadle.errors import InputError
from treadle.frozen import frozen
from treadle.kernels.choices import Picks
from treadle.tuning.bench import Bench
from treadle.tuning.race import WHOLE

#: A kernel with less of the time than this is left alone.
_SMALLEST_SHARE = 0.005
#: A smaller gain may be noise.
_LEAST_GAIN = 0.02
_TRIAL_SECONDS, _FINAL_SECONDS = 0.4, 2.0


@frozen
class Budget:
    trials: float = math.inf
    seconds: float = math.inf
    #: When the time began to count.
    start: float = field(default_factory=time.monotonic)


@frozen
class Outcome:
    #: In this search, and not in those that it resumed.
    trials: int
    #: Candidates that did not build, crashed or gave another result.
    faults: int
    #: The picks in use, for each kernel that does not use its defaults.
    picks: dict[str, dict[str, str]]
    #: The default's time over the tuned program's.
    speedup: float


class Search:
    def __init__(self, bench: Bench, records: Records, save: Callable[[], None]) -> None:
        self._bench, self._records, self._save = bench, records, save
        times = bench.race(_TRIAL_SECONDS)
        if isinstance(times, str):
            raise InputError(f"cannot tune, because the default does not run: {times}")
        self._offered = {name: each.offered for name, each in bench.default_tuning.choices.items()}
        self._shares = {
            name: seconds / times.seconds[WHOLE]
            for name, seconds in times.seconds.items()
            if self._offered.get(name) and seconds >= _SMALLEST_SHARE * times.seconds[WHOLE]
        }
        self._histories = {
            name: records.kernels.setdefault(name, History()) for name in self._shares
        }
        self._trials = self._faults = 0

    def run(self, budget: Budget, report: Callable[[str, float], None]) -> Outcome:

        def spent() -> float:
            elapsed = time.monotonic() - budget.start + _FINAL_SECONDS
            return max(_share(self._trials, budget.trials), _share(elapsed, budget.seconds))

        pending: list[dict[str, Picks]] = []
        while spent() < 1 and (candidates := pending.pop() if pending else self._propose()):
            report(f"Trial {self._trials + 1}, {self._estimate():.2f}x so far", spent())
            self._trials += 1
            pending += self._try(candidates)
            self._save()
        report("Comparing with the default", 1)
        return self._conclude()

    def _propose(self) -> dict[str, Picks]:
        """A kernel's claim on the next trial is its share of the time, over its trials so far."""
        untried = {name: next(self._neighbours(name), None) for name in self._shares}
        claims = {
            name: self._shares[name] / (4 + len(self._histories[name].trials))
            for name, picks in untried.items()
            if picks is not None
        }
        least = max(claims.values(), default=0) / 4
        return {name: untried[name] or {} for name, claim in claims.items() if claim >= least}

    def _neighbours(self, name: str) -> Iterator[Picks]:
        """Untried picks that differ from the best in one choice. The choices take turns."""
        best, offered = self._best(name).picks, self._offered[name]
        tried = [{}, *(trial.picks for trial in self._histories[name].trials)]
        changes = ([(choice, each) for each in options] for choice, options in offered.items())
        for choice, option in filter(None, itertools.chain(*itertools.zip_longest(*changes))):
            picks = {**best, choice: option}
            if option == offered[choice][0]:
                del picks[choice]
            if picks not in tried:
                yield picks

    def _best(self, name: str) -> Trial:
        best = Trial({}, 1.0)
        for trial in self._histories[name].trials:
            if _beats(trial.ratio, best):
                best = trial
        return best

    def _estimate(self) -> float:
        saved = (
            share * (1 - (self._best(name).ratio or 1)) for name, share in self._shares.items()
        )
        return 1 / (1 - sum(saved))

    def _try(self, candidates: Mapping[str, Picks]) -> list[dict[str, Picks]]:
        """Records a trial of each. After a fault, gives the halves in which to look for it."""
        tuning = self._bench.enter(candidates)
        times = tuning if isinstance(tuning, str) else self._bench.race(_TRIAL_SECONDS)
        races = [times]
        # Among many trials some are lucky, so a winner has to win twice.
        if not isinstance(times, str) and any(
            _beats(times.ratios.get(name), self._best(name)) for name in candidates
        ):
            races.append(self._bench.race(_TRIAL_SECONDS))
        fault = next((each for each in races if isinstance(each, str)), "")
        if fault and len(candidates) > 1:
            return [dict(list(candidates.items())[half::2]) for half in (0, 1)]
        self._faults += bool(fault)
        for name, picks in candidates.items():
            ratios = [each.ratios[name] for each in races if not isinstance(each, str)]
            trial = Trial(dict(picks), None if fault else round(max(ratios), 4), fault)
            if _beats(trial.ratio, self._best(name)) and not isinstance(tuning, str):
                # Another algorithm brings choices of its own.
                self._offered[name] = self._offered[name] | tuning.choices[name].offered
            self._histories[name].trials.append(trial)
        return []

    def _conclude(self) -> Outcome:
        """The winners are used only if together they are right, and faster than the default."""
        picks = {name: best for name in self._shares if (best := self._best(name).picks)}
        speedup = 1.0
        if picks and not isinstance(self._bench.enter(picks), str):
            times = self._bench.race(_FINAL_SECONDS)
            speedup = 1.0 if isinstance(times, str) else max(1 / times.ratios[WHOLE], 1.0)
        picks = picks if speedup > 1 else {}
        for name, history in self._histories.items():
            history.picks = picks.get(name, {})
        self._save()
        return Outcome(self._trials, self._faults, picks, speedup)


def _beats(ratio: float | None, best: Trial) -> bool:
    return ratio is not None and ratio < (best.ratio or 1) * (1 - _LEAST_GAIN)


def _share(used: float, limit: float) -> float:
    return used / limit if limit else 1
