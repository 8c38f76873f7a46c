"""The tile of every product: up to 32 rows by 256 columns, in packed multiply-adds.

A packed instruction works on two f32 in each 64-bit lane. Here those are two rows of one column,
not two columns of a row. So the vector operand may have any stride and alignment and go through a
prologue, and 256 columns already fill a register. The scalar operand is two rows' elements side
by side, which is why a tile's rows are first copied, transposed, to scratch memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr, Type
from treadle.kernels.frame import Frame
from treadle.kernels.sums import LONGEST_CHAIN, block_span, carry_in_memory
from treadle.schedule.vectorize import Lanes, vector_for
from treadle.targets.processors import PACKED_MULTIPLY_ADD

#: Their sums take 16 registers, and each load of the other operand serves 16 instructions.
MOST_ROWS = 32


@dataclass(frozen=True)
class Product:
    """`finish(row, column, sum over k of scalar(row, *k) * vector(column, *k))`."""

    rows: Index
    columns: Index
    #: The axes of k. The scalars are copied in vectors along the last.
    depth: Sequence[Index]
    scalar: Callable[..., Expr]
    vector: Callable[..., Expr]
    finish: Callable[[Index, Index, Expr], object]


def in_tasks(frame: Frame, batch: Shape, product: Callable[[Shape], Product]) -> None:
    """A whole kernel, in which each tile of each product of a batch is a task."""
    any_one = product((0,) * len(batch))
    grid = *batch, ix.ceildiv(any_one.columns, frame.lanes), row_tiles(any_one)
    task = frame.split_into(ix.product(grid))
    parts = zip(ix.unravel(task, grid), grid, strict=True)
    *at, block, tile = (0 if n == 1 else frame.b.symbol(x, "part", 0, n - 1) for x, n in parts)
    multiply(frame, product(tuple(at)), tile, column_block(frame, any_one.columns, block))


def row_tiles(product: Product) -> Index:
    return ix.ceildiv(product.rows, MOST_ROWS)


def column_block(frame: Frame, columns: Index, block: Index) -> Lanes:
    """The last block differs from the others only in its vector length, so all share their code."""
    first = block * frame.lanes
    if isinstance(columns, int) and 1 < columns <= frame.lanes:
        return Lanes(frame.b, columns, first)
    active = None if columns % frame.lanes == 0 else columns - first
    return Lanes(frame.b, frame.lanes, first, active)


def multiply(frame: Frame, product: Product, tile: Index, lanes: Lanes) -> None:
    b, first = frame.b, tile * MOST_ROWS
    height = ix.minimum(product.rows - first, MOST_ROWS)
    pairs = (min(product.rows, MOST_ROWS) + 1 if isinstance(product.rows, int) else MOST_ROWS) // 2
    staged = _stage(frame, product, first, height, pairs)
    staged_pairs = ex.reinterpret(staged.pointer, ir.pointer_to(DType.u64))

    packed = Type(DType.u64, lanes.count)
    sums = [b.variable(ir.Const(packed, 0), "sums") for _ in range(pairs)]

    def add_products(step: Index) -> None:
        k = ix.unravel(step, product.depth)
        factors = lanes.map(lambda column: product.vector(column, *k))
        bits = b.let(ex.convert(ex.reinterpret(factors, Type(DType.u32, lanes.count)), DType.u64))
        twice = b.let(ex.apply("or", ex.apply("shl", bits, 32), bits), "twice")
        for pair, total in enumerate(sums):
            scalars = ex.load(staged_pairs, step * (staged.strides[-2] // 2) + pair)
            b.assign(total, ir.Intrinsic(packed, PACKED_MULTIPLY_ADD, (total, scalars, twice)))

    # Through memory, so that the epilogue's code appears once and not for every row.
    results = frame.scratch("results", [pairs, lanes.count, 2])
    result_pairs = ex.reinterpret(results.pointer, ir.pointer_to(DType.u64))
    depth = ix.product(product.depth)
    blocks = 1 if ix.at_most(depth, LONGEST_CHAIN) else ix.ceildiv(depth, LONGEST_CHAIN)
    # A sum of no terms has a block too, which stores its zeros.
    with b.loop("block", ix.maximum(blocks, 1)) as block:
        start, count = (0, depth) if blocks == 1 else block_span(b, block, LONGEST_CHAIN, depth)
        with b.loop("k", count) as nth:
            add_products(nth if blocks == 1 else b.symbol(start + nth, "k", 0, depth - 1))
        for pair, total in enumerate(sums):
            b.store(result_pairs, pair * lanes.count, total, lanes.mask)
        if blocks != 1:
            earlier = frame.scratch("earlier", [pairs, 2 * lanes.count])
            columns = ix.minimum(product.columns - lanes.first, lanes.count)
            parts = replace(earlier, pointer=results.pointer, shape=(pairs, 2 * columns))
            carry_in_memory(b, parts, earlier, frame.lanes, block, blocks)
            for pair, total in enumerate(sums):
                b.assign(total, ex.load(result_pairs, pair * lanes.count, lanes.count, lanes.mask))
    with b.loop("row", height) as row:

        def finish(column: Index) -> None:
            element = results.load(row // 2, column - lanes.first, row % 2)
            product.finish(first + row, column, element)

        lanes.run(finish)


def _stage(frame: Frame, product: Product, first: Index, height: Index, pairs: int) -> Buffer:
    """The rows past `height` keep whatever was there, and their sums are never used."""
    b, (*outer, inner) = frame.b, product.depth
    # An odd number of words from one k to the next spreads a strided store over memory's banks.
    staged = frame.scratch("scalars", [*product.depth, 2 * (pairs | 1)])
    with b.loop("row", height) as row, b.loop("run", ix.product(outer)) as run:
        at = ix.unravel(run, outer)

        def copy(k: Index) -> None:
            b.write(staged, (*at, k, row), product.scalar(first + row, *at, k))

        vector_for(b, inner, frame.lanes, copy)
    return staged
