"""Connects a group's tensors to the product template, through the frame."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from treadle.graph.nodes import Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels.frame import Frame, Machine
from treadle.kernels.gpu import gemm
from treadle.kernels.gpu.gemm.choice import instruction_for
from treadle.kernels.gpu.gemm.kernel import viewed_as
from treadle.kernels.gpu.gemm.staging import is_multiple
from treadle.kernels.gpu.gemm.tiling import VECTOR_BYTES
from treadle.kernels.group import constant_of


@dataclass(frozen=True)
class Factor:
    """A tensor as one side of a product."""

    value: Value
    lines: Index
    operand: gemm.Operand
    #: The widest vector whose elements are always neighbours in the tensor.
    width: int
    #: Gives a constant's array as [batch, lines, depth], if it may be packed.
    arrange: Callable[[Array], Array] | None = None


def vector_width(size: Index, dtype: DType) -> int:
    """The widest vector that divides an axis."""
    return max(w for w in (1, 2, 4, 8) if w * dtype.size <= VECTOR_BYTES and is_multiple(size, w))


def strided_factor(
    frame: Frame,
    value: Value,
    lines: Index,
    indices: Callable[[Index, Index, Index], Shape],
    axes: tuple[int, int],
    arrange: Callable[[Array], Array] | None = None,
) -> Factor:
    """`indices` finds (batch, line, k) in `value`. Lines and k move fastest along `axes`."""

    def read(batch: Index, line: Index, k: Index, guard: Expr | None) -> Expr:
        return frame.read_or(value, indices(batch, line, k), guard, 0)

    line_axis, depth_axis = (axis % len(value.shape) for axis in axes)
    along_depth = frame.group.minor[value] != line_axis
    width = vector_width(value.shape[depth_axis if along_depth else line_axis], value.dtype)
    return Factor(value, lines, gemm.Operand(read, along_depth), width, arrange)


def multiplied_as(dtype: DType, machine: Machine) -> DType:
    return DType.f16 if (dtype, machine.precision) == (DType.f32, "f16") else dtype


def may_flush(dtype: DType, machine: Machine) -> bool:
    """Whether the user has traded the subnormal operands of a product for speed."""
    return machine.math == "fast" or machine.precision == dtype.name


def build_product(
    frame: Frame,
    batch: Index,
    depth: Index,
    factors: tuple[Factor, Factor],
    place: Callable[[Index, Index, Index], Shape],
    column_axis: int,
    row_axis: int,
) -> None:
    """`place` finds (batch, row, column) in the result, where they move fastest along the axes."""
    gpu, result = frame.target.gpu, frame.result
    assert gpu
    is_turned = frame.group.minor[result] == row_axis % len(result.shape)
    left, right = factors[::-1] if is_turned else factors
    dtype = multiplied_as(result.dtype, frame.machine)

    def write(batch: Index, row: Index, column: Index, value: Expr) -> None:
        indices = place(batch, column, row) if is_turned else place(batch, row, column)
        frame.write(indices, ex.convert(value, result.dtype))

    # Packed, a left operand is read along k. So is a right one, for a matrix instruction.
    packed = [_is_packed(frame, factor) for factor in (left, right)]
    along_depth = (
        packed[0] or left.operand.along_depth,
        instruction_for(gpu, dtype) is not None if packed[1] else right.operand.along_depth,
    )
    left_width, right_width = (
        VECTOR_BYTES // dtype.size if is_packed else factor.width
        for factor, is_packed in zip((left, right), packed, strict=True)
    )
    store_width = vector_width(result.shape[row_axis if is_turned else column_axis], result.dtype)
    sizes = batch, left.lines, right.lines, depth
    widths = left_width, right_width, store_width
    flushes = may_flush(dtype, frame.machine)
    tiling = gemm.choose_tiling(frame.target, dtype, sizes, along_depth, widths, flushes)
    first, second = (
        _packed(frame, factor, sizes, (tiling.tile[side], tiling.depth), along_depth[side], dtype)
        if packed[side]
        else factor.operand
        for side, factor in enumerate((left, right))
    )
    product = gemm.Product(*sizes, dtype, first, second, write)
    place_in_grid = frame.split_into_workgroups(
        gemm.count_workgroups(product, tiling), tiling.threads
    )
    gemm.build(frame.b, product, tiling, *place_in_grid)


def _is_packed(frame: Frame, factor: Factor) -> bool:
    is_constant = factor.value in frame.group.inputs and constant_of(factor.value) is not None
    return is_constant and factor.arrange is not None


def _packed(
    frame: Frame,
    factor: Factor,
    sizes: Shape,
    tile: tuple[int, int],
    along_depth: bool,
    dtype: DType,
) -> gemm.Operand:
    """Weights, tile after tile in the order in which a workgroup reads them."""
    assert factor.arrange
    batch, lines, depth = (ix.evaluate(size, {}) for size in (sizes[0], factor.lines, sizes[3]))
    shape = batch, -(-lines // tile[0]), -(-depth // tile[1]), *tile[:: 1 if along_depth else -1]
    words = ix.evaluate(ix.product(shape), {}) * dtype.size // factor.value.dtype.size
    pack = partial(_pack, factor.arrange, shape, along_depth, dtype)
    tiles = Buffer.dense(viewed_as(frame.packed(factor.value, [words], pack).pointer, dtype), shape)

    def read(batch: Index, line: Index, k: Index, guard: Expr | None) -> Expr:
        inside = (line % tile[0], k % tile[1])[:: 1 if along_depth else -1]
        return frame.b.let(
            ex.load(
                tiles.pointer,
                tiles.position((batch, line // tile[0], k // tile[1], *inside)),
                1,
                guard,
            )
        )

    return gemm.Operand(read, along_depth, is_padded=True)


def _pack(
    arrange: Callable[[Array], Array],
    shape: tuple[int, ...],
    along_depth: bool,
    dtype: DType,
    weights: Array,
) -> Array:
    matrices, packed = arrange(weights), np.empty(shape, dtype.numpy)
    tiles = packed if along_depth else packed.swapaxes(3, 4)
    batch, panels, steps, lines, depth = tiles.shape
    # A panel at a time, so that large weights are not copied whole a second time.
    for panel in range(panels):
        part = matrices[:, panel * lines : (panel + 1) * lines]
        padded = np.zeros((batch, lines, steps * depth), dtype.numpy)
        with np.errstate(over="ignore"):
            padded[:, : part.shape[1], : part.shape[2]] = part
        tiles[:, panel] = padded.reshape(batch, lines, steps, depth).swapaxes(1, 2)
    return packed
