"""The cache-blocked matrix product behind matmul and direct convolution.

A task takes a block of rows and a group of panels. The block stays in the second-level cache
while the panels stream past it from memory, each one prefetched during the one before. Depths
and offsets count the words of `dots`, which for f32 are its elements.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from treadle.graph.nodes import Value
from treadle.graph.quantized import weight_range
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels.cpu import tiling
from treadle.kernels.cpu.dots import Dot
from treadle.kernels.cpu.panels import copy_panel, pack_panels, panel_rows
from treadle.kernels.cpu.saturation import LargePairs
from treadle.kernels.cpu.tiling import Multiplier, Runs, Stream, TileShape, named
from treadle.kernels.frame import Frame
from treadle.schedule.vectorize import vector_for

#: A tile's row of up to this many sums goes through the epilogue as one vector. Its registers
#: then share the constants, and hide each other's latency.
_MOST_JOINED_LANES = 24


@dataclass(frozen=True)
class RowBlock:
    """Rows that a tile can read: row `r` of the product starts at `pointer + offset(r)`."""

    pointer: Expr
    offset: Callable[[Index], Index]
    #: From a row's start to each of its contiguous segments.
    segment_offsets: tuple[Index, ...] = (0,)
    #: Where the rows after these begin, if they lie back to back.
    following: Expr | None = None


class Rows(Protocol):
    """The left operand. Each row is `segments` contiguous pieces of `depth` words."""

    segments: int
    depth: Index
    #: Whether `block` copies the rows, so that a task should make good use of them.
    is_staged: bool

    def most_rows(self, budget: int, step_depth: int) -> Index:
        """How many rows to take at once, given the elements of cache that they may fill."""

    def block(self, batch: Index, first: Index, count: Index, capacity: Index) -> RowBlock:
        """Builds whatever makes these rows readable. `count` is at most `capacity`."""


@dataclass(frozen=True)
class ConstantColumns:
    """A right operand that is packed while compiling. Batch `n` uses matrix `n % matrices`."""

    value: Value
    matrices: int
    #: Views the constant as [matrices, ..., k, columns]. A word never spans two of the middle axes.
    arrange: Callable[[Array], Array]


@dataclass(frozen=True)
class VariableColumns:
    """A right operand that each task packs for itself."""

    #: Of (batch, k, column).
    element: Callable[[Index, Index, Index], Expr]
    is_transposed: bool


@dataclass(frozen=True)
class Product:
    dot: Dot
    batch: Index
    rows: Index
    columns: Index
    left: Rows
    right: ConstantColumns | VariableColumns
    #: The index in the node's result of (batch, row, column).
    place: Callable[[Index, Index, Index], Shape]


@dataclass(frozen=True)
class Blocking:
    tile: TileShape
    #: A step of the sum covers this many segments, or this much of one.
    step_segments: int
    step_depth: int
    #: Elements of cache for a block of rows, and for the sums that wait between steps.
    rows_budget: int
    sums_budget: int
    #: Where the weights stay in the cache and the rows stream past them: the rows in a block.
    resident_rows: int | None


def choose_blocking(frame: Frame, product: Product) -> Blocking:
    """Two panels, a block of rows and the waiting sums share the second-level cache."""
    tile, left = tiling.pick_tile(frame, product.columns, dot=product.dot), product.left
    kibibytes = min(frame.target.l2_bytes // 1024, 1024)
    cache = frame.pick("cache", kibibytes, (kibibytes // 2, kibibytes * 3 // 2)) * 256
    deepest = min(cache * 3 // 16 // (tile.vectors * frame.lanes), 1024)
    if ix.at_most(256, left.segments * left.depth):
        deepest = frame.pick("depth", deepest, (192, 1536))
    depth = left.depth if isinstance(left.depth, int) else deepest
    if left.segments * depth > deepest:
        deepest = deepest * 2 // 3
    segments = max(deepest // depth, 1)
    while left.segments % segments:
        segments -= 1
    steps = -(-depth // deepest)
    step_depth = min(-(-depth // (16 * steps)) * 16, depth)
    resident_rows = None
    is_one_step = not left.is_staged and step_depth == left.depth
    if is_one_step and isinstance(product.right, ConstantColumns):
        columns = ix.evaluate(product.columns, {})
        if depth * columns <= cache * 3 // 8 and ix.at_most(depth + columns, product.rows):
            rows = max(cache // 16 // (depth + columns), 2 * tile.rows)
            resident_rows = frame.pick("resident_rows", rows, (4 * rows, None))
    return Blocking(tile, segments, step_depth, cache * 2 // 5, cache * 2 // 5, resident_rows)


def build(frame: Frame, product: Product) -> None:
    gemm = _Gemm(frame, product, choose_blocking(frame, product))
    blocks, groups = gemm.share_out(frame.machine.threads)
    gemm.build(frame.split_into(product.batch * blocks * groups), blocks, groups)


def build_rows(frame: Frame, product: Product, batch: Index, first: Index, count: Index) -> None:
    """Some rows of one matrix, on the calling thread, with weights that stay in the cache."""

    def place(_: Index, row: Index, column: Index) -> Shape:
        return product.place(batch, first + row, column)

    left = _SomeRows(product.left, batch, first)
    part = replace(product, batch=1, rows=count, left=left, place=place)
    blocking = replace(choose_blocking(frame, part), resident_rows=ix.evaluate(count, {}))
    gemm = _Gemm(frame, part, blocking)
    blocks, groups = gemm.share_out(1)
    with frame.b.loop("task", blocks * groups) as task:
        gemm.build(task, blocks, groups)


class _SomeRows:
    def __init__(self, rows: Rows, batch: Index, first: Index) -> None:
        self._rows, self._batch, self._first = rows, batch, first
        self.segments, self.depth, self.is_staged = rows.segments, rows.depth, rows.is_staged

    def most_rows(self, budget: int, step_depth: int) -> Index:
        return self._rows.most_rows(budget, step_depth)

    def block(self, batch: Index, first: Index, count: Index, capacity: Index) -> RowBlock:
        block = self._rows.block(self._batch, self._first + first, count, capacity)
        return replace(block, offset=lambda row: block.offset(self._first + row))


class _Gemm:
    def __init__(self, frame: Frame, product: Product, blocking: Blocking) -> None:
        self.frame, self.b, self.product, self.blocking = frame, frame.b, product, blocking
        left, tile = product.left, blocking.tile
        self.chunks = ix.maximum(ix.ceildiv(left.depth, blocking.step_depth), 1)
        self.steps = left.segments // blocking.step_segments * self.chunks
        self.step_size = blocking.step_segments * blocking.step_depth
        self.tiles = ix.ceildiv(product.rows, tile.rows)
        most_rows = left.most_rows(blocking.rows_budget, self.step_size)
        if blocking.resident_rows:
            most_rows = blocking.resident_rows
        self.block_tiles = ix.minimum(ix.ceildiv(ix.maximum(most_rows, 1), tile.rows), self.tiles)
        heights = tiling.tile_heights(product.rows, tile.rows)
        factor = math.gcd(left.depth, blocking.step_depth) if isinstance(left.depth, int) else 1
        self.multiplier = Multiplier(
            frame,
            tile,
            product.columns,
            heights,
            factor,
            self.step_size,
            self.block_tiles,
            product.dot,
        )
        self.width, self.panels = self.multiplier.width, self.multiplier.panels
        self.capacity = self.block_tiles * tile.rows
        paired = weight_range(frame.node) if product.dot.pairing else None
        self.needs_repairs = paired is not None and paired.overflows_pairs
        self.group_panels = self.panels
        if self.steps != 1:
            waiting = ix.maximum(blocking.sums_budget // (self.capacity * self.width), 1)
            self.group_panels = ix.minimum(waiting, self.panels)

    def build(self, task: Index, blocks: Index, groups: Index) -> None:
        b, frame, product = self.b, self.frame, self.product
        counts = product.batch, named(b, blocks, "blocks"), named(b, groups, "groups")
        batch, block, group = (named(b, each, "part") for each in ix.unravel(task, counts))
        first_panel, panels = Runs.of(b, self.panels, counts[2]).span(b, group)
        tile_rows = Runs.of(b, product.rows, self.tiles)
        first_tile, tiles = Runs.of(b, tile_rows.count, counts[1]).span(b, block)
        first_row, row_count = tile_rows.span(b, first_tile, tiles)

        rows = product.left.block(batch, first_row, row_count, self.capacity)
        row_offsets = frame.scratch("row_offsets", [self.capacity], DType.i64)
        with b.loop("row", row_count) as row:
            b.write(row_offsets, [row], rows.offset(first_row + row))
        segment_offsets = tiling.offset_table(frame, rows.segment_offsets)
        held = self.blocking.tile.rows if self.steps == 1 else self.group_panels * self.capacity
        sums = frame.scratch("sums", [held, self.width], product.dot.total)
        packed = self._pack_constant()
        large_pairs = None
        if self.needs_repairs:
            listed = rows.pointer, (row_offsets, row_count), segment_offsets, product.left.depth
            large_pairs = LargePairs(frame, product.dot, *listed)
        next_block = []
        if self.blocking.resident_rows:
            next_block = self._next_block(rows, batch, first_row, row_count, panels * tiles)

        with b.loop("step", self.steps) as step, b.loop("panel", panels) as nth:
            panel, is_last = first_panel + nth, ex.less(self.steps - 2, step)
            segment, start, depth = self._step(step)
            k = segment * product.left.depth + start
            if packed:
                matrix = packed[batch % packed.shape[0]]
                weights = b.let(matrix.address(panel, k, 0), "weights")
                following = self._following(matrix, step, panel, first_panel, panels)
                usual = self.width / tiling.usual_tiles(self.block_tiles)
                ahead = [Stream.over(b, following, self.width, tiles, usual)]
            else:
                weights = self._copy_panel(batch, panel, k, depth * self.blocking.step_segments)
                ahead = []
            if self.blocking.resident_rows:
                ahead = [stream.after(nth * tiles * depth) for stream in next_block]
            columns = self.multiplier.columns_of(panel)
            with b.loop("tile", tiles) as tile:
                row, height = tile_rows.span(b, first_tile + tile)
                waiting = 0 if self.steps == 1 else nth * self.capacity + row - first_row
                tile_sums = Buffer(sums.pointer, sums.shape, sums.strides, waiting * self.width)
                with b.if_(is_last):
                    self._prefetch_epilogue(batch, (row, height), panel * self.width)
                multiply = partial(
                    self.multiplier.multiply,
                    height=height,
                    panel=panel,
                    a=ex.address(rows.pointer, start),
                    row_offsets=row_offsets.address(row - first_row),
                    segment_offsets=segment_offsets.address(segment),
                    segments=self.blocking.step_segments,
                    depth=depth,
                    weights=weights,
                    sums=tile_sums,
                    accumulate=step,
                )
                # With a single tile of rows, fetching the weights is all the work.
                sharing = self.tiles if packed and not self.blocking.resident_rows else 2
                if not ix.at_most(2, sharing):
                    with b.if_(ex.less(sharing, 2)):
                        multiply(is_only_reader=True)
                if not ix.at_most(sharing, 1):
                    with b.if_(ex.less(1, sharing)):
                        multiply(ahead=[each.after(tile * self.step_size) for each in ahead])
                with b.if_(is_last):
                    if large_pairs:
                        whole = matrix.address(panel, 0, 0)
                        large_pairs.repair(whole, tile_sums, row - first_row, height)
                    self._finish(tile_sums, batch, (row, height), (panel * self.width, columns))

    def _next_block(
        self, rows: RowBlock, batch: Index, first: Index, count: Index, calls: Index
    ) -> list[Stream]:
        """The input and the output of the rows that this thread will most likely take next."""
        b, product = self.b, self.product
        steps, streams = calls * product.left.depth, []
        rows_step = self.blocking.tile.rows / ix.evaluate(self.panels, {})
        if rows.following:
            streams.append(
                Stream.over(b, rows.following, count * product.left.depth, steps, rows_step)
            )
        if output := self.frame.destination(product.place(batch, first + count, 0)):
            size = output.type.dtype.size
            output_step = self.blocking.tile.rows * self.width * size / 4 / self.step_size
            words = count * product.columns * size // 4
            streams.append(Stream.over(b, output, words, steps, output_step))
        return streams

    def share_out(self, threads: Index) -> tuple[Index, Index]:
        """Threads divide the larger operand between them, and each reads all of the smaller."""
        product, left = self.product, self.product.left
        threads = ix.maximum(ix.ceildiv(threads, product.batch), 1)
        blocks = ix.ceildiv(self.tiles, self.block_tiles), self.tiles
        groups = ix.ceildiv(self.panels, self.group_panels), self.panels
        by_rows = ix.at_most(product.columns, product.rows) or ix.at_most(self.panels, 3)
        if threads == 1 or self.panels == 1:
            return tiling.share_out(threads, blocks, groups)
        if self.frame.pick("threads_divide_rows", by_rows, (True, False)):
            return tiling.share_out(threads, blocks, groups)
        if self.steps == 1 and not left.is_staged and not self.needs_repairs:
            # Tasks cost nothing to set up, and small ones let a faster thread take more of them.
            groups = self.panels, self.panels
        group_count, block_count = tiling.share_out(threads, groups, blocks)
        return block_count, group_count

    def _step(self, step: Index) -> tuple[Index, Index, Index]:
        """A step's first segment, and where in each segment it starts and how far it goes."""
        depth, step_depth = self.product.left.depth, self.blocking.step_depth
        start = step % self.chunks * step_depth
        length = ix.minimum(step_depth, depth - start)
        return step // self.chunks * self.blocking.step_segments, start, length

    def _pack_constant(self) -> Buffer | None:
        right, left, width = self.product.right, self.product.left, self.width
        if not isinstance(right, ConstantColumns):
            return None
        arrange, dot = right.arrange, self.product.dot

        def pack(array: Array) -> Array:
            panels = pack_panels(dot.words(arrange(array)), width)
            return np.ascontiguousarray(panels.swapaxes(0, 1))

        shape = right.matrices, self.panels, left.segments * left.depth, width
        sizes = [ix.evaluate(size, {}) for size in shape]
        return self.frame.packed(right.value, sizes, pack, dot.total)

    def _following(
        self, matrix: Buffer, step: Index, panel: Index, first_panel: Index, panels: Index
    ) -> Expr:
        """The weights that this thread will most likely want next."""
        if self.steps == 1:
            return self.b.let(matrix.address(panel + 1, 0, 0), "following")

        def position(panel: Index, step: Index) -> Expr:
            segment, start, _ = self._step(step)
            k = segment * self.product.left.depth + start
            return ex.as_expr(matrix.position((panel, k, 0)))

        last = first_panel + panels - 1
        next_step = position(first_panel, step + 1)
        wrapped = ex.select(ex.less(step, self.steps - 1), next_step, position(last + 1, 0))
        offset = ex.select(ex.less(panel, last), position(panel + 1, step), wrapped)
        return self.b.let(ex.address(matrix.pointer, self.b.symbol(offset, "next")), "following")

    def _copy_panel(self, batch: Index, panel: Index, first_k: Index, depth: Index) -> Expr:
        frame, right = self.frame, self.product.right
        assert isinstance(right, VariableColumns)
        buffer = frame.scratch("panel", [panel_rows(frame, self.step_size), self.width])

        def element(k: Index, column: Index) -> Expr:
            return right.element(batch, first_k + k, panel * self.width + column)

        columns = self.multiplier.columns_of(panel)
        copy_panel(frame, buffer, depth, columns, element, right.is_transposed)
        return buffer.pointer

    def _finish(
        self, sums: Buffer, batch: Index, rows: tuple[Index, Index], columns: tuple[Index, Index]
    ) -> None:
        with self.b.loop("row", rows[1]) as row:
            whole = self.b.symbol(rows[0] + row, "row", 0, self.product.rows - 1)

            def write(column: Index) -> None:
                place = self.product.place(batch, whole, columns[0] + column)
                self.frame.write(place, sums.load(row, column))

            lanes = self.frame.lanes
            if columns[1] == self.width <= _MOST_JOINED_LANES:
                lanes = self.width
            vector_for(self.b, columns[1], lanes, write)

    def _prefetch_epilogue(self, batch: Index, rows: tuple[Index, Index], column: Index) -> None:
        """A tile's part of a large tensor is a few scattered lines, which no processor foresees."""
        frame, b = self.frame, self.b
        # The first output of rows that stream is fetched a block ahead.
        streamed = frame.group.outputs[:1] if self.blocking.resident_rows else ()
        large = [
            x
            for x in frame.counterparts()
            if x not in streamed
            and not ix.at_most(ix.product(x.shape) * x.dtype.size, frame.target.l2_bytes // 4)
        ]
        if not large or not frame.pick("prefetch_epilogue", True, (False,)):
            return
        with b.loop("row", rows[1]) as row:
            whole = b.symbol(rows[0] + row, "row", 0, self.product.rows - 1)
            for x in large:
                address = frame.buffer(x).address(*self.product.place(batch, whole, column))
                for line in range(0, self.width, frame.target.line_bytes // x.dtype.size):
                    b.prefetch(address, line, level=2)
