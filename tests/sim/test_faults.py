"""Each check finds a planted fault, and says where it is."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tests.support.simulated import device_kernel, launch, simulate
from treadle.errors import SimulationError
from treadle.sim import Simulator
from treadle.targets import parse_target


def kernel(*lines, threads=128):
    head = (
        "def faulty(task: index, thread: index, x: global_f32, y: global_f32, n: index[..., ...]):"
    )
    body = ["# from \"Planted 'fault'\"", *lines]
    return "\n".join([f"@kernel(workgroup={threads})", head, *[f"    {line}" for line in body]])


def message(text, n=0, *, workgroups=1, aliased=False, **options):
    x = np.zeros(512, np.float32)
    with pytest.raises(SimulationError) as caught:
        simulate(text, workgroups, x, x if aliased else x.copy(), n, **options)
    assert "in kernel faulty (from Planted 'fault')" in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("shift", "thread", "workgroup", "byte"),
    [(1, 127, 3, 2048), (-1, 0, 0, -4), (1 << 45, 0, 0, 1 << 47), (200, 56, 2, 2048)],
)
def test_a_load_outside_its_tensor(shift, thread, workgroup, byte):
    """The bytes after x are y's, so a check of the whole allocation would pass."""
    text = kernel("store(y, task * 128 + thread, load(x, task * 128 + thread + n))")
    found = message(text, shift, workgroups=4)
    assert found.startswith("out-of-bounds access")
    assert f"Thread {thread} of workgroup {workgroup} loads 4 bytes at byte {byte} of" in found
    assert "the buffer 'x', which has 2048 bytes" in found


def test_the_one_bad_access_among_several_is_named():
    text = kernel(*[f"store(y, thread + {start}, f32(1))" for start in (0, 400, 128)])
    assert "Thread 112 of workgroup 0 stores 4 bytes at byte 2048" in message(text)


def test_a_vector_that_is_partly_outside():
    text = kernel("store(y, thread * 4 + n, f32x4(1))")
    assert "Thread 127 of workgroup 0 stores 16 bytes at byte 2036" in message(text, 1)


@pytest.mark.parametrize("target", ["gfx906", "sm_80"])
@pytest.mark.parametrize("scope", ["shared", "private"])
@pytest.mark.parametrize(("index", "thread"), [("thread", 100), ("100", 0)])
def test_a_store_outside_an_array(target, scope, index, thread):
    arrays = [f"{name}: {scope}_f32 = allocate(100)" for name in ("tile", "neighbour")]
    found = message(kernel(*arrays, f"store(tile, {index}, f32(1))"), target=target)
    assert f"Thread {thread} of workgroup 0 stores 4 bytes at byte 400 of the {scope} arr" in found


def test_a_chosen_pointer_is_held_to_its_own_buffer():
    text = kernel(
        "p: mutable[global_f32] = y",
        "if index(thread) == i64(9):",
        "    p = address(x, 512)",
        "store(p, thread, f32(1))",
    )
    assert "Thread 9 of workgroup 0 stores 4 bytes at byte 2084 of the buffer 'x'" in message(text)


def test_a_pointer_made_from_a_number():
    def edit(text):
        return re.sub(
            r"getelementptr i8, (ptr addrspace\(1\)) %\w+, (.*)", r"inttoptr \2 to \1", text
        )

    found = message(kernel("store(y, n, f32(1))"), 1024, edit=edit)
    assert "at 0x1000, through a pointer that comes from no buffer" in found


def test_an_access_less_aligned_than_it_claims():
    text = kernel("store(y, thread * 2, f32x2(1))")
    found = message(text, edit=lambda text: text.replace("align 8", "align 16"))
    assert found.startswith("misaligned access")
    assert "Thread 1 of workgroup 0 stores 8 bytes at byte 8 of the buffer 'y'" in found


TILE = "tile: shared_f32 = allocate(128)"
FILL = "store(tile, thread, f32(1))"


@pytest.mark.parametrize(
    ("lines", "first", "second"),
    [
        (
            [FILL, "store(y, thread, load(tile, thread // 64 * 64))"],
            "Thread 1 of workgroup 0 loads 4 bytes at byte 0 of the shared array 'tile'",
            "Thread 0 stored there, with no barrier",
        ),
        (
            [FILL, "barrier()", "store(tile, thread, load(tile, (thread + 1) % 128))"],
            "Thread 1 of workgroup 0 stores 4 bytes at byte 4",
            "Thread 0 loaded there",
        ),
        (
            ["store(tile, thread % 64, convert(index(thread), f32))"],
            "Thread 64 of",
            "Thread 0 stored",
        ),
        (
            # The first to load is the one that stores, and a shuffle is no barrier.
            [
                *[FILL, "barrier()", "first: f32 = exchange(load(tile, thread // 64), 0)"],
                "store(tile, 0, first, mask=index(thread) == i64(0))",
            ],
            "Thread 0 of workgroup 0 stores",
            "Thread 63 loaded",
        ),
    ],
)
def test_a_race_on_shared_memory(lines, first, second):
    found = message(kernel(TILE, *lines), checks=True)
    assert found.startswith("race on shared memory") and first in found and second in found


