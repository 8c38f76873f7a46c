"""The gpu dialect, on the CPU and in the simulator with its race check."""

import re

import numpy as np
import pytest

import treadle
from tests.support import mlir
from treadle.driver.compiler import build
from treadle.driver.options import Options
from treadle.frontends.source import open_source

SMALLEST = """
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @kernel() kernel {
      %c0 = arith.constant 0 : index
      %byte = arith.constant 1 : i8
      %cell = memref.alloca() : memref<1xi8>
      memref.store %byte, %cell[%c0] : memref<1xi8>
      gpu.return
    }
  }
  llvm.func @main() {
    %c1 = arith.constant 1 : index
    gpu.launch_func @kernels::@kernel blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1)
    llvm.return
  }
}
"""


@pytest.fixture(scope="module", params=["cpu", "gfx906", "sm_80"])
def module(request, tmp_path_factory):
    text = (mlir.PROGRAMS / "kernels.mlir").read_text()
    return mlir.compiled(tmp_path_factory.mktemp("kernels"), text, request.param)


def test_a_scope_follows_its_value(module):
    x, out = np.full(40, 100, np.float32), np.zeros((3, 40), np.float32)
    module.call("rotate", x, out)
    # The shared, the global and the private cell, for an even thread and for an odd one.
    np.testing.assert_array_equal(out, np.tile([[2, 9], [104, 102], [9, 4]], 20))
    np.testing.assert_array_equal(x, out[1])


@pytest.mark.parametrize("threads", [0, 1, 64, 65, 300])
def test_barriers_in_a_workgroup_whose_size_is_found_at_run_time(module, threads):
    x = np.random.default_rng(0).integers(-99, 99, threads, np.int32)
    expected = x.cumsum()
    module.call("scan", x)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("module", ["sm_80"], indirect=True)
def test_too_many_threads_at_run_time(module):
    with pytest.raises(treadle.InputError, match=r"k\.mlir:\d+:\d+: a workgroup has 1025"):
        module.call("scan", np.zeros(1025, np.int32))


def test_coordinates_and_what_a_launch_captures(module):
    out = np.zeros((3, 3, 2, 2, 3, 4), np.int64)
    assert module.call("coordinates", out, 1.5) == 2.25
    digits = np.moveaxis(np.indices(out.shape), 0, -1)
    np.testing.assert_array_equal(out, digits @ 10 ** np.arange(5, -1, -1))


def test_shuffles_and_reductions(module):
    x, out = np.random.default_rng(0).permutation(96).astype(np.float64), np.zeros((6, 96))
    module.call("together", x, out)
    runs = x.reshape(6, 16)
    expected = [
        x.reshape(3, 32).sum(1).repeat(32),
        np.pad(runs[:, 5:], [(0, 0), (0, 5)], constant_values=-1).ravel(),
        np.hstack([runs[:, :1], runs[:, :-1]]).ravel(),
        runs[:, 5].repeat(16),
        np.full(96, x.sum()),
        np.full(96, 95),
    ]
    np.testing.assert_array_equal(out, expected)


def test_shuffles_that_only_some_waves_reach(module):
    x, turns = np.arange(128, dtype=np.int32), np.repeat([9, 9, 3, 3], 32)
    if not module.target.gpu or module.target.gpu.wave_size == 32:
        turns[96:] = 5
    expected = np.where(x < 64, x, np.minimum(x + turns, x | 31))
    module.call("some_waves", x, turns)
    np.testing.assert_array_equal(x, expected)


def test_shuffles_that_only_some_lanes_reach(module):
    x = np.arange(64, dtype=np.int32)
    module.call("some_lanes", x)
    assert x.tolist() == [120] * 16 + [4] * 48


def reduction(threads):
    a, o = f"memref<2x{threads}xi32>", "memref<2xi32>"
    return f"""func.func @sum{threads}(%a: {a}, %o: {o}) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %n = arith.constant {threads} : index
      gpu.launch blocks(%bx, %by, %bz) in (%gx = %c2, %gy = %c1, %gz = %c1)
                 threads(%tx, %ty, %tz) in (%sx = %n, %sy = %c1, %sz = %c1) {{
        %v = memref.load %a[%bx, %tx] : {a}
        %r = gpu.all_reduce add %v uniform {{}} : (i32) -> i32
        %first = arith.cmpi eq, %tx, %c0 : index
        scf.if %first {{ memref.store %r, %o[%bx] : {o} }}
        gpu.terminator
      }}
      return
    }}"""


@pytest.mark.parametrize("target", ["cpu", "ve", "gfx906"])
def test_a_reduction_that_one_thread_stores(tmp_path, target):
    sizes = 1, 3, 6, 16, 21, 70
    module = mlir.compiled(tmp_path, "\n".join(map(reduction, sizes)), target)
    for threads in sizes:
        a, out = np.arange(2 * threads, dtype=np.int32).reshape(2, -1), np.zeros(2, np.int32)
        module.call(f"sum{threads}", a, out)
        np.testing.assert_array_equal(out, a.sum(1))


def multiply(module):
    random = np.random.default_rng(0)
    a, b, c = (random.random(shape, np.float32) for shape in [(16, 32), (32, 24), (16, 24)])
    module.call("matmul", a, b, c)
    np.testing.assert_allclose(c, a @ b, rtol=1e-5)


@pytest.mark.parametrize("target", ["cpu", "gfx1100"])
def test_tiled_matmul(tmp_path, target):
    multiply(mlir.compiled(tmp_path, (mlir.EXAMPLES / "tiled_matmul.mlir").read_text(), target))


@pytest.mark.parametrize(("barrier", "fault"), [("filled", "uninitialised"), ("used up", "race")])
def test_tiled_matmul_needs_each_barrier(tmp_path, barrier, fault):
    text = (mlir.EXAMPLES / "tiled_matmul.mlir").read_text()
    text = text.replace(f"gpu.barrier // The tiles are {barrier}.", "")
    with pytest.raises(treadle.SimulationError, match=rf"({fault}|race).*k\.mlir:\d+"):
        multiply(mlir.compiled(tmp_path, text, "sm_80"))


@pytest.mark.parametrize(("target", "space"), [("gfx906", ", addrspace(5)"), ("sm_80", "")])
def test_the_target_decides_the_address_space_of_an_alloca(tmp_path, target, space):
    (tmp_path / "k.mlir").write_text(SMALLEST)
    for path in (tmp_path / "k.mlir", mlir.EXAMPLES / "median.mlir"):
        built = build(open_source(path), Options(target), dump=["ll"])
        modules = built.dumps["ll"].split("target triple = ")[1:]
        (device,) = [each for each in modules if each.startswith(('"amdgcn', '"nvptx'))]
        assert re.findall(r"= alloca .*align 64(.*)", device) == [space]
        assert len(re.findall("^define ", device, re.MULTILINE)) == 1
    assert mlir.compiled(tmp_path, SMALLEST, target).call("main") is None
