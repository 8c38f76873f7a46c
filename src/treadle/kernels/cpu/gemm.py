"""The cache-blocked matrix product behind matmul and direct convolution.

A task takes a block of rows and a group of panels. The block stays in the second-level cache
while the panels stream past it from memory, each one prefetched during the one before.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from treadle.frozen import frozen
from treadle.graph.quantized import weight_range
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Expr, Var
from treadle.kernels.cpu import epilogue, tiling
from treadle.kernels.cpu.blocking import Blocking, choose_blocking
from treadle.kernels.cpu.dealing import CELL, Side, rectangle, threads_for
from treadle.kernels.cpu.epilogue import TileResults
from treadle.kernels.cpu.halves import panels_of
from treadle.kernels.cpu.panels import copy_panel, pack_panels, panel_rows
from treadle.kernels.cpu.reading import Reading, RowBlock, SomeRows
from treadle.kernels.cpu.saturation import LargePairs
from treadle.kernels.cpu.tile import Factors, load_sums, store_sums
from treadle.kernels.cpu.tiling import DeepSums, Multiplier, Runs, Stream, named
from treadle.kernels.frame import Frame
from treadle.kernels.product import FusedProduct

#: In a sum of up to this many words, calling the tile would be a tenth of the work or more.
_DEEPEST_INLINED = 64
#: A product with fewer tiles than this is over too soon to be worth the longer code.
_FEWEST_INLINED_TILES = 4
#: Among so many tiles, the few that are a row shorter are not worth code of their own.
_MANY_TILES = 96
#: With no more tiles than this, a product takes about as long as reading its weights.
_FEW_TILES = 2
#: The most of a line of unknown length that are taken at once.
_RESIDENT_ROWS = 256
#: Reading weights from the second-level cache takes as long as multiplying them by this many rows.
_ROWS_PER_READ = 2


def build(frame: Frame, product: FusedProduct, reading: Reading) -> None:
    gemm = _Gemm(frame, product, reading, choose_blocking(frame, product, reading))
    rows = ix.maximum(product.rows, _ROWS_PER_READ)
    work = product.batch * rows * product.columns * ix.ceildiv(product.depth, reading.dot.group)
    threads, frame.may_share = threads_for(frame, work), not gemm.is_inlined
    gemm.build(*rectangle(frame, threads, product.batch, *gemm.sides(threads)))


def build_rows(
    frame: Frame, product: FusedProduct, reading: Reading, batch: Index, first: Index, count: Index
) -> None:
    """Some rows of one matrix, on the calling thread, with weights that stay in the cache."""
    part = replace(
        product,
        batch=1,
        rows=count,
        place=lambda _, row, column: product.place(batch, first + row, column),
        write=lambda _, row, column, total: product.write(batch, first + row, column, total),
    )
    reading = replace(reading, left=SomeRows(reading.left, batch, first))
    rows = count if isinstance(count, int) else _RESIDENT_ROWS
    blocking = replace(choose_blocking(frame, part, reading), resident_rows=rows)
    gemm = _Gemm(frame, part, reading, blocking)
    b = frame.b
    blocks, groups = (Runs.of(b, side.cells, side.fewest) for side in gemm.sides(1))
    with b.loop("block", blocks.count) as block, b.loop("group", groups.count) as group:
        gemm.build(0, blocks.span(b, block), groups.span(b, group))


@frozen
class _Block:
    """A task's rows, ready for its tiles."""

    rows: RowBlock
    first_row: Index
    #: The tables that a tile takes.
    row_offsets: Buffer
    segment_offsets: Buffer
    large_pairs: LargePairs | None


@frozen
class _Panel:
    """The weights for one step of the sum."""

    number: Index
    step: Index
    weights: Expr
    #: Where those of the first step begin, if they are constant.
    whole: Expr | None