def test_a_race_on_global_memory_within_a_workgroup():
    found = message(kernel("store(y, thread // 2, convert(index(thread), f32))"), checks=True)
    assert found.startswith("race on global memory")
    assert "Thread 1 of workgroup 0 stores 4 bytes at byte 0 of the buffer 'y'" in found


def test_a_race_between_workgroups():
    text = kernel(
        "barrier()", "store(y, min(task, 2) * 128 + thread, convert(index(task), f32))", "barrier()"
    )
    found = message(text, workgroups=4, checks=True)
    assert "Thread 0 of workgroup 3 stores" in found and "Thread 0 of workgroup 2 stored" in found


def test_a_race_between_two_arguments_that_overlap():
    text = kernel("store(y, task * 128 + thread, load(x, thread))")
    found = message(text, workgroups=2, aliased=True, checks=True)
    assert "workgroup 1 loads" in found and "workgroup 0 stored" in found


def test_an_atomic_races_with_a_plain_store():
    text = kernel(
        'before: i32 = atomic("add", reinterpret(y, global_i32), 0, i32(1))',
        "store(y, 0, f32(1), mask=index(thread) == i64(77))",
    )
    found = message(text, checks=True)
    assert "Thread 77 of workgroup 0 stores" in found and "Thread 0 atomically accessed" in found


def test_neighbouring_bytes_do_not_race():
    x, y = np.zeros(32, np.float32), np.zeros(32, np.float32)
    text = kernel("store(reinterpret(y, global_u8), thread, convert(index(thread), u8))")
    simulate(text, 1, x, y, 0, checks=True)
    np.testing.assert_array_equal(y.view(np.uint8), np.arange(128))


def test_shared_memory_that_only_an_earlier_workgroup_wrote():
    text = kernel(
        TILE,
        "store(tile, thread, f32(1), mask=index(thread) < index(128 - task))",
        "barrier()",
        "store(y, task * 128 + thread, load(tile, 127 - thread))",
    )
    found = message(text, workgroups=2, checks=True)
    assert found.startswith("read of uninitialised shared memory")
    assert "Thread 0 of workgroup 1 loads 4 bytes at byte 508 of the shared array 'tile'" in found
    x, y = np.zeros(256, np.float32), np.zeros(256, np.float32)
    simulate(text, 2, x, y, 0)
    assert np.flatnonzero(np.isnan(y)).tolist() == [128]


@pytest.mark.parametrize("count", [5, 64])
def test_a_divergent_barrier(count):
    """The verifier refuses this, so the branch is made to depend on the thread afterwards."""
    text = kernel("if index(task) < index(n):", "    barrier()")
    found = message(text, count, edit=lambda text: text.replace("workgroup.id", "workitem.id"))
    assert found.startswith("divergent barrier")
    assert (
        f"Thread {count} of workgroup 0 reaches the kernel's end, but thread 0 reaches a" in found
    )


def test_a_divergent_shuffle():
    text = kernel("if index(thread) < index(n):", "    other: f32 = exchange(f32(1), 0)")
    found = message(text, 70)
    assert found.startswith("divergent shuffle") and "but thread 64 reaches a shuffle" in found
    x = np.zeros(1, np.float32)
    simulate(text, 1, x, x, 64)


def test_a_shuffle_from_a_lane_that_is_not_there():
    text = kernel("other: f32 = exchange(f32(1), n)")
    target = parse_target("gfx906")
    short = replace(device_kernel(text, target), workgroup=96)
    simulator, x = Simulator(target), np.zeros(1, np.float32)
    simulator.load([short])
    with pytest.raises(SimulationError, match=r"Thread 64 .* needs lane 32"):
        launch(simulator, short, 1, x, x, 32)


def test_a_launch_after_a_fault_is_unharmed():
    target = parse_target("sm_80")
    shifted = device_kernel(kernel("store(y, thread + n, f32(1))", "barrier()"), target)
    simulator, y = Simulator(target, checks=True), np.zeros(128, np.float32)
    simulator.load([shifted])
    with pytest.raises(SimulationError, match="out-of-bounds"):
        launch(simulator, shifted, 1, y, y, 5)
    launch(simulator, shifted, 1, y, y, 0)
    assert y.all() and [each.bytes_stored for each in simulator.counts] == [512]
