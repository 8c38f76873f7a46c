"""The latency of each file as it was published, beside the peers."""

import sys
from contextlib import ExitStack
from statistics import geometric_mean, median

from benchmarks.engines import ONNX_RUNTIME, OPENVINO, PEERS, TREADLE, Setup
from benchmarks.processes import Contestant, Latency, in_fresh_process, take_turns
from benchmarks.report import Table, milliseconds
from benchmarks.speed import ratios
from benchmarks.wild import files

_SLOWEST, _MEAN = 1.0, 1.45


def speed(options):
    table = Table(
        "The wide suite",
        f"Medians of {options.rounds} rounds. Every engine keeps the file's open dimensions. The "
        "speedups are the medians of each round's ratios. OpenVINO does not run every file.",
        ("Model", "Threads", TREADLE, *options.peers, "Over ONNX Runtime", "Over the faster"),
    )
    for name in options.only:
        if not files.path(name).exists():
            in_fresh_process(files.prepare, name)
    for threads in options.threads:
        speedups = {name: _race(table, name, threads, options) for name in options.only}
        slowest = min(speedups, key=lambda name: speedups[name][0])
        least = speedups[slowest][0]
        means = [geometric_mean(each) for each in zip(*speedups.values(), strict=True)]
        blanks = [""] * (1 + len(options.peers))
        table.add(f"**Slowest: {slowest}**", threads, *blanks, f"**{least:.2f}**", "")
        table.add("**Geometric mean**", threads, *blanks, *(f"**{x:.2f}**" for x in means))
        what = f"threads={threads}"
        table.expect(least >= _SLOWEST, f"{slowest}, {what}: {least:.2f}, below {_SLOWEST}")
        table.expect(means[1] >= _MEAN, f"the mean, {what}: {means[1]:.2f}, below {_MEAN}")
    return table


def _race(table, name, threads, options):
    """Adds a row, and returns the speedups over ONNX Runtime and over the faster peer."""
    inputs, engines = files.feeds(name), (TREADLE, *options.peers)
    with ExitStack() as stack:
        contestants = {
            engine: stack.enter_context(
                Contestant(Latency, Setup(engine, str(files.path(name)), threads), inputs)
            )
            for engine in engines
        }
        if OPENVINO in contestants and not _runs(contestants[OPENVINO], name):
            del contestants[OPENVINO]
        seconds = take_turns(contestants, options.rounds, pause=threads > 1)
    faster = [min(each) for each in zip(*(seconds[x] for x in PEERS if x in seconds), strict=True)]
    speedups = [median(ratios(each, seconds[TREADLE])) for each in (seconds[ONNX_RUNTIME], faster)]
    times = (milliseconds(median(seconds[each])) if each in seconds else "" for each in engines)
    table.add(name, threads, *times, *(f"{each:.2f}" for each in speedups))
    return speedups


def _runs(contestant, name):
    try:
        contestant.call("turn")
    except RuntimeError as error:
        reason = " ".join(str(error).split())[-120:]
        print(f"  {OPENVINO} does not run {name}: {reason}", file=sys.stderr)
        return False
    return True
