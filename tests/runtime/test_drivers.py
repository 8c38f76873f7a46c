"""HIP and CUDA, against stand-in libraries, and on a real GPU where there is one."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import treadle
from tests.runtime.on_stand_in import built, run_and_compare
from tests.support import needs
from tests.support.graphs import artifact_of, assert_close, kernel_of, model_of, normal
from treadle import te
from treadle.gemm.launch import Scratch
from treadle.graph import ops
from treadle.ir.device import Span
from treadle.ir.parser import parse
from treadle.module import Module
from treadle.reports.resources import find_ptxas, resources_of
from treadle.runtime import open_device
from treadle.targets import installed, parse_target


def test_a_run_uploads_only_its_inputs_and_allocates_nothing(driver):
    module = Module(driver.artifact)
    assert not driver.calls, "nothing is loaded before it is used"
    run_and_compare(module, 3)
    assert driver.uploaded == [driver.artifact.weights.size, 512]
    before = driver.calls.copy()
    run_and_compare(module, 3)
    again = driver.calls - before
    assert (again["upload"], again["allocate"], again["free"], again["copy"]) == (1, 0, 0, 1)
    for rows in (70, 0, 1):
        run_and_compare(module, rows)


def test_threads_share_one_module(driver):
    module = Module(driver.artifact)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: run_and_compare(module, rows), range(1, 13)))
    assert driver.calls["load"] == len(driver.artifact.kernels)


def test_every_return_code_is_checked(driver):
    def use(module):
        for rows in (2, 2, 3):
            run_and_compare(module, rows)
        module.profile({"x0": module.to_device(normal(2, 40))}, 1)

    use(module := Module(driver.artifact))
    # A device that does not tell its chip is still tried. A finalizer has no one to tell.
    skipped = {"properties", "synchronize", "free", "release"}
    skipped |= {"end_event", "end_graph", "end_executable"}  # which would leak
    for name in sorted(driver.calls.keys() - skipped):
        driver.failing = {name: 719}
        with pytest.raises(treadle.TargetError, match=r"gave plantedError \(719\)"):
            use(failing := Module(driver.artifact))
        driver.failing = {}
        del failing
    driver.failing = {"allocate": 2}
    with pytest.raises(treadle.Error, match="out of memory"):
        run_and_compare(module, 50)
    driver.failing = {}
    run_and_compare(module, 50)


def test_with_no_device_the_simulator_is_suggested(driver):
    driver.failing = {"init": 100}
    with pytest.raises(treadle.TargetError, match=r"no \w+ GPU can be used.*--device sim"):
        run_and_compare(Module(driver.artifact), 1)


def test_with_no_library_the_simulator_is_suggested(tmp_path, monkeypatch):
    monkeypatch.setattr(installed, "CUDA_LIBRARIES", [str(tmp_path / "libcuda.so.1")])
    with pytest.raises(treadle.TargetError, match=r"libcuda.so.1.*--device sim"):
        run_and_compare(Module(built("sm_80")), 1)


def test_the_callers_device_stays_current(driver):
    """On AMD, the code is also for the third device, and not for the first."""
    driver.chips[:0] = ["gfx1036", "gfx1100"]
    driver.current[:] = theirs = [1] if driver.vendor == "amd" else [0, 0xF00D]
    module = Module(driver.artifact)
    run_and_compare(module, 3)
    assert driver.current == theirs
    assert driver.used == {2 if driver.vendor == "amd" else 0}
    driver.failing = {"replay": 719}
    with pytest.raises(treadle.TargetError):
        run_and_compare(module, 3)
    del module
    gc.collect()
    assert driver.current == theirs and not driver.modules


@pytest.mark.parametrize("count", [512, 513, 600])
def test_a_kernel_takes_any_number_of_arguments(driver, count):
    """Drivers take 4 KiB of them, which is 512."""
    pointers = ", ".join(f"x{n}: global_i64" for n in range(count - 2))
    text = f"""
@kernel(workgroup=1)
def wide(task: index, thread: index, y: global_i64, {pointers}, at: index):
    store(y, at, load(x7, 0) - load(x{count - 3}, 0))
"""
    target, words = parse_target(driver.chip), np.arange(8 * count, dtype=np.int64)
    driver.serve([kernel := kernel_of(parse(text)[0], target, back_end=True)])
    if not (driver.vendor == "amd" or find_ptxas()):
        needs.missing("needs ptxas (pip install nvidia-cuda-nvcc)")
    assert resources_of(kernel, target).spills == 0
    with closing(open_device(None, target)) as device, Scratch(device) as memory:
        device.load([kernel])
        start = memory.upload("words", words).address
        y, *xs = (Span("words", start + 64 * n, 64) for n in range(count - 1))
        device.launch("wide", 1, [y, *xs, 0])
        device.launch("wide", 1, [y, *xs[::-1], 1])
        device.download(words.ctypes.data, start, 16)
    assert words[:2].tolist() == [8 * (10 - count), 8 * (count - 10)]


def test_a_concat_of_600_inputs(driver):
    parts = [normal(2, seed=n) for n in range(600)]
    model = model_of(lambda *xs: ops.concat(xs, 0), *parts)
    artifact = artifact_of(model, driver.chip, back_end=True)
    driver.serve(artifact.kernels)
    [joined] = Module(artifact).run({f"x{n}": x for n, x in enumerate(parts)}).values()
    np.testing.assert_array_equal(joined, np.concatenate(parts))


def test_a_grid_may_pass_65535_in_y_and_z(driver):
    x = te.placeholder((70_000,), name="x")
    y = te.compute(x.shape, lambda i: x[i] + 1, name="y")
    z = te.compute(x.shape, lambda i: y[i] * 2, name="z")
    schedule = te.create_schedule(z.op)
    for tensor, axis in ((y, "blockIdx.y"), (z, "blockIdx.z")):
        schedule[tensor].bind(tensor.op.axis[0], te.thread_axis(axis))
    function = treadle.build(schedule, [x, z], target=driver.chip)
    driver.serve(function._artifact.kernels)
    function(given := normal(70_000), found := np.empty(70_000, np.float32))
    np.testing.assert_array_equal(found, (given + 1) * 2)


@pytest.mark.parametrize("driver", ["gfx906"], indirect=True)
@pytest.mark.parametrize("grid", [(1 << 31, 1, 1), (1, 65_536, 1), (1, 1, 65_536)])
def test_a_grid_that_hip_rejects_is_refused_by_name(driver, grid):
    with closing(open_device(None, parse_target(driver.chip))) as device:
        device.load(kernels := driver.artifact.kernels)
        with pytest.raises(treadle.InputError, match=f"{kernels[0].name} needs {grid[0]} by"):
            device.launch_packed(kernels[0].name, grid, b"")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["rocm", "cuda"])
@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_real_gpu_agrees_with_the_cpu(kind, precision):
    if not (installed.amd_chips() if kind == "rocm" else installed.nvidia_chips()):
        pytest.skip(f"needs a GPU for {kind}")
    inputs = {"data": np.random.default_rng(0).random((1, 3, 224, 224), np.float32)}
    found = treadle.compile("zoo:resnet18", kind, precision=precision).run(inputs)["scores"]
    expected = treadle.compile("zoo:resnet18").run(inputs)["scores"]
    assert_close(found, expected, 1e-4 if precision == "f32" else 1e-2)
