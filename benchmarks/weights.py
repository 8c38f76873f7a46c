"""Weights of 4, 8 and 16 bits: products beside the machine's limits, models, and their sizes."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import engines, models, probes, small_weights
from benchmarks.engines import PEERS, TREADLE, Setup
from benchmarks.processes import Contestant, Latency, Roof, in_fresh_process, take_turns
from benchmarks.report import Table, milliseconds
from benchmarks.small_weights import Products
from benchmarks.speed import check_f32, fixed_setup, ratios, start_all
from benchmarks.workloads import pretrained_case
from treadle.debug.check import relative_error
from treadle.kernels.cpu.dots import integer_dot
from treadle.targets import host

MODELS = "minilm", "bert-base"
#: Each file of products, with the numbers of rows at which it is timed.
_PRODUCTS = {
    Products(4, has_byte_activations=True): (1, 8, 512),
    Products(8, has_byte_activations=True): (1, 512),
    Products(4, has_byte_activations=False): (1,),
    Products(8, has_byte_activations=False): (1,),
}
#: Of the largest output. Rounding normal numbers to bytes moves a sum by about half a percent.
_TOLERANCES = {True: 1e-2, False: 1e-5}
#: Each limit's meter, the shares of it that must be reached and are aimed at, and its unit.
_BANDWIDTH, _PEAK = ("BandwidthMeter", 0.75, 0.9, "GB/s"), ("BytePeakMeter", 0.45, 0.65, "GOP/s")
_PEER_RACES = {
    "MiniLM, MatMulNBits": (small_weights.four_bit_minilm, 1.3, 2),
    "MiniLM, float16": (small_weights.half_minilm, 1.2, 1.4),
}
#: Treadle may be this much further from the f32 model than the less exact peer, on the same file.
_BY_CHANCE = 1.1
_Q8_SPEEDUPS, _LEAST_COSINE = (1.8, 2.5), 0.999
_SIZES = 1.15, 1.05


def weights(options):
    table = Table(
        "Small weights",
        f"Medians of {options.rounds} rounds, in which the limits are measured too. A product is "
        f"MatMulNBits by {small_weights.SIDE} x {small_weights.SIDE} in blocks of 32, among "
        "about 170 MB of them, with a symbolic number of rows. Models take 128 tokens. Sizes are "
        "over the file's own weights, and memory is the peak that loading and two runs add.",
        ("Measure", "Threads", "Result", "Must", "Aim", "Details"),
    )
    with TemporaryDirectory(dir=models.FOLDER.parent) as folder:
        files = {str(each): (each.path(), {"x": each.inputs(1)}) for each in _PRODUCTS}
        saved = {each: _saved(*files[str(each)], folder, is_fixed=False) for each in _PRODUCTS}
        for threads in options.threads:
            _products(table, saved, threads, options.rounds)
        for threads in options.threads:
            for name in _PEER_RACES:
                _against_peers(table, name, threads, options.rounds)
            _against_f32(table, threads, options)
        first = next(iter(_PRODUCTS))
        _sizes(table, f"Products, {first}", *files[str(first)], saved[first])
        for name, (make, *_) in _PEER_RACES.items():
            file = make(), models.inputs("minilm")
            _sizes(table, name, *file, _saved(*file, folder, is_fixed=True))
    return table


def _saved(path, inputs, folder, is_fixed):
    artifact = Path(folder, path.name).with_suffix(".trd")
    setup = fixed_setup(TREADLE, path, inputs, 1)
    in_fresh_process(_save, setup if is_fixed else replace(setup, shapes={}), artifact)
    return artifact


def _save(setup, artifact):
    engines.treadle_module(setup).save(artifact)


def _products(table, saved, threads, rounds):
    cases = [(products, rows) for products, counts in _PRODUCTS.items() for rows in counts]
    with ExitStack() as stack:
        contestants = {
            meter: stack.enter_context(Contestant(Roof, meter, threads))
            for meter, *_ in (_BANDWIDTH, _PEAK)
        }
        for products, rows in cases:
            setup, x = Setup(TREADLE, str(saved[products]), threads), products.inputs(rows)
            contestants[products, rows] = stack.enter_context(Contestant(Latency, setup, {"x": x}))
        for products, rows in cases:
            found = contestants[products, rows].call("warm_up")[:, small_weights.CHECKED_COLUMNS]
            error = relative_error(found, products.expected(rows))
            limit = _TOLERANCES[products.has_byte_activations]
            table.expect(error <= limit, f"{rows} by {products}: an error of {error:.1e}")
        results = take_turns(contestants, rounds)

    for products, rows in cases:
        what, seconds = f"{rows} row{'s' * (rows > 1)}, {products}", results[products, rows]
        if rows == 8:
            gain = rows * median(ratios(results[products, 1], seconds))
            _add(table, f"{what}: rows a second over one row's", threads, gain, (3, 5), "")
            continue
        meter, *goals, unit = _BANDWIDTH if rows == 1 else _PEAK
        work = products.nbytes if rows == 1 else products.operations(rows)
        rates = [work / each for each in seconds]
        details = f"{median(rates) / 1e9:.0f} of {median(results[meter]) / 1e9:.0f} {unit}"
        what += ": of read bandwidth" if rows == 1 else ": of the integer peak"
        _add(table, what, threads, median(ratios(rates, results[meter])), goals, details, ".0%")


def _against_peers(table, name, threads, rounds):
    (make, *goals), case = _PEER_RACES[name], pretrained_case("minilm")
    setups = {each: fixed_setup(each, make(), case.inputs, threads) for each in (TREADLE, *PEERS)}
    with ExitStack() as stack:
        contestants = start_all(stack, setups, case)
        errors = {
            engine: np.linalg.norm(each.call("warm_up") - case.expected)
            / np.linalg.norm(case.expected)
            for engine, each in contestants.items()
        }
        seconds = take_turns(contestants, rounds)
    ours, theirs = errors[TREADLE], max(map(errors.get, PEERS))
    table.expect(ours <= theirs * _BY_CHANCE, f"{name}: an error of {ours:.4f}, for {theirs:.4f}")
    faster_peer = [min(each) for each in zip(*map(seconds.get, PEERS), strict=True)]
    details = "; ".join(
        f"{each} {milliseconds(median(seconds[each]))}, error {errors[each]:.4f}" for each in setups
    )
    speedup = median(ratios(faster_peer, seconds[TREADLE]))
    _add(table, f"{name}: over the faster engine", threads, speedup, goals, details)


def _against_f32(table, threads, options):
    case = pretrained_case("bert-base")
    plain = fixed_setup(TREADLE, case.files[options.exporter], case.inputs, threads)
    with ExitStack() as stack:
        contestants = start_all(stack, {"f32": plain, "q8": replace(plain, weights="q8")}, case)
        check_f32(table, "bert-base", {"f32": contestants["f32"]}, case)
        tokens = [each.call("warm_up") for each in contestants.values()]
        seconds = take_turns(contestants, options.rounds)
    first, second = (each / np.linalg.norm(each, axis=-1, keepdims=True) for each in tokens)
    cosine = (first * second).sum(axis=-1).mean()
    table.expect(cosine >= _LEAST_COSINE, f"BERT-base, q8: a mean cosine of {cosine:.5f}")
    times = "; ".join(f"{key} {milliseconds(median(each))}" for key, each in seconds.items())
    speedup, dot = median(ratios(*seconds.values())), integer_dot(host.target())
    # The goals are for a processor with an instruction for dot products of bytes.
    goals = _Q8_SPEEDUPS if dot.group == 4 else None
    what = "BERT-base, q8: over our f32"
    _add(table, what, threads, speedup, goals, f"{times}; mean cosine {cosine:.5f}")


def _sizes(table, name, path, inputs, artifact):
    own = small_weights.weight_bytes(path)
    start, _ = in_fresh_process(probes.start_up, Setup(TREADLE, str(artifact), 1), inputs)
    for what, size in (("artifact", artifact.stat().st_size), ("memory", start.model_memory)):
        details = f"{size / 1e6:.1f} MB for {own / 1e6:.1f} MB"
        _add(table, f"{name}: {what}", 1, size / own, _SIZES, details)


def _add(table, what, threads, result, goals, details, style=".2f"):
    """`goals` are what must be reached, and the aim beyond it."""
    must, aim = (format(each, style) for each in goals) if goals else ("", "")
    table.add(what, threads, f"**{result:{style}}**", must, aim, details)
    if goals:
        is_met = result >= goals[0] if goals[1] > goals[0] else result <= goals[0]
        table.expect(is_met, f"{what}, threads={threads}: {result:{style}}, for {must}")
