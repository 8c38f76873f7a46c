"""Threads that take turns. Virtual threads are tested with the schedules that make them."""

import numpy as np
import pytest

from tests.support import mlir

#: After the barrier, a thread reaches its own cell only through the pointer that it chose.
NEIGHBOURS = """
func.func @neighbours(%x: memref<8xi32>, %swaps: i1) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  %c7 = arith.constant 7 : index
  %c8 = arith.constant 8 : index
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%t, %ty, %tz) in (%sx = %c8, %sy = %c1, %sz = %c1)
             workgroup(%tile: memref<8xi32, 3>) {
    %plain = memref.alloca() : memref<1xi32>
    %doubled = memref.alloca() : memref<1xi32>
    %own = memref.load %x[%t] : memref<8xi32>
    %twice = arith.addi %own, %own : i32
    memref.store %own, %plain[%c0] : memref<1xi32>
    memref.store %twice, %doubled[%c0] : memref<1xi32>
    %is_low = arith.cmpi ult, %t, %c4 : index
    %cell = arith.select %is_low, %plain, %doubled : memref<1xi32>
    gpu.barrier
    %value = memref.load %cell[%c0] : memref<1xi32>
    memref.store %value, %x[%t] : memref<8xi32>
    scf.if %swaps {
      memref.store %value, %tile[%t] : memref<8xi32, 3>
      gpu.barrier
      %mirror = arith.subi %c7, %t : index
      %other = memref.load %tile[%mirror] : memref<8xi32, 3>
      memref.store %other, %x[%t] : memref<8xi32>
    }
    gpu.terminator
  }
  return
}
"""


@pytest.mark.parametrize("swaps", [False, True])
def test_private_memory_and_a_branch_that_all_threads_share(tmp_path, swaps):
    x = np.arange(1, 9, dtype=np.int32)
    expected = x * np.repeat([1, 2], 4)
    mlir.compiled(tmp_path, NEIGHBOURS).call("neighbours", x, swaps)
    np.testing.assert_array_equal(x, expected[::-1] if swaps else expected)
