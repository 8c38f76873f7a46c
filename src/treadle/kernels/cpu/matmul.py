"""Matrix multiplication, batched or by one matrix of weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Expr
from treadle.kernels.cpu import gemm
from treadle.kernels.cpu.dots import F32, F64, Dot, choose_dot
from treadle.kernels.cpu.halves import panels_of
from treadle.kernels.cpu.reading import Reading, RowBlock
from treadle.kernels.formats import WIDENED
from treadle.kernels.frame import Frame
from treadle.kernels.product import FusedProduct, Weights, of_matmul
from treadle.loops.vectorize import Lanes, vector_loop

#: More rows than this gain nothing, because the weights are by then a small part of the traffic.
MOST_BLOCK_ROWS = 256


class MatrixRows:
    """Rows along one axis of a tensor: read where they lie, or else copied through the prologue."""

    segments = 1

    def __init__(self, frame: Frame, dot: Dot, product: FusedProduct, axis: int) -> None:
        """k runs along `axis` of the left operand."""
        value, length = product.left.value, product.depth
        self._frame, self._dot, self._view = frame, dot, product.left
        self._length, self.depth = length, ix.ceildiv(length, dot.group)
        self.is_staged = (
            value.dtype is not dot.left
            or not frame.is_contiguous(value, axis)
            or length % dot.group != 0
            or self._locate(Symbol("batch"), Symbol("row"))[1] % dot.group != 0
        )

    def most_rows(self, budget: int, step_depth: int) -> Index:
        return min(budget // step_depth, MOST_BLOCK_ROWS)

    def block(self, batch: Index, first: Index, count: Index, capacity: Index) -> RowBlock:
        frame, dot = self._frame, self._dot
        if self.is_staged:
            shape = capacity, ix.round_up(self.depth, frame.lanes)
            staged = frame.scratch("rows", shape, dot.total)
            self._stage(staged, count, lambda row, k: self._view.indices(batch, first + row, k))
            return RowBlock(staged.pointer, lambda row: staged.position((row - first, 0)))

        def offset(row: Index) -> Index:
            return self._locate(batch, row)[1] // dot.group

        words = ex.reinterpret(self._locate(batch, first)[0], ir.pointer_to(dot.total))
        any_row = Symbol("row")
        is_dense = ix.stride_of(offset(any_row), any_row) == self.depth
        following = ex.address(words, offset(first + count)) if is_dense else None
        return RowBlock(words, offset, following=following)

    def _stage(self, staged: Buffer, count: Index, at: Callable[[Index, Index], Shape]) -> None:
        frame, value = self._frame, self._view.value
        with frame.b.loop("row", count) as row:
            stage(
                frame,
                self._dot,
                staged.address(row, 0),
                self._length,
                lambda k: frame.read(value, at(row, k)),
            )

    def _locate(self, batch: Index, row: Index) -> tuple[Expr, Index]:
        place = self._frame.locate(self._view.value, self._view.indices(batch, row, 0))
        assert place
        return place


def stage(
    frame: Frame, dot: Dot, words: Expr, length: Index, element: Callable[[Index], Expr]
) -> None:
    """Stores a run of the left operand as `dot` reads it. Zeros fill its last vector."""
    elements = ex.reinterpret(words, ir.pointer_to(dot.left))

    def store(lanes: Lanes) -> None:
        vector = ex.select(lanes.mask, lanes.map(element), 0)
        frame.b.store(elements, lanes.first, dot.narrow(vector))

    vector_loop(frame.b, length, frame.lanes, store)


def dot_for(frame: Frame) -> Dot:
    """Only constant weights are packed for other instructions than the result's own."""
    if frame.result.dtype is DType.f64:
        return F64
    if not frame.group.has_constant_weights:
        return F32
    return choose_dot(frame.target, frame.machine.precision, frame.node.inputs[0].dtype)


def build(frame: Frame) -> None:
    dot, right = dot_for(frame), frame.node.inputs[1]
    frame.lanes = frame.machine.lanes(dot.total)
    product = of_matmul(frame, dot.right.dtype, dot.group)
    if panels := panels_of(frame):
        product = replace(product, weights=Weights(WIDENED[panels.dtype], 1, np.asarray))
    is_transposed = frame.group.minor[right] == len(right.shape) - 2
    gemm.build(frame, product, Reading(dot, MatrixRows(frame, dot, product, -1), is_transposed))
