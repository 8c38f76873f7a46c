"""Attention by itself: its share of the peak, what a causal mask saves, and its memory."""

import time
from statistics import median

import numpy as np
from onnx import parser

import treadle
from benchmarks.processes import TURN_SECONDS
from benchmarks.report import Table, milliseconds
from benchmarks.speed import ratios
from treadle.driver.compiler import peak_module
from treadle.frontends.onnx.importer import import_model
from treadle.measure.profile import rate
from treadle.plan.program import plan
from treadle.targets import host

_HEADS = 12
#: The batch, the length and the size of a head.
_SHAPES = (
    *((1, 16, 64), (32, 16, 64), (1, 128, 64), (8, 128, 64), (32, 128, 64)),
    *((1, 512, 64), (1, 2048, 64), (1, 128, 32), (1, 512, 32), (1, 512, 128)),
)
_KINDS = "full", "attribute", "mask"
_TARGET = 0.85
_PEAK_STEPS = 512
_HUGE_PAGE = 2 << 20


def model(kind, batch, length, size):
    """Its heads lie side by side, as a projection makes them."""
    tensor = f"float[{batch}, {length}, {_HEADS * size}]"
    mask, name = (f", float[{length}, {length}] mask", ", mask") if kind == "mask" else ("", "")
    heads = f"q_num_heads = {_HEADS}, kv_num_heads = {_HEADS}"
    return parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 23]> '
        f"attention ({tensor} q, {tensor} k, {tensor} v {mask}) => ({tensor} y) "
        f"{{ y = Attention<{heads}, is_causal = {int(kind == 'attribute')}>(q, k, v {name}) }}"
    )


def attention(options):
    table = Table(
        "Attention",
        f"{_HEADS} heads in f32, with a symbolic batch and length. Times are those of the kernels. "
        "Causal ones are over the full time, and memory is what one thread needs beside the "
        "inputs and the output.",
        (
            *("Batch", "Length", "Head", "Threads", "Full", "Of peak"),
            *("Causal, by attribute", "By a mask", "Memory, causal"),
        ),
    )
    for batch, length, size in _SHAPES:
        arena = plan(
            import_model(model("attribute", batch, length, size)), host.target(), "default"
        ).arena
        for threads in options.threads:
            seconds, peaks = _race(batch, length, size, threads, options.rounds)
            full, flops = seconds.pop("full"), 4 * batch * _HEADS * length**2 * size
            share = median(flops / each / peak for each, peak in zip(full, peaks, strict=True))
            table.add(
                *(batch, length, size, threads, milliseconds(median(full)), f"{share:.0%}"),
                *(f"{median(ratios(each, full)):.2f}" for each in seconds.values()),
                f"{(arena.scratch + sum(arena.slots)) / 1024:,.0f} KiB",
            )
            table.expect(share >= _TARGET, f"attention is under {_TARGET:.0%} of the peak")
    return table


def _aligned(array):
    """A copy that starts a huge page, as a model's arena does. NumPy gives them to 4 MiB."""
    room = np.empty(array.nbytes + 2 * _HUGE_PAGE, np.uint8)
    copy = (
        room[-room.ctypes.data % _HUGE_PAGE :][: array.nbytes]
        .view(array.dtype)
        .reshape(array.shape)
    )
    copy[...] = array
    return copy


def _race(batch, length, size, threads, rounds):
    """In each round, the best time of each kind and the best rate of multiply-adds."""
    shape = 3, batch, length, _HEADS * size
    arrays = dict(
        zip("qkv", np.random.default_rng(0).standard_normal(shape, np.float32), strict=True)
    )
    arrays["mask"] = np.triu(np.full((length, length), -np.inf, np.float32), 1)
    arrays = {name: _aligned(array) for name, array in arrays.items()}
    modules = {
        kind: treadle.compile(model(kind, "b", "n", size), threads=threads) for kind in _KINDS
    }
    inputs = {kind: {x.name: arrays[x.name] for x in modules[kind].inputs} for kind in _KINDS}
    for kind, module in modules.items():
        q, k, v = (arrays[name][-1, :, -size:].astype(float) for name in "qkv")
        weights = np.exp(q @ k.T / size**0.5 + (0 if kind == "full" else arrays["mask"]))
        found = module.run(inputs[kind])["y"][-1, :, -size:]
        np.testing.assert_allclose(found, weights @ v / weights.sum(-1, keepdims=True), atol=1e-5)

    peak, seconds, peaks = (
        peak_module("cpu", threads, _PEAK_STEPS),
        {kind: [] for kind in _KINDS},
        [],
    )
    for _ in range(rounds):
        rates = []
        for kind, module in modules.items():
            times, end = [], time.perf_counter() + TURN_SECONDS / len(_KINDS)
            while not times or time.perf_counter() < end:
                times.append(sum(each.seconds for each in module.profile(inputs[kind], repeat=1)))
                rates.append(rate(peak.profile({}, repeat=1)))
            seconds[kind].append(min(times))
        peaks.append(max(rates))
    return seconds, peaks
