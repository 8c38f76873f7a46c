"""Matrix multiplication, batched or by one matrix of weights."""

from __future__ import annotations

from collections.abc import Callable

from treadle.graph.nodes import Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Expr
from treadle.kernels.cpu import gemm
from treadle.kernels.cpu.dots import F32, Dot, choose_dot
from treadle.kernels.cpu.product import ConstantColumns, Product, RowBlock, VariableColumns
from treadle.kernels.frame import Frame
from treadle.schedule.vectorize import Lanes, vector_loop

#: More rows than this gain nothing, because the weights are by then a small part of the traffic.
MOST_BLOCK_ROWS = 256


class MatrixRows:
    """Rows along one axis of a tensor: read where they lie, or else copied through the prologue."""

    segments = 1

    def __init__(
        self,
        frame: Frame,
        dot: Dot,
        value: Value,
        axis: int,
        length: Index,
        indices: Callable[[Index, Index, Index], Shape],
    ) -> None:
        """`indices` finds (batch, row, k) in `value`, where k runs for `length` along `axis`."""
        self._frame, self._dot, self._value, self._indices = frame, dot, value, indices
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
            staged = frame.scratch(
                "rows", [capacity, ix.round_up(self.depth, frame.lanes)], dot.total
            )
            with frame.b.loop("row", count) as row:
                stage(
                    frame,
                    dot,
                    staged.address(row, 0),
                    self._length,
                    lambda k: frame.read(self._value, self._indices(batch, first + row, k)),
                )
            return RowBlock(staged.pointer, lambda row: staged.position((row - first, 0)))

        def offset(row: Index) -> Index:
            return self._locate(batch, row)[1] // dot.group

        words = ex.reinterpret(self._locate(batch, first)[0], ir.pointer_to(dot.total))
        any_row = Symbol("row")
        is_dense = ix.stride_of(offset(any_row), any_row) == self.depth
        following = ex.address(words, offset(first + count)) if is_dense else None
        return RowBlock(words, offset, following=following)

    def _locate(self, batch: Index, row: Index) -> tuple[Expr, Index]:
        place = self._frame.locate(self._value, self._indices(batch, row, 0))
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
    """Only constant weights are packed for other instructions than f32's."""
    if not frame.group.has_constant_weights:
        return F32
    return choose_dot(frame.target, frame.machine.precision, frame.node.inputs[0].dtype)


def build(frame: Frame) -> None:
    left, right = frame.node.inputs
    depth, columns = right.shape[-2:]
    # With one matrix on the right, the left's batch axes are just more rows.
    batch_shape = right.shape[:-2]
    row_shape = left.shape[len(batch_shape) : -1]

    def indices(batch: Index, row: Index, last: Index) -> Shape:
        return *ix.unravel(batch, batch_shape), *ix.unravel(row, row_shape), last

    def weight(batch: Index, k: Index, column: Index) -> Shape:
        return *ix.unravel(batch, batch_shape), k, column

    operand: ConstantColumns | VariableColumns
    if frame.group.has_constant_weights:
        matrices = ix.evaluate(ix.product(batch_shape), {})
        operand = ConstantColumns(right, matrices, lambda w: w.reshape(-1, *w.shape[-2:]))
    else:
        operand = VariableColumns(right, weight, frame.group.minor[right] == len(batch_shape))
    dot = dot_for(frame)
    rows = MatrixRows(frame, dot, left, -1, depth, indices)
    batch, row_count = ix.product(batch_shape), ix.product(row_shape)
    gemm.build(frame, Product(dot, batch, row_count, columns, rows, operand, indices))
