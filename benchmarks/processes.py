"""Each engine runs in a process of its own, so that no two share threads or an allocator."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks import engines

#: Long enough for an engine's threads to stop spinning before the next engine's turn.
PAUSE_SECONDS = 0.15
TURN_SECONDS = 0.1
_FEWEST_RUNS = 2


def in_fresh_process(function, *arguments):
    with _process() as process:
        return process.submit(function, *arguments).result()


class Contestant:
    """A process that holds one measurement, made by `kind(*arguments)`, and repeats it."""

    def __init__(self, kind, *arguments):
        self._process = _process()
        self._started = self._process.submit(_hold, kind, *arguments)

    def call(self, method, *arguments):
        self._started.result()
        return self._process.submit(_call_held, method, *arguments).result()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.shutdown(cancel_futures=True)


class Latency:
    """An engine, and the inputs on which it is timed."""

    def __init__(self, setup, inputs):
        self._run = engines.start(setup)
        self._inputs = inputs

    def warm_up(self):
        return self._run(self._inputs)

    def run(self, inputs):
        return self._run(inputs)

    def turn(self):
        """The median seconds of a run, after one that refills the caches and wakes the threads."""
        self.warm_up()
        seconds = []
        while len(seconds) < _FEWEST_RUNS or sum(seconds) < TURN_SECONDS:
            start = time.perf_counter()
            self._run(self._inputs)
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds)


class Roof:
    """What limits a workload: one of the meters of `treadle.measure.profile`."""

    def __init__(self, meter, threads):
        from treadle.measure import profile

        self._meter = getattr(profile, meter)(threads)

    def warm_up(self):
        self.turn()

    def turn(self):
        """Operations, or bytes, a second."""
        return self._meter.measure()


def take_turns(contestants, rounds, pause=True):
    """Each contestant's result in each round. Who goes first rotates.

    The same run drifts a great deal on a shared machine, so compare only within a round.
    Engines with one thread leave none spinning, and need no `pause`.
    """
    names = list(contestants)
    for contestant in contestants.values():
        contestant.call("warm_up")
    results = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(PAUSE_SECONDS if pause else 0)
            results[name].append(contestants[name].call("turn"))
    return results


def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


# The one measurement of a contestant's process.
_held = None


def _hold(kind, *arguments):
    global _held
    _held = kind(*arguments)


def _call_held(method, *arguments):
    return getattr(_held, method)(*arguments)
