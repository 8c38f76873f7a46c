"""Times each case on both engines, in one process, and checks that their results agree."""

import statistics
import sys
import time
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks import engines
from benchmarks.operators import layers, movement, numbers
from benchmarks.operators.case import GROWING
from benchmarks.report import Table
from treadle.codegen.workers import Workers
from treadle.driver.compilation import Compilation
from treadle.driver.front_halves import program_of
from treadle.driver.options import Options, checked
from treadle.frontends.source import open_source
from treadle.module import Module
from treadle.targets import parse_target

CASES = [*layers.CASES, *numbers.CASES, *movement.CASES]
SCALE = 10
#: The targets hold for operators that take longer than this.
SHORTEST_SECONDS = 50e-6
LEAST_RATIO, MOST_GROWTH = 0.8, 1.5

_ROUNDS, _TURN_SECONDS = 5, 0.002
_SETTLING_RUNS, _MOST_SETTLING_SECONDS = 12, 0.03
#: Treadle's idle threads have stopped spinning by then. ONNX Runtime's end with their session.
_PAUSE_SECONDS = 0.002


@dataclass(frozen=True)
class Race:
    #: The seconds of our fastest turn, which a busy machine disturbs the least.
    ours: float
    #: The median over the rounds of their time over ours.
    ratio: float

    @property
    def is_lost(self):
        return self.ratio < LEAST_RATIO and self.ours > SHORTEST_SECONDS


def operators(options):
    table = Table(
        "Single operators",
        "Speed over ONNX Runtime's, with fixed sizes / with symbolic ones, the lowest first. "
        f"The time is Treadle's, with fixed sizes. Growth is the time at {SCALE} times the size, "
        "over what the algorithm needs, plus what a copy of the same bytes loses to the caches.",
        (
            "Operator",
            "Time",
            *(f"{count} thread{'s' * (count > 1)}" for count in options.threads),
            f"At {SCALE} times the size",
            "Growth",
        ),
    )
    rows = []
    with Workers(1) as workers:
        for case in CASES:
            if options.only and not any(word.lower() in case.name.lower() for word in options.only):
                continue
            try:
                rows.append(_row(case, options.threads, table, workers))
            except Exception as error:  # One engine's refusal should not lose the other rows.
                table.expect(False, f"{case.name} failed: {str(error).strip().splitlines()[0]}")
                print(f"  {table.missed[-1]}", file=sys.stderr)
            else:
                print("  " + "  ".join(rows[-1][1]), file=sys.stderr)
    table.rows = [cells for _, cells in sorted(rows)]
    return table


def _compile(model, shapes, workers):
    """As `treadle.compile`, which would take longer to start its workers than to use them."""
    run = Compilation("operator", checked(Options("cpu", shapes), parse_target("cpu")))
    return run.build_uncached(program_of(open_source(model, None), run), workers).artifact


def _row(case, threads, table, workers):
    """The lowest ratio, and the cells."""
    model, small, large = case.model(), case.arrays(), case.arrays(SCALE)
    shapes = {name: x.shape for name, x in small.items()}
    race = partial(_race, case, model.SerializeToString())
    artifacts = [_compile(model, each, workers) for each in (shapes, None)]
    pairs = [race([Module(each, count) for each in artifacts], small) for count in threads]
    symbolic = Module(artifacts[1], threads[0])
    (grown,) = race([symbolic], large)
    growth = _growth(case, symbolic, small, large)
    races = [grown, *(each for pair in pairs for each in pair)]
    lowest = min(each.ratio for each in races)
    table.expect(not any(each.is_lost for each in races), f"{case.name} is at {lowest:.2f}x")
    table.expect(growth <= MOST_GROWTH, f"{case.name} has a growth of {growth:.1f}")
    ratios = (" / ".join(f"{each.ratio:.2f}x" for each in pair) for pair in pairs)
    time_taken = f"{pairs[0][0].ours * 1e6:,.0f} µs"
    return lowest, (case.name, time_taken, *ratios, f"{grown.ratio:.2f}x", f"{growth:.1f}")


def _race(case, model, modules, inputs):
    threads, theirs, ours = modules[0].threads, [], [[] for _ in modules]
    session = None
    for _ in range(_ROUNDS):
        session = session or engines.onnxruntime_session(model, threads)
        if not theirs:
            expected = [x.copy() for x in session.run(None, inputs)]
            for module in modules:
                _check(case, list(module.run(inputs).values()), expected)
        time.sleep(_PAUSE_SECONDS * (threads > 1))
        theirs.append(_seconds(partial(session.run, None, inputs)))
        session = session if threads == 1 else None
        for module, seconds in zip(modules, ours, strict=True):
            time.sleep(_PAUSE_SECONDS * (threads > 1))
            seconds.append(_seconds(partial(module.run, inputs)))
    return [Race(min(x), statistics.median(np.divide(theirs, x))) for x in ours]


def _check(case, found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise ValueError(f"it gives {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}")
        if not np.array_equal(ours, theirs):
            # Integers that are wider than a quantized number are positions or exact sums.
            is_exact = theirs.dtype.kind != "f" and theirs.itemsize > 1
            error = np.abs(np.subtract(ours, theirs, dtype="f8")).max()
            if is_exact or not error <= case.tolerance * np.abs(theirs).max():
                raise ValueError(f"its result differs by {error:.3g}")


def _seconds(run):
    """The median of a turn. The first run fills the caches, and counts only if it is the last."""
    seconds = []
    while sum(seconds) < _TURN_SECONDS * (1 if len(seconds) > 2 else 5):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:] or seconds)


def _growth(case, module, small, large):
    """The median over the rounds. The caches' speed drifts, so each round has all four times."""
    size = case.sizes()[GROWING]
    factor = case.cost(SCALE * size) / case.cost(size)
    runs = [partial(module.run, x) for x in (small, large)]
    runs += [_copy([*x.values(), *module.run(x).values()]) for x in (small, large)]

    def once():
        short, long, short_copy, long_copy = map(_settled_seconds, runs)
        return long / (factor * short + max(long_copy - factor * short_copy, 0))

    return statistics.median(once() for _ in range(_ROUNDS))


def _settled_seconds(run):
    """A last-level cache takes many runs to adopt a working set, however short those are."""
    end = time.perf_counter() + _MOST_SETTLING_SECONDS
    for _ in range(_SETTLING_RUNS):
        if time.perf_counter() < end:
            run()
    return _seconds(run)


def _copy(arrays):
    """Touches as many bytes as these have, by copying half of them."""
    source = np.ones(sum(x.nbytes for x in arrays) // 2, "u1")
    return partial(np.copyto, source.copy(), source)
