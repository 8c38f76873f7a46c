"""Programs for `mlir-runner`, with vectors and tensors, print what it prints."""

# MLIR has an operation on one line.
# ruff: noqa: E501

import numpy as np
import pytest

import treadle
from treadle.errors import SimulationError

PROGRAM = """
func.func private @printMemrefF32(tensor<*xf32>)
func.func private @printMemrefI32(memref<*xi32>)
func.func private @mgpuMemGetDeviceMemRef1dInt32(memref<?xi32>) -> memref<?xi32>
func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %pad = arith.constant -1.5 : f32
  %t = arith.constant dense<[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]> : tensor<2x3xf32>
  %changed = tensor.insert %pad into %t[%c0, %c1] : tensor<2x3xf32>
  %sum = arith.addf %t, %changed : tensor<2x3xf32>
  %any = tensor.cast %sum : tensor<2x3xf32> to tensor<*xf32>
  call @printMemrefF32(%any) : (tensor<*xf32>) -> ()
  %v = vector.transfer_read %t[%c0, %c1], %pad {permutation_map = affine_map<(i, j) -> (j, i)>} : tensor<2x3xf32>, vector<3x2xf32>
  vector.print %v : vector<3x2xf32>
  %zero = arith.constant dense<0.0> : vector<2x2xf32>
  %square = vector.contract {indexing_maps = [affine_map<(i, j, k) -> (k, i)>, affine_map<(i, j, k) -> (k, j)>, affine_map<(i, j, k) -> (i, j)>], iterator_types = ["parallel", "parallel", "reduction"]} %v, %v, %zero : vector<3x2xf32>, vector<3x2xf32> into vector<2x2xf32>
  vector.print %square : vector<2x2xf32>
  %none = arith.constant dense<0.0> : vector<2xf32>
  %rows = scf.for %i = %c0 to %c3 step %c1 iter_args(%total = %none) -> vector<2xf32> {
    %row = vector.extract %v[%i] : vector<2xf32> from vector<3x2xf32>
    %size = math.absf %row : vector<2xf32>
    %more = arith.addf %total, %size : vector<2xf32>
    scf.yield %more : vector<2xf32>
  }
  %most = vector.reduction <maximumf>, %rows : vector<2xf32> into f32
  vector.print %most : f32
  %m = memref.alloc(%c3) : memref<?xi32>
  %device = call @mgpuMemGetDeviceMemRef1dInt32(%m) : (memref<?xi32>) -> memref<?xi32>
  %c70 = arith.constant 70 : index
  gpu.launch blocks(%x, %y, %z) in (%gx = %c3, %gy = %c1, %gz = %c1) threads(%tx, %ty, %tz) in (%bx = %c70, %by = %c1, %bz = %c1) {
    %own = arith.index_cast %tx : index to i32
    %cluster = gpu.subgroup_reduce add %own cluster(size = 4, stride = 2) : (i32) -> i32
    %best = gpu.all_reduce maxsi %cluster uniform {} : (i32) -> i32
    memref.store %best, %device[%x] : memref<?xi32>
    gpu.terminator
  }
  %mask = vector.create_mask %c1 : vector<4xi1>
  %steps = vector.step : vector<4xindex>
  %words = arith.index_cast %steps : vector<4xindex> to vector<4xi32>
  vector.maskedstore %m[%c1], %mask, %words : memref<?xi32>, vector<4xi1>, vector<4xi32>
  %whole = memref.cast %m : memref<?xi32> to memref<*xi32>
  call @printMemrefI32(%whole) : (memref<*xi32>) -> ()
  vector.print str "100%d\\n"
  return
}
"""
PRINTED = """\
Unranked Memref base@ = 0x0 rank = 2 offset = 0 sizes = [2, 3] strides = [3, 1] data =
[[2,   0.5,   6],
 [8,   10,   12]]
( ( 2, 5 ), ( 3, 6 ), ( -1.5, -1.5 ) )
( ( 15.25, 30.25 ), ( 30.25, 63.25 ) )
12.5
Unranked Memref base@ = 0x0 rank = 1 offset = 0 sizes = [3] strides = [1] data =
[240,  0,  240]
100%d
"""


@pytest.mark.parametrize("options", [{}, {"target": "sm_80", "device": "sim:check"}])
def test_a_program_prints(tmp_path, capsys, options):
    (tmp_path / "p.mlir").write_text(PROGRAM)
    treadle.compile(tmp_path / "p.mlir", **options).call("main")
    assert capsys.readouterr().out.replace(" \n", "\n") == PRINTED


def test_stores_of_different_values_still_race(tmp_path):
    (tmp_path / "p.mlir").write_text(PROGRAM.replace("store %best", "store %own"))
    with pytest.raises(SimulationError, match="race"):
        treadle.compile(tmp_path / "p.mlir", "sm_80", device="sim:check").call("main")


def test_a_subgroup_that_is_cut_short_adds_only_its_lanes(tmp_path):
    (tmp_path / "p.mlir").write_text("""
    func.func @main(%out: memref<70xi32>) {
      %c1 = arith.constant 1 : index
      %c70 = arith.constant 70 : index
      gpu.launch blocks(%x, %y, %z) in (%gx = %c1, %gy = %c1, %gz = %c1) threads(%tx, %ty, %tz) in (%bx = %c70, %by = %c1, %bz = %c1) {
        %own = arith.index_cast %tx : index to i32
        %sum = gpu.subgroup_reduce add %own : (i32) -> i32
        memref.store %sum, %out[%tx] : memref<70xi32>
        gpu.terminator
      }
      return
    }""")
    treadle.compile(tmp_path / "p.mlir", "gfx906", device="sim:check")(
        out := np.zeros(70, np.int32)
    )
    assert out.tolist() == [sum(range(64))] * 64 + [sum(range(64, 70))] * 6
