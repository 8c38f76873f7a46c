"""The tile of every product: up to 32 rows by 256 columns, in packed multiply-adds.

A packed instruction works on two f32 in each 64-bit lane. Here those are two rows of one column,
not two columns of a row. So the vector operand may have any stride and alignment and go through a
prologue, and 256 columns already fill a register. The scalar operand is two rows' elements side
by side, which is why a tile's rows are first copied, transposed, to scratch memory.
"""

from __future__ import annotations

from dataclasses import replace

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Type
from treadle.kernels.frame import Frame
from treadle.kernels.product import Product
from treadle.kernels.sums import LONGEST_CHAIN, block_span, carry_in_memory
from treadle.loops.vectorize import Lanes, vector_for
from treadle.targets.processors import PACKED_MULTIPLY_ADD

#: Their sums take 16 registers, and each load of the other operand serves 16 instructions.
MOST_ROWS = 32


def in_tasks(frame: Frame, product: Product, batch_shape: Shape, runs: Index = 1) -> None:
    """A whole kernel, in which each tile of each product of a batch is a task."""
    grid = *batch_shape, ix.ceildiv(product.columns, frame.lanes), row_tiles(product)
    *at, block, tile = place_in_grid(frame, grid)
    lanes = column_block(frame, product.columns, block)
    multiply(frame, product, ix.ravel(at, batch_shape), tile, lanes, runs)


def place_in_grid(frame: Frame, grid: Shape) -> Shape:
    """Gives the kernel a task for each place, and finds that of this call."""
    parts = zip(ix.unravel(frame.split_into(ix.product(grid)), grid), grid, strict=True)
    return tuple(0 if n == 1 else frame.b.symbol(x, "part", 0, n - 1) for x, n in parts)


def row_tiles(product: Product) -> Index:
    return ix.ceildiv(product.rows, MOST_ROWS)


def column_block(frame: Frame, columns: Index, block: Index) -> Lanes:
    """The last block differs from the others only in its vector length, so all share their code."""
    first = block * frame.lanes
    if isinstance(columns, int) and 1 < columns <= frame.lanes:
        return Lanes(frame.b, columns, first)
    active = None if columns % frame.lanes == 0 else columns - first
    return Lanes(frame.b, frame.lanes, first, active)


def multiply(
    frame: Frame, product: Product, batch: Index, tile: Index, lanes: Lanes, runs: Index = 1
) -> None:
    """Each row is copied in `runs` equal parts, and in vectors along each."""
    b, first, depth = frame.b, tile * MOST_ROWS, product.depth
    height = ix.minimum(product.rows - first, MOST_ROWS)
    pairs = (min(product.rows, MOST_ROWS) + 1 if isinstance(product.rows, int) else MOST_ROWS) // 2
    # An odd number of words from one k to the next spreads a strided store over memory's banks.
    staged = frame.scratch("scalars", [depth, 2 * (pairs | 1)])
    # The rows past `height` keep whatever was there, and their sums are never used.
    with b.loop("row", height) as row, b.loop("run", runs) as run:

        def copy(position: Index) -> None:
            k = run * (depth // runs) + position
            b.write(staged, (k, row), product.left.read(batch, first + row, k, None))

        vector_for(b, depth // runs, frame.lanes, copy)
    staged_pairs = ex.reinterpret(staged.pointer, ir.pointer_to(DType.u64))

    packed = Type(DType.u64, lanes.count)
    sums = [b.variable(ir.Const(packed, 0), "sums") for _ in range(pairs)]

    def add_products(step: Index) -> None:
        factors = lanes.map(lambda column: product.right.read(batch, column, step, None))
        bits = b.let(ex.convert(ex.reinterpret(factors, Type(DType.u32, lanes.count)), DType.u64))
        twice = b.let(ex.apply("or", ex.apply("shl", bits, 32), bits), "twice")
        for pair, total in enumerate(sums):
            scalars = ex.load(staged_pairs, step * (staged.strides[-2] // 2) + pair)
            b.assign(total, ir.Intrinsic(packed, PACKED_MULTIPLY_ADD, (total, scalars, twice)))

    # Through memory, so that the epilogue's code appears once and not for every row.
    results = frame.scratch("results", [pairs, lanes.count, 2])
    result_pairs = ex.reinterpret(results.pointer, ir.pointer_to(DType.u64))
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
            product.write(batch, first + row, column, element)

        lanes.run(finish)
