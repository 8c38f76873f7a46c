"""Copies an attention's operands into the layouts that its products and its masking read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from treadle.frozen import frozen
from treadle.graph.nodes import Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Expr, Function, Var
from treadle.kernels.axes import Usage
from treadle.kernels.cpu import tiling
from treadle.kernels.cpu.dots import F32, Dot
from treadle.kernels.cpu.matmul import stage
from treadle.kernels.cpu.panels import copy_panel
from treadle.kernels.cpu.turning import transposed
from treadle.kernels.frame import Frame


@frozen
class Matrix:
    """Part of an operand, with a row for each token."""

    frame: Frame
    value: Value
    #: The operand's indices for a row and a column.
    indices: Callable[[Index, Index], Shape]
    shape: tuple[Index, Index]
    scale: float = 1

    def read(self, row: Index, column: Index, guard: Expr | None = None) -> Expr:
        """In f32, and 0 where the guard is false."""
        element = self.frame.read_or(self.value, self.indices(row, column), guard, 0)
        element = ex.convert(element, DType.f32)
        return element if self.scale == 1 else ex.mul(element, self.scale)

    def far_loads(self, axis: int) -> int:
        """How many of an element's loads a vector along an axis would have to gather."""
        usage = Usage(self.frame.b, (2, 2), lambda at: self.frame.b.let(self.read(at[0], at[1])))
        return usage.gathers + sum(each not in (0, 1) for each in usage.load_strides(axis))

    @property
    def lies_by_columns(self) -> bool:
        return self.far_loads(0) < self.far_loads(1)

    def in_memory(self) -> Buffer | None:
        """Unless a prologue makes it, or it lies otherwise than row by row."""
        return rows_at(lambda *at: self.frame.locate(self.value, self.indices(*at)), self.shape)

    def word(self, dot: Dot, row: Index, column: Index, axis: int) -> Expr:
        """Of neighbours along an axis, which counts words."""
        length, parts = self.shape[axis], []
        for n in range(dot.group):
            at = [row, column]
            at[axis] = at[axis] * dot.group + n
            guard = ex.less(at[axis], length) if n and length % dot.group != 0 else None
            parts.append(ex.convert(self.read(at[0], at[1], guard), dot.left))
        return dot.word(parts)


def rows_at(
    locate: Callable[[Index, Index], tuple[Expr, Index] | None], shape: Shape
) -> Buffer | None:
    """`locate` gives the pointer and the offset for a row and a column."""
    row, column = Symbol("row"), Symbol("column")
    place = locate(row, column)
    if place is None or ix.stride_of(place[1], column) != 1:
        return None
    if (stride := ix.stride_of(place[1], row)) is None:
        return None
    first = ex.address(place[0], ix.substitute(place[1], {row: 0, column: 0}))
    return Buffer(first, shape, (stride, 1))


def as_rows(matrix: Matrix, dot: Dot, room: Buffer, least: int, must_copy: Expr | None) -> Buffer:
    """In words. The last row repeats until there are `least`: stale numbers may be slow ones."""
    frame, b, (rows, length) = matrix.frame, matrix.frame.b, matrix.shape

    def copy() -> None:
        if matrix.lies_by_columns:
            words = ix.ceildiv(length, dot.group)
            copy_panel(frame, room, rows, words, lambda row, k: matrix.word(dot, row, k, 1), True)
            return
        with b.loop("row", ix.maximum(rows, least * ix.minimum(rows, 1))) as row:
            own = row if ix.at_most(least, rows) else b.symbol(ix.minimum(row, rows - 1), "row")
            stage(frame, dot, room.address(row, 0), length, partial(matrix.read, own))

    lying = matrix.in_memory() if dot is F32 else None
    return _either(b, lying, room, ex.either(must_copy, ex.less(rows, least)), copy)


