"""Products and convolutions of bytes on GPUs, which are exact."""

import numpy as np
import pytest

from tests.kernels.test_conv import window_of
from tests.kernels.test_dots import centred, integers
from tests.support import needs
from tests.support.graphs import check, kernel_of, model_of
from treadle.graph import ops
from treadle.ir.dtypes import DType
from treadle.plan.program import plan
from treadle.reports.resources import find_ptxas, resources_of
from treadle.targets import parse_target


def dense(depth, columns):
    matrix = integers((depth, columns), np.int8, 1).astype(np.int32)
    return lambda x: ops.matmul(centred(x, 3), ops.constant(matrix))


@pytest.mark.parametrize(
    ("chip", "rows", "depth", "columns"),
    [
        ("sm_80", 70, 100, 90),
        ("sm_75", 1, 300, 40),
        ("gfx906", 70, 67, 90),
        ("gfx900", 20, 64, 20),
        ("gfx942", 33, 64, 48),
        ("gfx1100", 3, 130, 33),
    ],
)
def test_matmul(chip, rows, depth, columns):
    x = integers((rows, depth), np.uint8)
    assert check(dense(depth, columns), x, target=chip) == ["matmul_i8"]


@pytest.mark.parametrize("chip", ["sm_90", "gfx1030"])
def test_a_convolution_pads_with_the_zero_point(chip):
    def layer(x):
        filters = ops.cast(ops.constant(integers((24, 16, 3, 3), np.int8, 1)), DType.i32)
        return ops.conv(centred(x, 7), filters, *window_of(x, (3, 3), pads=(1, 1)), 1)

    assert check(layer, integers((1, 16, 9, 9), np.uint8), target=chip)[-1] == "conv3x3_i8"


@pytest.mark.parametrize(
    ("chip", "rows", "intrinsic"),
    [("sm_90", 1024, "mma.m16n8k32"), ("sm_80", 2, "idp4a"), ("gfx906", 1024, "sdot4")],
)
def test_the_instruction_and_that_nothing_spills(chip, rows, intrinsic):
    find_ptxas() or needs.missing("needs ptxas (pip install nvidia-cuda-nvcc)")
    model, target = model_of(dense(256, 1024), np.zeros((rows, 256), np.uint8)), parse_target(chip)
    kernel = kernel_of(plan(model, target, "default").functions[-1], target, back_end=True)
    resources = resources_of(kernel, target)
    assert intrinsic in kernel.llvm_ir and resources.spills == resources.private_bytes == 0
