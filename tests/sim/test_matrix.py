"""The simulator's lane layouts against the kernels', which were written apart."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import finfo

from tests.support.simulated import device_kernel, launch, simulate
from treadle.errors import SimulationError
from treadle.sim import Simulator
from treadle.targets import parse_target
from treadle.targets.matrix import INSTRUCTIONS


def target_of(row):
    target = parse_target(row.chips[0])
    gpu = replace(target.gpu, wave_size=row.wave_size, matrix_instructions=(row.name,))
    return replace(target, gpu=gpu)


def twice(row, threads):
    """Each thread loads its fragments from rows of its own. The result is `2 * a @ b + c`."""
    a, b, c = row.operand_types
    return f"""
@kernel(workgroup={threads})
def twice(
    task: index, thread: index, a: global_{a.dtype}, b: global_{b.dtype}, c: global_{c.dtype}
):
    left: {a} = load(a, thread * {a.lanes}, {a.lanes})
    right: {b} = load(b, thread * {b.lanes}, {b.lanes})
    once: {c} = matrix_multiply({row.name!r}, left, right, load(c, thread * {c.lanes}, {c.lanes}))
    again: {c} = matrix_multiply({row.name!r}, left, right, once)
    store(c, thread * {c.lanes}, again)
"""


def fragments(matrices, layout, axes, lanes, dtype):
    """From [wave, row, column] to [wave, lane, element]."""
    places = [
        [
            [layout.coordinate(axis, lane, at) for at in range(layout.elements)]
            for lane in range(lanes)
        ]
        for axis in axes
    ]
    return np.ascontiguousarray(matrices[:, places[0], places[1]].astype(dtype.numpy))


def operands(row, waves):
    (m, n, k), lanes, random = row.shape, row.wave_size, np.random.default_rng(0)
    a, b, c = (random.integers(-8, 8, (waves, *shape)) for shape in ((m, k), (k, n), (m, n)))
    return (
        fragments(a, row.a, "mk", lanes, row.dtype),
        fragments(b, row.b, "kn", lanes, row.dtype),
        fragments(c, row.c, "mn", lanes, row.accumulator),
        fragments(2 * a @ b + c, row.c, "mn", lanes, row.accumulator),
    )


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_an_instruction_multiplies(name):
    row = INSTRUCTIONS[name]
    a, b, c, expected = operands(row, waves=2)
    simulate(twice(row, 2 * row.wave_size), 1, a, b, c, target=target_of(row))
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("name", ["mfma_f32_32x32x8f16", "mfma_f32_16x16x16bf16_1k"])
@pytest.mark.parametrize(
    ("chip", "suffix", "flushes"),
    [("gfx90a", "", True), ("gfx90a", ".widened", False), ("gfx942", "", False)],
)
@pytest.mark.simulator
def test_subnormal_halves_are_flushed_on_gfx90a_alone(name, chip, suffix, flushes):
    row = INSTRUCTIONS[name + suffix]
    a, b, c, _ = operands(row, waves=1)
    least = float(finfo(row.dtype.numpy).smallest_normal)
    a[..., ::2], a[..., 1::2], b[...], c[...] = least, -least / 4, 1024, 0
    simulate(twice(row, 64), 1, a, b, c, target=chip)
    np.testing.assert_array_equal(c, row.shape[2] * 1024 * least * (1 if flushes else 0.75))


def test_subnormal_results_are_flushed_on_gfx90a():
    row = INSTRUCTIONS["mfma_f32_16x16x16bf16_1k"]
    a, b, c, _ = operands(row, waves=1)
    a[...], b[...] = 2.0**-70, 2.0**-70
    for chip, expected in (("gfx90a", 0), ("gfx942", 32 * 2.0**-140)):
        c[...] = 0
        simulate(twice(row, 64), 1, a, b, c, target=chip)
        np.testing.assert_array_equal(c, expected)


def test_a_product_may_be_the_next_one_s_factor():
    """Also, more factors are live at once here than the simulator exchanges in one go."""
    row = INSTRUCTIONS["mfma_f32_16x16x4f32"]
    lines = [
        "@kernel(workgroup=64)",
        "def chain(task: index, thread: index, x: global_f32):",
        "    sums: mutable[f32x4] = f32x4(0)",
        *[
            line
            for step in range(80)
            for line in (
                f"    part{step}: f32x4 = matrix_multiply({row.name!r}, f32({step}), f32(1), sums)",
                f"    sums = part{step}",
            )
        ],
        f"    last: f32x4 = matrix_multiply({row.name!r}, shuffle(sums, sums, [0]), f32(2), sums)",
        "    store(x, thread * 4, last)",
    ]
    x = np.zeros(256, np.float32)
    simulate("\n".join(lines), 1, x, target="gfx90a")
    np.testing.assert_array_equal(x, (4 * 2 + 1) * 4 * sum(range(80)))


def test_its_work_is_counted():
    row = INSTRUCTIONS["mfma_f32_32x32x8f16"]
    a, b, c, _ = operands(row, waves=1)
    (counts,) = simulate(twice(row, 64), 1, a, b, c, target="gfx90a", checks=True).counts
    assert counts.flops == 2 * (2 * 32 * 32 * 8)


@pytest.mark.parametrize(("wave", "lane"), [(32, 21), (64, 53)])
@pytest.mark.simulator
def test_unequal_copies_are_found(wave, lane):
    row = INSTRUCTIONS[f"wmma_f32_16x16x16_f16.gfx11.w{wave}"]
    a, b, c, _ = operands(row, waves=2)
    b[1, lane, 9] += 1
    message = f"Thread {wave + lane} of workgroup 0 holds other values of B than lane 5"
    with pytest.raises(SimulationError, match=message):
        simulate(twice(row, 2 * wave), 1, a, b, c, target=target_of(row))


@pytest.mark.simulator
def test_a_short_wave_is_found():
    row, target = INSTRUCTIONS["mfma_f32_16x16x4f32"], parse_target("gfx90a")
    kernel = replace(device_kernel(twice(row, 128), target), workgroup=96)
    simulator = Simulator(target)
    simulator.load([kernel])
    with pytest.raises(SimulationError, match=r"incomplete wave.*\n  Thread 64 .* matrix instr"):
        launch(simulator, kernel, 1, *operands(row, waves=2)[:3])
