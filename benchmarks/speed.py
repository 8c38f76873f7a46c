"""Latency beside the peers, and what symbolic shapes cost."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

import numpy as np

from benchmarks import models
from benchmarks.accuracy import expect_accurate
from benchmarks.engines import PEERS, TREADLE, Setup
from benchmarks.processes import Contestant, Latency, Roof, take_turns
from benchmarks.report import Table, milliseconds
from benchmarks.workloads import WORKLOADS, f32_samples, pretrained_case
from treadle.debug.check import relative_error
from treadle.kernels.cpu.dots import bf16_dot
from treadle.targets import host

_SYMBOLIC_MODEL = "bert-base"
_SYMBOLIC_LIMIT = 1.05
_TRIAL_ROUNDS = 2
_ERROR_SAMPLES = 16
#: Two right runs of one int8 model round some ties apart, and later layers magnify that.
_BY_CHANCE = 1.03
_PEAK = "peak"


def speed(options):
    table = Table(
        "Speed",
        f"Medians of {options.rounds} rounds. The speedup is the median, and the range, of each "
        "round's ratio to that round's faster peer. Below f32, the error is the root mean square "
        "distance from the f32 result, as a share of that result's, over 16 inputs: Treadle's, "
        "then OpenVINO's for bf16 and ONNX Runtime's for int8.",
        ("Model", "Threads", TREADLE, *PEERS, "Speedup", "Target", "Of peak", "Error"),
    )
    for workload in (WORKLOADS[name] for name in options.models):
        if workload.precision == "bf16" and not bf16_dot(host.target()):
            print(f"  {workload.name} is left out: this CPU has no bf16 products", file=sys.stderr)
            continue
        case = workload.prepare()
        exporters = dict.fromkeys(workload.peers, tuple(case.files))
        exporters[TREADLE] = (
            options.exporter if options.exporter in case.files else min(case.files),
        )
        for threads in options.threads:
            # The trial between a peer's files is held once, at the first number of threads.
            exporters = _race(table, workload, case, threads, exporters, options.rounds)
    return table


def symbolic(options):
    table = Table(
        "Symbolic shapes",
        "One build for every batch size and length, beside one for batch 1 and 128 tokens.",
        ("Model", "Threads", "Symbolic", "Fixed", "Ratio"),
    )
    name = _SYMBOLIC_MODEL
    if name not in options.models:
        return table
    case = pretrained_case(name)
    for threads in options.threads:
        fixed = fixed_setup(TREADLE, case.files[options.exporter], case.inputs, threads)
        setups = {"symbolic": replace(fixed, shapes={}), "fixed": fixed}
        with ExitStack() as stack:
            contestants = start_all(stack, setups, case)
            check_f32(table, name, contestants, case)
            seconds = take_turns(contestants, options.rounds)
        ratio = median(ratios(seconds["symbolic"], seconds["fixed"]))
        times = (milliseconds(median(seconds[build])) for build in setups)
        table.add(name, threads, *times, f"{ratio:.3f}")
        table.expect(
            ratio <= _SYMBOLIC_LIMIT,
            f"{name}, {_threads(threads)}: symbolic shapes take {ratio:.3f} of the fixed build's "
            f"time, above {_SYMBOLIC_LIMIT}",
        )
    return table


def fixed_setup(engine, path, inputs, threads):
    shapes = {key: array.shape for key, array in inputs.items()}
    return Setup(engine, str(path), threads, shapes, models.dimensions(path, shapes))


def _race(table, workload, case, threads, exporters, rounds):
    """Adds a row. Of each engine's candidate exporters, returns the one that it ran."""
    setups = {
        (engine, exporter): _setup(engine, workload, case.files[exporter], case.inputs, threads)
        for engine, candidates in exporters.items()
        for exporter in candidates
    }
    what = f"{workload.name}, {_threads(threads)}"
    with ExitStack() as stack:
        meter = "BandwidthMeter" if workload.gigabytes else "PeakMeter"
        work = workload.gigabytes or workload.gigaflop
        peak = {_PEAK: stack.enter_context(Contestant(Roof, meter, threads))} if work else {}
        entrants = start_all(stack, setups, case)
        for each in (*peak.values(), *entrants.values()):
            each.call("warm_up")
        chosen = {
            engine: fastest({exporter: entrants[engine, exporter] for exporter in candidates})
            for engine, candidates in exporters.items()
        }
        contestants = {engine: entrants[engine, exporter] for engine, exporter in chosen.items()}
        if workload.precision == "f32":
            errors = check_f32(table, what, contestants, case)
        else:
            errors = _check_low_precision(table, what, contestants, workload)
        results = take_turns(contestants | peak, rounds)

    faster_peer = [min(each) for each in zip(*map(results.get, workload.peers), strict=True)]
    speedups = ratios(faster_peer, results[TREADLE])
    speedup, share = median(speedups), ""
    if peak:
        rates = [work * 1e9 / seconds for seconds in results[TREADLE]]
        share = f"{median(ratios(rates, results[_PEAK])):.0%}"
        share += " (memory)" if workload.gigabytes else ""
    table.add(
        workload.name,
        threads,
        *(milliseconds(median(results[e])) if e in results else "" for e in (TREADLE, *PEERS)),
        f"**{speedup:.2f}** ({min(speedups):.2f} to {max(speedups):.2f})",
        workload.target,
        share,
        errors,
    )
    miss = f"{what}: a speedup of {speedup:.3f}, below {workload.target}"
    table.expect(speedup >= workload.target, miss)
    return {engine: (exporter,) for engine, exporter in chosen.items()}


def _setup(engine, workload, path, inputs, threads):
    setup = fixed_setup(engine, path, inputs, threads)
    if workload.precision == "bf16":
        setup = replace(setup, precision="bf16")
    return replace(setup, shapes={}) if workload.is_symbolic and engine == TREADLE else setup


def start_all(stack, setups, case):
    """Starts a contestant for each setup, all at once."""
    return {
        key: stack.enter_context(Contestant(Latency, setup, case.inputs))
        for key, setup in setups.items()
    }


def check_f32(table, what, contestants, case):
    for key, contestant in contestants.items():
        error = relative_error(contestant.call("warm_up"), case.expected)
        expect_accurate(table, error, f"{what}, {key}")
    return ""


def _check_low_precision(table, what, contestants, workload):
    samples, peer = f32_samples(workload.model, _ERROR_SAMPLES), workload.peers[0]

    def error(engine):
        return np.mean(
            [
                np.linalg.norm(contestants[engine].call("run", x) - y) / np.linalg.norm(y)
                for x, y in samples
            ]
        )

    ours, theirs = error(TREADLE), error(peer)
    limit = theirs * (_BY_CHANCE if workload.precision == "int8" else 1)
    table.expect(ours <= limit, f"{what}: an error of {ours:.4f}, above {peer}'s {theirs:.4f}")
    return f"{ours:.4f} / {theirs:.4f}"


def fastest(contestants):
    if len(contestants) == 1:
        return next(iter(contestants))
    seconds = take_turns(contestants, _TRIAL_ROUNDS)
    return min(seconds, key=lambda key: min(seconds[key]))


def ratios(numerators, denominators):
    return [above / below for above, below in zip(numerators, denominators, strict=True)]


def _threads(count):
    return f"{count} thread{'s' if count > 1 else ''}"