def as_panels(matrix: Matrix, dot: Dot, room: Buffer, must_copy: Expr | None) -> Buffer:
    """As a right operand, whose sum is over the rows: [panels, words, columns of a panel]."""
    frame, (rows, columns), width = matrix.frame, matrix.shape, room.shape[2]
    assert isinstance(width, int)

    def copy() -> None:
        with frame.b.loop("panel", room.shape[0]) as panel:

            def word(k: Index, column: Index) -> Expr:
                return matrix.word(dot, k, panel * width + column, 0)

            own, words = (
                tiling.columns_of(frame, columns, width, panel),
                ix.ceildiv(rows, dot.group),
            )
            copy_panel(frame, room[panel], words, own, word, matrix.lies_by_columns)

    lying = matrix.in_memory() if dot is F32 and isinstance(columns, int) else None
    lying = lying and replace(lying, shape=room.shape, strides=(width, *lying.strides))
    must_copy = ex.either(must_copy, ex.less(0, columns % frame.lanes))
    return _either(frame.b, lying, room, must_copy, copy)


def _either(
    b: Builder, lying: Buffer | None, room: Buffer, must_copy: Expr | None, copy: Callable[[], None]
) -> Buffer:
    """An operand as it lies in memory, or else the room that `copy` fills."""
    if lying is None or must_copy is None or lying.pointer.type != room.pointer.type:
        copy()
        return room
    if must_copy is ex.FALSE:
        return replace(lying, pointer=b.let(lying.pointer))
    first = b.variable(lying.pointer, "first")
    with b.if_(must_copy):
        copy()
        b.assign(first, room.pointer)
    strides = (
        chosen(b, must_copy, *pair) for pair in zip(room.strides, lying.strides, strict=True)
    )
    return Buffer(b.let(first), room.shape, tuple(strides))


def chosen(b: Builder, condition: Expr | None, then: Index, otherwise: Index) -> Index:
    if condition is None or then == otherwise:
        return then
    if condition is ex.FALSE:
        return otherwise
    return b.symbol(ex.select(condition, ex.as_expr(then), otherwise), "chosen", None)


def copy_turned(matrix: Matrix, dot: Dot, into: Buffer, scale: float = 1) -> None:
    """Each of up to a vector's worth of rows becomes a lane. `into` has room for whole squares."""
    frame, b, lanes = matrix.frame, matrix.frame.b, matrix.frame.lanes
    rows, length = matrix.shape
    words = ix.ceildiv(length, dot.group)
    if dot is not F32 or matrix.lies_by_columns:
        matrix, scale = replace(matrix, scale=scale), 1
    if matrix.lies_by_columns:
        with b.loop("word", words) as k:
            stage(frame, F32, into.address(k, 0), rows, lambda row: matrix.word(dot, row, k, 1))
        return
    room = frame.scratch("rows", [lanes, into.shape[0]])
    source = as_rows(matrix, dot, room, lanes, ex.less(length, lanes))
    b.call(
        frame.callee(_turning_function(lanes, scale != 1)),
        *(source.address(0, 0), source.strides[0], into.address(0, 0), into.strides[0]),
        *(words, ex.as_expr(scale, DType.f32)),
    )


@cache
def _turning_function(lanes: int, scales: bool) -> Function:
    """Transposes squares that lie side by side into ones that lie one below another.

    The last overlaps the one before, unless it is the only one.
    """
    source, result = (Var(ir.pointer_to(DType.f32), name) for name in ("source", "result"))
    across, down, length = Symbol("across", None), Symbol("down"), Symbol("length")
    b, scale = Builder("turn"), Var(ir.Type(DType.f32), "scale")
    with b.loop("square", ix.ceildiv(length, lanes)) as square:
        first = b.symbol(ix.maximum(ix.minimum(square * lanes, length - lanes), 0), "first")
        pointer, rows = b.variable(ex.address(source, first), "row"), []
        for _ in range(lanes):
            row = ex.load(pointer, 0, lanes)
            rows.append(b.let(ex.mul(row, scale) if scales else row))
            b.assign(pointer, ex.address(pointer, across))
        b.assign(pointer, ex.address(result, first * down))
        for vector in transposed(b, rows):
            b.store(pointer, 0, vector)
            b.assign(pointer, ex.address(pointer, down))
    parameters = source, across, result, down, length, scale
    return Function(f"turn_{lanes}{'_scaling' * scales}", parameters, b.finish())
