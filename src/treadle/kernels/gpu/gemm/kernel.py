"""The kernel of a product: each workgroup walks along k, and makes one tile of the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.gpu.gemm.registers import Sums, new_sums
from treadle.kernels.gpu.gemm.staging import SharedTile, Stager, bounded, is_multiple
from treadle.kernels.gpu.gemm.tiling import Tiling, shared_bytes
from treadle.kernels.product import Product
from treadle.loops.vectorize import Lanes
from treadle.targets.matrix import accumulator_of


def count_workgroups(product: Product, tiling: Tiling) -> Index:
    return product.batch * ix.product(count_tiles(product, tiling.tile))


def build(b: Builder, product: Product, tiling: Tiling, workgroup: Index, thread: Index) -> None:
    """The body of a kernel of `count_workgroups` workgroups, each of `tiling.threads` threads.

    The sums have `accumulator_of(product.dtype)`, and their stores are coalesced along the columns.
    For a result whose rows are neighbours in memory, build `product.transposed()`.
    """
    dtype, along_depth = product.dtype, product.along_depth
    batch, down, across = find_tile(b, product, tiling.tile, tiling.mapping, workgroup)
    top, left = down * tiling.tile[0], across * tiling.tile[1]
    capacity = shared_bytes(tiling, dtype, along_depth) // accumulator_of(dtype).size
    shared = b.allocate(accumulator_of(dtype), [capacity], "tiles", "shared").pointer
    sums = new_sums(b, tiling, dtype, along_depth, thread)
    operands = ex.reinterpret(shared, ir.pointer_to(dtype, "shared"))
    _walk_depth(b, product, sums, operands, batch, (down, across), thread)

    def write(row: Index, column: Index, value: Expr) -> None:
        product.write(batch, top + row, left + column, value)

    limits = product.rows - top, product.columns - left
    drain(sums, shared, capacity, tiling.band(along_depth[0]), thread, limits, write)


def drain(
    sums: Sums,
    shared: Expr,
    capacity: int,
    band: int,
    thread: Index,
    limits: tuple[Index, Index],
    write: Callable[[Index, Index, Expr], None],
) -> None:
    """Passes the sums through shared memory to `write(row, column, value)`, within `limits`.

    That coalesces the stores whatever the layout in registers was, adds up the parts of a split
    depth, and needs only one copy of the epilogue's code.
    """
    b, tiling = sums.b, sums.tiling
    (rows, columns), width, split = tiling.tile, tiling.store_width, tiling.local_split
    stride = tiling.sums_stride(sums.accumulator)
    fitting = range(band, min(rows, capacity // (split * stride)) + 1, band)
    height = max(each for each in fitting if rows % each == 0)
    per_row, passes = columns // width, rows // height

    def write_vector(row: Index, top: Index, column: Index) -> None:
        total = b.variable(ex.load(shared, row * stride + column, width), "total")
        with b.loop("part", split, 1) as part:
            term = ex.load(shared, (part * height + row) * stride + column, width)
            b.assign(total, ex.add(total, term))
        if width == 1:
            write(top + row, column, b.let(total))
            return

        def write_lanes(active: Index | None) -> None:
            lanes = Lanes(b, width, column, active)
            lanes.run(lambda at, value: write(top + row, at, value), total)

        if is_multiple(limits[1], width):
            write_lanes(None)
        elif tiling.splits_edges:
            with b.if_(ex.apply("le", column + width, limits[1])):
                write_lanes(None)
            with b.else_():
                write_lanes(limits[1] - column)
        else:
            write_lanes(limits[1] - column)

    with b.loop("slab", passes) as slab:
        b.barrier()
        for number in range(passes):
            with b.if_(ex.apply("eq", slab, number) if passes > 1 else None):
                own = range(number * height, (number + 1) * height)
                sums.store(shared, sums.part * height * stride, stride, own)
        b.barrier()
        turns = -(-height * per_row // tiling.threads)
        with b.loop("turn", turns) as turn:
            vector = turn * tiling.threads + thread
            row = bounded(b, vector // per_row, "row", -(-turns * tiling.threads // per_row))
            column = bounded(b, vector % per_row, "column", per_row) * width
            tested = (row, height), (slab * height + row, limits[0]), (column, limits[1])
            with b.if_(ex.both(*[ex.less(*pair) for pair in tested])):
                write_vector(row, slab * height, column)


def count_tiles(product: Product, tile: tuple[int, int]) -> tuple[Index, Index]:
    return ix.ceildiv(product.rows, tile[0]), ix.ceildiv(product.columns, tile[1])


def find_tile(
    b: Builder, product: Product, shape: tuple[int, int], mapping: int, workgroup: Index
) -> tuple[Index, Index, Index]:
    """Workgroups that run together take a box of tiles, and so share operands in the cache."""
    order, height = (1 if mapping > 0 else -1), abs(mapping)
    high, wide = count_tiles(product, shape)[::order]
    batch, tile = ix.unravel(workgroup, (product.batch, high * wide))
    tile = bounded(b, tile, "tile", high * wide)
    top, inside = tile // (height * wide) * height, tile % (height * wide)
    box = height if is_multiple(high, height) else ix.minimum(high - top, height)
    batch = bounded(b, batch, "batch", product.batch)
    place = bounded(b, top + inside % box, "down", high), bounded(b, inside // box, "across", wide)
    down, across = place[::order]
    return batch, down, across


def _walk_depth(
    b: Builder,
    product: Product,
    sums: Sums,
    shared: Expr,
    batch: Index,
    place: tuple[Index, Index],
    thread: Index,
) -> None:
    tiling, operands = sums.tiling, (product.left, product.right)
    depth, steps = tiling.depth, ix.ceildiv(product.depth, tiling.depth)
    sizes = [tiling.staged(side, operands[side].along_depth) for side in (0, 1)]
    stagers = [
        Stager(b, operand, (lines, depth), width, thread, tiling.threads)
        for operand, lines, width in zip(operands, tiling.tile, tiling.read_widths, strict=True)
    ]
    stagger_steps = max(tiling.stagger_bytes // (depth * product.dtype.size), 1)
    skipped = place[0] % tiling.stagger * stagger_steps

    def fetch(step: Index) -> list[list[Expr]]:
        if skipped != 0:
            count = ix.maximum(steps, 1)
            step = bounded(b, (step + skipped) % count, "staggered", count)
        limits = product.rows, product.columns
        load = Stager.fetch_split if tiling.splits_edges else Stager.fetch
        return [
            load(stager, batch, (at * lines, step * depth), (limit, product.depth))
            for stager, at, lines, limit in zip(stagers, place, tiling.tile, limits, strict=True)
        ]

    def tiles_of(step: Index) -> list[SharedTile]:
        start = bounded(b, step % 2, "buffer", 2) * sum(sizes) if tiling.double_buffer else 0
        return [
            SharedTile(shared, start + offset, lines, depth, operand.along_depth, *padding)
            for offset, lines, operand, *padding in zip(
                (0, sizes[0]), tiling.tile, operands, tiling.padding, tiling.pad_every, strict=True
            )
        ]

    def stage(tiles: Sequence[SharedTile], arrived: Sequence[Sequence[Expr]]) -> None:
        for stager, tile, vectors in zip(stagers, tiles, arrived, strict=True):
            stager.store(tile, vectors)

    def fetch_ahead(step: Index) -> None:
        if not ix.at_most(steps, step):
            with b.if_(ex.less(step, steps)):
                fetched = fetch(bounded(b, step, "next", steps))
                for variable, vector in zip(chain(*ahead), chain(*fetched), strict=True):
                    b.assign(variable, vector)

    ahead = [[b.variable(v, "ahead") for v in each] for each in fetch(0)] if tiling.prefetch else []
    if tiling.prefetch == 2:
        stage(tiles_of(0), ahead)
        fetch_ahead(1)
    with sums.totals(product.depth).loop("step", steps, sums.steps_per_block) as step:
        tiles = tiles_of(step)
        if tiling.prefetch < 2:
            stage(tiles, ahead or fetch(step))
        b.barrier()
        if tiling.prefetch == 2:
            # This step was staged by the one before. After the last, this stages what nobody reads.
            stage(tiles_of(step + 1), ahead)
        if ahead:
            fetch_ahead(step + tiling.prefetch)
        sums.accumulate(*tiles)
        # With two tiles, the next step's barrier comes before this tile is written again.
        if not tiling.double_buffer:
            b.barrier()