class _Gemm:
    def __init__(
        self, frame: Frame, product: FusedProduct, reading: Reading, blocking: Blocking
    ) -> None:
        self.frame, self.b, self.product, self.blocking = frame, frame.b, product, blocking
        left, tile = reading.left, blocking.tile
        dot = replace(reading.dot, right=product.weights.format) if product.weights else reading.dot
        self.reading, self.left, self.dot = reading, left, dot
        self.chunks = ix.maximum(ix.ceildiv(left.depth, blocking.step_depth), 1)
        self.steps = left.segments // blocking.step_segments * self.chunks
        self.step_size = blocking.step_segments * blocking.step_depth
        self.tiles = ix.ceildiv(product.rows, tile.rows)
        most_rows = left.most_rows(blocking.rows_budget, self.step_size)
        if blocking.resident_rows:
            most_rows = blocking.resident_rows
        self.block_tiles = ix.minimum(ix.ceildiv(ix.maximum(most_rows, 1), tile.rows), self.tiles)
        self.heights = tiling.tile_heights(product.rows, tile.rows)
        factor = math.gcd(left.depth, blocking.step_depth) if isinstance(left.depth, int) else 1
        sizes = factor, self.step_size, self.block_tiles
        self.multiplier = Multiplier(frame, tile, product.columns, self.heights, *sizes, dot)
        self.width, self.panels = self.multiplier.width, self.multiplier.panels
        self.capacity = self.block_tiles * tile.rows
        paired = weight_range(frame.node) if dot.pairing else None
        self.needs_repairs = paired is not None and paired.overflows_pairs
        self.is_inlined = self._should_inline()
        self.group_panels = self.panels
        if self.steps != 1:
            waiting = ix.maximum(blocking.sums_budget // (self.capacity * self.width), 1)
            self.group_panels = ix.minimum(waiting, self.panels)

    def _should_inline(self) -> bool:
        """Whether the kernel has tiles of its own, whose sums go from registers to the epilogue."""
        product = self.product
        is_possible = (
            self.steps == 1
            and not self.reading.writes_planes
            and isinstance(product.rows, int)
            and product.columns % self.width == 0
            and ix.at_most(_FEWEST_INLINED_TILES, self.tiles)
            and epilogue.is_short(self.frame)
        )
        is_shallow = self.step_size <= _DEEPEST_INLINED
        return is_possible and self.frame.pick("inline", is_shallow, (True, False))

    def build(self, batch: Index, down: tuple[Index, Index], across: tuple[Index, Index]) -> None:
        """Some tiles of rows by some panels, each given as a first and a count."""
        b, frame, product = self.b, self.frame, self.product
        (first_tile, tiles), (first_panel, panels) = down, across
        tile_rows = Runs.of(b, product.rows, self.tiles)
        first_row, row_count = tile_rows.span(b, first_tile, tiles)

        prepared = self._prepare(batch, first_row, row_count)
        in_planes = self.reading.writes_planes
        own_rows = self.capacity if in_planes else self.blocking.tile.rows
        held = own_rows if self.steps == 1 else self.group_panels * self.capacity
        sums = DeepSums(frame, "sums", (held, self.width), self.steps, self.dot.total)
        packed, is_resident = self._pack_constant(), bool(self.blocking.resident_rows)
        next_block = []
        if is_resident:
            next_block = self._next_block(prepared, batch, row_count, panels * tiles)

        by_panel = self._goes_by_panel() if packed else 0
        with self._steps_and_panels(panels, by_panel) as (step, nth):
            number, (segment, start, depth) = first_panel + nth, self._step(step)
            k = segment * self.left.depth + start
            if packed:
                matrix = packed[batch % packed.shape[0]]
                weights = b.let(matrix.address(number, k, 0), "weights")
                panel = _Panel(number, step, weights, matrix.address(number, 0, 0))
                following = self._following(matrix, step, number, first_panel, panels, by_panel)
                ahead = [self._panel_stream(following, tiles)]
            else:
                weights = self._copy_panel(batch, number, k, depth * self.blocking.step_segments)
                panel = _Panel(number, step, weights, None)
                ahead = self._source(batch, number + 1, tiles)
            if is_resident:
                ahead = [stream.after(nth * tiles * self.step_size) for stream in next_block]
            columns = number * self.width, self.multiplier.columns_of(number)
            first_sum = 0 if self.steps == 1 else nth * self.capacity
            with tile_rows.each(b, first_tile, tiles) as (tile, row, height):
                results = TileResults(frame, product, batch, row, height, *columns)
                with b.if_(self._is_last(step)):
                    if in_planes:
                        results.prefetch_planes()
                    else:
                        results.prefetch(self.width, has_first_output=is_resident)
                waiting = first_sum + row - first_row if self.steps != 1 or in_planes else 0
                own = sums.tile(waiting * self.width, height, results.width)
                streams = [each.after(tile * self.step_size) for each in ahead]
                if self.is_inlined:
                    self._inline_tile(prepared, panel, results, own, streams)
                else:
                    self._call_tile(prepared, panel, results, own, streams)
                    sums.end_call(own, step)
                    self._finish_tile(prepared, panel, results, own)
            if in_planes:
                with b.if_(self._is_last(step)):
                    results = TileResults(frame, product, batch, first_row, row_count, *columns)
                    results.write_planes(sums.tile(first_sum * self.width, row_count, columns[1]))

    def _goes_by_panel(self) -> Index:
        """1 if the rows are so few that all their steps stay in the cache, and else 0.

        The weights are then read front to back.
        """
        if self.steps == 1 or ix.at_most(_FEW_TILES + 1, self.tiles):
            return 0
        return named(self.b, 1 - ix.minimum(ix.maximum(self.tiles - _FEW_TILES, 0), 1), "by_panel")

    @contextmanager
    def _steps_and_panels(self, panels: Index, by_panel: Index) -> Iterator[tuple[Index, Index]]:
        def either(usual: Index, other: Index) -> Index:
            if isinstance(by_panel, int):
                return other if by_panel else usual
            return self.b.symbol(usual + by_panel * (other - usual), "either")

        with (
            self.b.loop("outer", either(self.steps, panels)) as outer,
            self.b.loop("inner", either(panels, self.steps)) as inner,
        ):
            yield either(outer, inner), either(inner, outer)

    def _prepare(self, batch: Index, first_row: Index, count: Index) -> _Block:
        frame = self.frame
        rows = self.left.block(batch, first_row, count, self.capacity)
        row_offsets = frame.scratch("row_offsets", [self.capacity], DType.i64)
        if self.needs_repairs or not self.is_inlined or _spacing(rows) is None:
            with self.b.loop("row", count) as row:
                whole = self.b.symbol(first_row + row, "row", 0, self.product.rows - 1)
                self.b.write(row_offsets, [row], rows.offset(whole))
        segment_offsets, large_pairs = tiling.offset_table(frame, rows.segment_offsets), None
        if self.needs_repairs:
            tables = (row_offsets, count), segment_offsets
            large_pairs = LargePairs(frame, self.dot, rows.pointer, *tables, self.left.depth)
        return _Block(rows, first_row, row_offsets, segment_offsets, large_pairs)

    def _tile_call(
        self, block: _Block, panel: _Panel, results: TileResults, sums: Buffer
    ) -> Callable[..., None]:
        segment, start, depth = self._step(panel.step)
        return partial(
            self.multiplier.multiply,
            height=results.height,
            panel=panel.number,
            a=ex.address(block.rows.pointer, start),
            row_offsets=block.row_offsets.address(results.row - block.first_row),
            segment_offsets=block.segment_offsets.address(segment),
            segments=self.blocking.step_segments,
            depth=depth,
            weights=panel.weights,
            sums=sums,
            accumulate=panel.step,
        )

    def _call_tile(
        self, block: _Block, panel: _Panel, results: TileResults, sums: Buffer, ahead: list[Stream]
    ) -> None:
        b, multiply = self.b, self._tile_call(block, panel, results, sums)
        # With a single tile of rows, fetching the weights is all the work.
        is_streamed = panel.whole is not None and not self.blocking.resident_rows
        readers = self.tiles if is_streamed else 2
        with self._unless_careful(block, lambda: multiply(is_careful=True)):
            if not ix.at_most(2, readers):
                with b.if_(ex.less(readers, 2)):
                    multiply(is_only_reader=True)
            if not ix.at_most(readers, 1):
                with b.if_(ex.less(1, readers)):
                    # Rows that are cut evenly into two tiles or more fill at least half of each.
                    shortest = (self.blocking.tile.rows + 1) // 2 if is_streamed else 1
                    multiply(ahead=ahead, shortest=shortest)

    def _finish_tile(
        self, block: _Block, panel: _Panel, results: TileResults, sums: Buffer
    ) -> None:
        row = results.row - block.first_row
        with self.b.if_(self._is_last(panel.step)):
            if block.large_pairs and panel.whole:
                with block.large_pairs.if_any(row, results.height) as repair:
                    repair(panel.whole, sums)
            if not self.reading.writes_planes:
                results.write_from_memory(sums)

    def _inline_tile(
        self, block: _Block, panel: _Panel, results: TileResults, sums: Buffer, ahead: list[Stream]
    ) -> None:
        b, left, row = self.b, self.left, results.row - block.first_row

        spacing = _spacing(block.rows)
        first = None if spacing is None else block.rows.offset(results.row)

        def start_of(n: int) -> Expr:
            if first is None or spacing is None:
                offset = b.symbol(block.row_offsets.load(row + n), "offset", low=None)
                return b.let(ex.address(block.rows.pointer, offset))
            return b.let(ex.address(block.rows.pointer, first + n * spacing))

        def multiply_carefully(totals: list[list[Var]]) -> None:
            self._tile_call(block, panel, results, sums)(is_careful=True)
            load_sums(b, totals, sums.pointer, self.width)

        heights = sorted(self.heights)
        if len(heights) > 1 and ix.at_most(_MANY_TILES, self.tiles) and not block.large_pairs:
            shorter = heights.pop(0)
            with b.if_(ex.apply("eq", ex.as_expr(results.height), shorter)):
                self._call_short_tile(block, panel, replace(results, height=shorter), sums)
        for height in heights:
            is_this = ex.apply("eq", ex.as_expr(results.height), height)
            with b.if_(is_this if len(self.heights) > 1 else None):
                table = block.segment_offsets.pointer if left.segments > 1 else None
                starts = [start_of(n) for n in range(height)]
                factors = Factors(starts, table, left.segments, left.depth, panel.weights)
                totals = self.multiplier.zero_sums(height)
                with self._unless_careful(block, partial(multiply_carefully, totals)):
                    self.multiplier.add_in_place(totals, factors, ahead)
                if block.large_pairs and panel.whole:
                    with block.large_pairs.if_any(row, height) as repair:
                        store_sums(b, totals, sums.pointer, self.width)
                        repair(panel.whole, sums)
                        load_sums(b, totals, sums.pointer, self.width)
                results.write_from_registers(totals)

    def _call_short_tile(
        self, block: _Block, panel: _Panel, results: TileResults, sums: Buffer
    ) -> None:
        """An inlined kernel may have no table of rows."""
        with self.b.loop("row", results.height) as n:
            row = results.row + n
            self.b.write(block.row_offsets, [row - block.first_row], block.rows.offset(row))
        self._tile_call(block, panel, results, sums)()
        results.write_from_memory(sums)

    @contextmanager
    def _unless_careful(self, block: _Block, careful: Callable[[], None]) -> Iterator[None]:
        """A branch for the usual tile, if some blocks may need `careful` in its place."""
        if block.large_pairs is None:
            yield
            return
        with self.b.if_(block.large_pairs.are_many):
            careful()
        with self.b.else_():
            yield

    def _is_last(self, step: Index) -> Expr | None:
        return ex.less(self.steps - 2, step)

    def _next_block(self, block: _Block, batch: Index, count: Index, calls: Index) -> list[Stream]:
        """The input and the output of the rows that this thread will most likely take next."""
        b, product, rows, first = self.b, self.product, block.rows, block.first_row
        steps, streams = calls * self.step_size, []
        rows_step = self.blocking.tile.rows / ix.evaluate(self.panels, {})
        if rows.following:
            wide = self.dot.total.size // 4
            words = count * self.left.depth * wide
            streams.append(Stream.over(b, rows.following, words, steps, rows_step * wide))
        for each in self.reading.wanted:
            start = ex.address(each.start, first * each.per_row)
            usual = rows_step * each.per_row / self.step_size
            streams.append(Stream.over(b, start, count * each.per_row, steps, usual))
        if output := self.frame.destination(product.place(batch, first + count, 0)):
            size = output.type.dtype.size
            output_step = self.blocking.tile.rows * self.width * size / 4 / self.step_size
            words = count * product.columns * size // 4
            streams.append(Stream.over(b, output, words, steps, output_step))
        return streams

    def sides(self, threads: Index) -> tuple[Side, Side]:
        """Two threads divide the larger operand between them, and each reads all of the smaller."""
        product, is_prepared = self.product, self.left.is_staged or self.needs_repairs
        rows = Side(self.tiles, ix.ceildiv(self.tiles, self.block_tiles), 3 if is_prepared else 1)
        columns = Side(self.panels, ix.ceildiv(self.panels, self.group_panels), CELL)
        if threads == 1 or self.panels == 1:
            return rows, columns
        each = ix.maximum(ix.ceildiv(threads, product.batch), 1)
        by_rows = ix.at_most(product.columns, product.rows) or ix.at_most(self.panels, 3)
        if self.frame.pick("threads_divide_rows", by_rows, (True, False)):
            return rows.halved(each), columns
        if self.steps != 1 or is_prepared:
            return rows, columns.halved(each)
        # Tasks cost nothing to set up, and small ones let a faster thread take more of them.
        # That is so where each thread gets so many that one more matters little.
        are_many = ix.minimum(rows.fewest * self.panels // (each * ix.minimum(each, 8)), 1)
        return rows, replace(columns, fewest=ix.maximum(are_many * self.panels, 1))

    def _step(self, step: Index) -> tuple[Index, Index, Index]:
        """A step's first segment, and where in each segment it starts and how far it goes."""
        depth, step_depth = self.left.depth, self.blocking.step_depth
        start = step % self.chunks * step_depth
        length = ix.minimum(step_depth, depth - start)
        return step // self.chunks * self.blocking.step_segments, start, length

    def _pack_constant(self) -> Buffer | None:
        weights, width = self.product.weights, self.width
        if weights is None:
            return None
        if (panels := panels_of(self.frame)) and (value := self.frame.group.block_weights):
            return panels.buffer(self.frame.blocks(value).pointer)

        def pack(array: Array) -> Array:
            blocks = weights.format.pack(weights.arrange(array))
            if blocks.shape[-1] % width == 0 and blocks.strides[-1] == blocks.itemsize:
                return np.moveaxis(blocks.reshape(*blocks.shape[:-1], -1, width), -2, 1)
            return pack_panels(blocks, width).swapaxes(0, 1)

        shape = weights.matrices, self.panels, self.left.segments * self.left.depth, width
        sizes = [ix.evaluate(size, {}) for size in shape]
        return self.frame.packed(self.product.right.value, sizes, pack, weights.format.stored)

    def _following(
        self,
        matrix: Buffer,
        step: Index,
        panel: Index,
        first_panel: Index,
        panels: Index,
        by_panel: Index,
    ) -> Expr:
        """The weights that this thread will most likely want next."""
        if self.steps == 1:
            return self.b.let(matrix.address(panel + 1, 0, 0), "following")

        def position(panel: Index, step: Index) -> Expr:
            segment, start, _ = self._step(step)
            k = segment * self.left.depth + start
            return ex.as_expr(matrix.position((panel, k, 0)))

        last = first_panel + panels - 1
        next_step = position(first_panel, step + 1)
        wrapped = ex.select(ex.less(step, self.steps - 1), next_step, position(last + 1, 0))
        offset = ex.select(ex.less(panel, last), position(panel + 1, step), wrapped)
        if by_panel != 0:
            _, _, depth = self._step(step)
            adjacent = ex.add(
                position(panel, step), depth * self.blocking.step_segments * self.width
            )
            offset = ex.select(ex.less(0, by_panel), adjacent, offset)
        return self.b.let(ex.address(matrix.pointer, self.b.symbol(offset, "next")), "following")

    def _source(self, batch: Index, panel: Index, tiles: Index) -> list[Stream]:
        """What a panel will be copied from, if that is one stretch of memory."""
        right, column = self.product.right, Symbol("column")
        place = self.frame.locate(right.value, right.indices(batch, column, 0))
        if not place or self.steps != 1 or ix.stride_of(place[1], column) != self.step_size:
            return []
        start = ex.address(place[0], ix.substitute(place[1], {column: panel * self.width}))
        return [self._panel_stream(start, tiles)]

    def _panel_stream(self, start: Expr, tiles: Index) -> Stream:
        words = self.width * start.type.dtype.size // 4
        # Halves take so few prefetches that there can always be enough for a few tiles.
        is_cheap = start.type.dtype.size == 2 and not isinstance(self.block_tiles, int)
        usual = _FEW_TILES if is_cheap else tiling.usual_tiles(self.block_tiles)
        return Stream.over(self.b, start, words, tiles, words / usual)

    def _copy_panel(self, batch: Index, panel: Index, first_k: Index, depth: Index) -> Expr:
        frame, right, interleaved = self.frame, self.product.right, self.reading.interleaved
        shape = panel_rows(frame, self.step_size), self.width
        buffer = frame.scratch("panel", shape, self.dot.total)

        def at(k: Index, column: Index) -> Shape:
            return right.indices(batch, panel * self.width + column, first_k * interleaved + k)

        def element(k: Index, column: Index) -> Expr:
            return frame.read(right.value, at(k, column))

        def prefetch(k: Index, column: Index) -> None:
            frame.prefetch(right.value, at(k, column))

        columns = self.multiplier.columns_of(panel)
        order = self.reading.is_transposed, interleaved
        copy_panel(frame, buffer, depth, columns, element, *order, prefetch)
        return buffer.pointer


def _spacing(rows: RowBlock) -> int | None:
    """Where rows are evenly spaced, one register locates all those of a tile."""
    any_row = Symbol("row")
    stride = ix.stride_of(rows.offset(any_row), any_row)
    return stride if isinstance(stride, int) else None
