"""Matrix multiplication, and the kernel of any product that is the root of a group."""

from __future__ import annotations

from dataclasses import replace

from treadle.kernels.frame import Frame
from treadle.kernels.gpu import gemm
from treadle.kernels.gpu.gemm.choice import instruction_for
from treadle.kernels.gpu.gemm.tiling import VECTOR_BYTES
from treadle.kernels.gpu.operands import may_flush, multiplied_as, packed, vector_width, width_of
from treadle.kernels.gpu.pipelined import product as pipelined
from treadle.kernels.product import FusedProduct, Product, of_matmul


def build(frame: Frame) -> None:
    build_product(frame, of_matmul(frame, multiplied_as(frame)))


def build_product(frame: Frame, fused: FusedProduct) -> None:
    gpu, result, dtype = frame.target.gpu, frame.result, fused.dtype
    assert gpu
    row_axis, column_axis = fused.axes
    is_turned = frame.group.minor[result] == row_axis % len(result.shape)
    if pipelined.suits(frame, fused):
        pipelined.build(frame, fused, is_turned)
        return
    of_left, of_right = width_of(fused.left), width_of(fused.right)
    if fused.weights:
        # Packed, a left operand is read along k. So is a right one, for all but multiply-adds.
        along_depth = is_turned or dtype.size == 1 or instruction_for(gpu, dtype) is not None
        fused = replace(fused, right=replace(fused.right, along_depth=along_depth))
        of_right = VECTOR_BYTES // dtype.size
    product: Product = fused.transposed() if is_turned else fused
    of_result = vector_width(result.shape[row_axis if is_turned else column_axis], result.dtype)
    widths = (of_right, of_left, of_result) if is_turned else (of_left, of_right, of_result)
    sizes = product.batch, product.rows, product.columns, product.depth
    tiling = gemm.choose_tiling(
        frame.target,
        dtype,
        sizes,
        product.along_depth,
        widths,
        may_flush(frame),
        frame.machine.choices,
    )
    if fused.weights:
        weights = packed(frame, fused, tiling.tile[0 if is_turned else 1], tiling.depth)
        product = replace(product, left=weights) if is_turned else replace(product, right=weights)
    place = frame.split_into_workgroups(gemm.count_workgroups(product, tiling), tiling.threads)
    gemm.build(frame.b, product, tiling, *place)
