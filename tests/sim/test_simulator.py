"""Correct kernels give the right answers, and the device refuses what a real one would."""

import numpy as np
import pytest

from tests.support.simulated import device_kernel, launch, simulate
from treadle.errors import SimulationError, TargetError
from treadle.ir.device import Span
from treadle.sim import Simulator
from treadle.sim.gpu.kernel import rewrite_kernel
from treadle.targets import parse_target

ROW_SUMS = """
@kernel(workgroup=128)
def row_sums(task: index, thread: index, x: global_f32, out: global_f32, width: index):
    partial: shared_f32 = allocate(4)
    total: mutable[f32] = f32(0)
    for i in range((width + 127) // 128):
        column: index = index(i * 128 + thread)
        total = total + load(x, task * width + column, mask=index(column) < index(width))
    for step in range(5):
        lane: index = xor(index(thread % WAVE), shl(i64(1), index(step)))
        other: f32 = exchange(total, lane)
        total = total + other
    if index(thread % 32) == i64(0):
        store(partial, thread // 32, total)
    barrier()
    if index(thread) == i64(0):
        store(out, task, reduce("add", load(partial, 0, 4)))
"""

SWAPPED_TILES = """
@kernel(workgroup=70)
def rotate(task: index, thread: index, x: global_i32, steps: index):
    first: shared_i32 = allocate(70)
    second: shared_i32 = allocate(70)
    own: private_i32 = allocate(8)
    front: mutable[shared_i32] = first
    back: mutable[shared_i32] = second
    store(front, thread, load(x, task * 70 + thread))
    for i in range(steps):
        barrier()
        store(own, i, load(front, (thread + 1) % 70))
        store(back, thread, load(own, i))
        spare: shared_i32 = front
        front = back
        back = spare
    store(x, task * 70 + thread, load(front, thread))
"""

COUNT = """
@kernel(workgroup=64)
def count(task: index, thread: index, total: global_i32):
    before: i32 = atomic("add", total, 0, i32(1))
"""


@pytest.mark.parametrize("checks", [False, True])
@pytest.mark.parametrize(("target", "wave"), [("gfx906", 64), ("gfx1100", 32), ("sm_80", 32)])
def test_shuffles_and_barriers_reduce_rows(target, wave, checks):
    x = np.random.default_rng(0).integers(-9, 9, (37, 300)).astype(np.float32)
    out = np.zeros(37, np.float32)
    simulate(ROW_SUMS.replace("WAVE", str(wave)), 37, x, out, 300, target=target, checks=checks)
    np.testing.assert_array_equal(out, x.sum(axis=1))


@pytest.mark.parametrize(("compiled_for", "reach"), [("gfx1100", 64), ("gfx1201", 32)])
def test_a_permute_stays_in_its_half_of_a_wide_wave_on_gfx11(compiled_for, reach):
    """Code for gfx1100 uses another shuffle for this reason. Code for gfx1201 need not."""
    text = """
@kernel(workgroup=64)
def reverse(task: index, thread: index, x: global_i32):
    other: i32 = exchange(load(x, thread), 63 - thread)
    store(x, thread, other)
"""
    kernel = device_kernel(text, parse_target(f"{compiled_for}:wavefrontsize64+"))
    simulator = Simulator(parse_target("gfx1100:wavefrontsize64+"))
    simulator.load([kernel])
    x = np.arange(64, dtype=np.int32)
    launch(simulator, kernel, 1, x)
    np.testing.assert_array_equal(x, np.arange(64) ^ (reach - 1))


@pytest.mark.parametrize("checks", [False, True])
def test_pointers_that_a_loop_swaps_keep_their_buffers(checks):
    x = np.arange(3 * 70, dtype=np.int32).reshape(3, 70)
    expected = np.roll(x, -5, axis=1)
    simulate(SWAPPED_TILES, 3, x, 5, checks=checks)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("checks", [False, True])
def test_atomics_are_no_race_and_lose_no_update(checks):
    total = np.zeros(1, np.int32)
    simulate(COUNT, 2000, total, checks=checks)
    assert total[0] == 2000 * 64


def test_equal_kernels_share_their_code():
    target = parse_target("gfx906")
    kernels = [device_kernel(COUNT.replace("def count", f"def {name}"), target) for name in "ab"]
    first, second = (rewrite_kernel(each, target, checks=False) for each in kernels)
    assert first.module == second.module
    simulator, total = Simulator(target), np.zeros(1, np.int32)
    simulator.load(kernels)
    for kernel, workgroups in zip(kernels, (0, 3), strict=True):
        launch(simulator, kernel, workgroups, total)
    assert total[0] == 3 * 64


def test_memory_is_copied_and_its_limits_are_kept():
    simulator, x, y = Simulator(parse_target("sm_80")), np.arange(8), np.zeros(8, np.int64)
    address = simulator.allocate(128)
    simulator.upload(address, x.ctypes.data, 64)
    simulator.copy(address + 64, address, 64)
    simulator.download(y.ctypes.data, address + 64, 64)
    np.testing.assert_array_equal(y, x)
    assert simulator.allocate(1 << 60) == 0
    with pytest.raises(SimulationError, match="destination of an upload"):
        simulator.upload(address + 72, x.ctypes.data, 64)
    simulator.free(address)
    with pytest.raises(SimulationError, match="source of a download"):
        simulator.download(y.ctypes.data, address, 64)
    with pytest.raises(SimulationError, match="cannot free"):
        simulator.free(address)


def test_bad_launches_are_refused():
    target = parse_target("gfx906")
    simulator = Simulator(target)
    simulator.load([device_kernel(COUNT, target)])
    address = simulator.allocate(4)
    with pytest.raises(SimulationError, match=r"with \(an int\). Give it \(a Span\)"):
        simulator.launch("count", 1, [address])
    with pytest.raises(SimulationError, match="buffer 'total' of kernel count, 8 bytes"):
        simulator.launch("count", 1, [Span("total", address, 8)])
    with pytest.raises(SimulationError, match="-1 workgroups"):
        simulator.launch("count", -1, [Span("total", address, 4)])
    simulator.close()
    with pytest.raises(SimulationError, match="not loaded"):
        simulator.launch("count", 1, [Span("total", address, 4)])


def test_an_intrinsic_without_a_model_is_named():
    def edit(text):
        return text.replace("workgroup.id.x", "workitem.id.y")

    with pytest.raises(SimulationError, match=r"kernel count.*llvm\.amdgcn\.workitem\.id\.y"):
        simulate(COUNT, 1, np.zeros(1, np.int32), edit=edit)


def test_a_cpu_is_not_simulated():
    with pytest.raises(TargetError, match="no GPU"):
        Simulator(parse_target("cpu"))
