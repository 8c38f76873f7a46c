"""Matrix products by the CBLAS library, for `-libs=cblas`.

Each task calls it for a block of the result, and takes that block through the epilogue
while it is in the cache. So the threads are Treadle's, and the library should start none.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from treadle.graph import nodes as g
from treadle.graph.nodes import Node, Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Expr
from treadle.kernels.cpu.tiling import count_calls
from treadle.kernels.frame import Frame
from treadle.kernels.product import of_matmul
from treadle.kernels.sums import block_span, carry_in_memory
from treadle.loops.vectorize import vector_for

_FUNCTIONS = {DType.f32: "cblas_sgemm", DType.f64: "cblas_dgemm"}
_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED = 101, 111, 112

#: Every call packs its operands anew, so a block is as large as stays near the core.
MOST_ROWS, MOST_COLUMNS = 256, 768
#: A narrower block is not worth a thread.
FEWEST_COLUMNS = 64
#: A library may add all the terms of a call in one chain, so a deeper sum takes several calls.
MOST_DEPTH = 8192


class _Span(NamedTuple):
    """This task's part of an axis."""

    first: Index
    size: Index
    #: The most that any task has, and the whole axis.
    capacity: Index
    total: Index


class _Matrix(NamedTuple):
    pointer: Expr
    order: int
    leading: Index


def can_build(node: Node) -> bool:
    is_filled = all(0 not in x.shape for x in (*node.inputs, *node.outputs))
    return isinstance(node.op, g.MatMul) and node.outputs[0].dtype in _FUNCTIONS and is_filled


def build(frame: Frame) -> None:
    b, dtype = frame.b, frame.result.dtype
    product = of_matmul(frame, dtype)
    batches, height, width, depth = product.batch, product.rows, product.columns, product.depth

    row_blocks = ix.ceildiv(height, MOST_ROWS)
    for_threads = ix.ceildiv(frame.machine.threads, ix.maximum(batches * row_blocks, 1))
    column_blocks = ix.maximum(
        ix.ceildiv(width, MOST_COLUMNS), ix.minimum(for_threads, width // FEWEST_COLUMNS)
    )
    grid = batches, row_blocks, column_blocks
    batch, row_block, column_block = ix.unravel(frame.split_into(ix.product(grid)), grid)
    batch = b.symbol(batch, "batch", 0, batches - 1)
    rows = _share(frame, height, row_block, row_blocks, MOST_ROWS)
    columns = _share(frame, width, column_block, column_blocks, MOST_COLUMNS)

    def in_left(row: Index, k: Index) -> Shape:
        return product.left.indices(batch, row, k)

    def in_right(k: Index, column: Index) -> Shape:
        return product.right.indices(batch, column, k)

    sums = frame.scratch("product", [rows.capacity, columns.capacity], dtype)
    calls = count_calls(depth, MOST_DEPTH)
    with b.loop("call", calls) as call:
        start, count = (0, depth) if calls == 1 else block_span(b, call, MOST_DEPTH, depth)
        inner = _Span(start, count, ix.minimum(depth, MOST_DEPTH), depth)
        first = _operand(frame, product.left.value, rows, inner, in_left)
        second = _operand(frame, product.right.value, inner, columns, in_right)
        beta = ex.select(ex.less(call, 1), ex.as_expr(0, dtype), 1)
        # Integers go as 64-bit words, which serves a library with either size of integer.
        b.call(
            _FUNCTIONS[dtype],
            *(_ROW_MAJOR, first.order, second.order, rows.size, columns.size, count),
            *(ex.as_expr(1, dtype), first.pointer, first.leading, second.pointer, second.leading),
            *(beta, sums.pointer, columns.capacity),
        )
        if calls != 1:
            earlier = frame.scratch("earlier", sums.shape, dtype)
            parts = replace(sums, shape=(rows.size, columns.size))
            carry_in_memory(b, parts, earlier, frame.machine.lanes(dtype), call, calls)
    with b.loop("row", rows.size) as row:

        def finish(column: Index) -> None:
            product.write(batch, rows.first + row, columns.first + column, sums.load(row, column))

        vector_for(b, columns.size, frame.machine.lanes(dtype), finish)


def _share(frame: Frame, total: Index, block: Index, blocks: Index, most: int) -> _Span:
    if blocks == 1:
        return _Span(0, total, total, total)
    first = frame.b.symbol(total * block // blocks, "first")
    count = frame.b.symbol(total * (block + 1) // blocks - first, "count")
    return _Span(first, count, ix.minimum(total, most), total)


def _operand(
    frame: Frame, value: Value, rows: _Span, columns: _Span, at: Callable[[Index, Index], Shape]
) -> _Matrix:
    """A block where it lies, if BLAS can read it there, or else copied through the prologue."""
    i, j = Symbol("i", 0, rows.total - 1), Symbol("j", 0, columns.total - 1)
    anywhere, corner = (frame.locate(value, at(*p)) for p in ((i, j), (rows.first, columns.first)))
    if anywhere and corner:
        down, across = ix.stride_of(anywhere[1], i), ix.stride_of(anywhere[1], j)
        for order, step, leading, length, lines in (
            (_AS_IT_IS, across, down, columns.total, rows.total),
            (_TRANSPOSED, down, across, rows.total, columns.total),
        ):
            leading = length if lines == 1 else leading
            if (step == 1 or length == 1) and leading is not None and ix.at_most(length, leading):
                return _Matrix(ex.address(*corner), order, ix.maximum(leading, 1))

    b, copy = frame.b, frame.scratch("operand", [rows.capacity, columns.capacity], value.dtype)
    with b.loop("row", rows.size) as row:

        def fetch(column: Index) -> None:
            b.write(
                copy, [row, column], frame.read(value, at(rows.first + row, columns.first + column))
            )

        vector_for(b, columns.size, frame.machine.lanes(value.dtype), fetch)
    return _Matrix(copy.pointer, _AS_IT_IS, ix.maximum(columns.capacity, 1))
