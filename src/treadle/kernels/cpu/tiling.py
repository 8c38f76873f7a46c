"""Covers a matrix product with register tiles, and shares them out among tasks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Expr, Function, Var
from treadle.kernels.cpu.dots import F32, Dot
from treadle.kernels.cpu.tile import (
    BYTES_AHEAD,
    Factors,
    Tile,
    add_products,
    tile_function,
    zero_sums,
)
from treadle.kernels.frame import Frame
from treadle.kernels.sums import LONGEST_CHAIN, block_span, carry_in_memory
from treadle.targets.target import Target

#: Each row of a tile keeps its address in a general register.
MOST_ROWS = 8
#: Among so many columns, a narrow last panel costs nothing to speak of.
_MANY_VECTORS = 256
#: Among so many multiply-adds one prefetch more is not felt, and then more layers share a tile.
_LONG_PASS = 96
#: A product with so many tiles has work for every thread of a large machine.
MANY_THREADS = 64
#: The sums of this many calls of a tile are added as they are. Those of more are carried.
CALLS_PER_CARRY = 64


@frozen
class TileShape:
    rows: int
    vectors: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.vectors}"


def pick_tile(
    frame: Frame,
    columns: Index,
    name: str = "tile",
    dot: Dot = F32,
    *,
    may_widen: bool = False,
    rows: Index | None = None,
) -> TileShape:
    """`choose_tile`, or for a tuner any other width, and a row fewer.

    If so many `rows` would be too few tiles for a large machine, it is half as wide.
    """
    most = frame.target.vector_registers // 5
    widest = min(most, -(-columns // frame.lanes)) if isinstance(columns, int) else most
    default = choose_tile(frame.target, columns, dot, may_widen=may_widen)
    if isinstance(rows, int) and isinstance(columns, int) and default.vectors == 4:
        cells = -(-rows // default.rows) * -(-columns // (4 * frame.lanes))
        default = tallest_tile(frame.target, 2, dot) if 1 < cells < MANY_THREADS else default
    widths = range(widest, min(widest - 1, 1), -1)
    others = [tallest_tile(frame.target, vectors, dot) for vectors in widths]
    return frame.pick(name, default, [*others, replace(default, rows=default.rows - 1)])


def tallest_tile(target: Target, vectors: int, dot: Dot) -> TileShape:
    """Beside the sums, registers hold a row of weights, a factor, and any unfinished products."""
    working = 3 if dot.is_unfused else 1 if target.has_fma else 2
    spare = target.vector_registers - vectors - working
    return TileShape(min(spare // vectors, MOST_ROWS), vectors)


def choose_tile(
    target: Target, columns: Index, dot: Dot = F32, *, may_widen: bool = False
) -> TileShape:
    """The tile that fills the registers and gets through these columns in the fewest cycles.

    With 16 registers, three vectors take fewer loads than two, but only `may_widen` allows them.
    """
    lanes = target.vector_bytes // dot.total.size
    needed = -(-columns // lanes) if isinstance(columns, int) else 8
    widest = min(target.vector_registers // 8, max(needed, 1))
    if may_widen and not dot.is_unfused and (needed % 3 == 0 or needed > _MANY_VECTORS):
        widest = max(widest, min(3, target.vector_registers // 5))
    return fastest((tallest_tile(target, vectors, dot) for vectors in range(widest, 0, -1)), needed)


def fastest(tiles: Iterable[TileShape], needed: int) -> TileShape:
    """For so many vectors of columns."""

    def cycles(tile: TileShape) -> float:
        """Two loads and two FMAs issue in a cycle, and an FMA takes four. Loads cost a little."""
        widths = [min(tile.vectors, needed - start) for start in range(0, needed, tile.vectors)]
        steps = [(tile.rows * width, tile.rows + width) for width in widths]
        return sum(max(fmas, loads, 8) + loads / 16 for fmas, loads in steps) / tile.rows

    return min(tiles, key=cycles)


@frozen
class Runs:
    """`total` things in `count` consecutive runs, of which the first `extra` are one longer."""

    count: Index
    length: Index
    extra: Index

    @staticmethod
    def of(b: Builder, total: Index, count: Index) -> Runs:
        count = named(b, count, "runs")
        length = named(b, total // count, "length")
        return Runs(count, length, named(b, total - length * count, "extra"))

    def start(self, run: Index) -> Index:
        return run * self.length + ix.minimum(run, self.extra)

    def span(self, b: Builder, first: Index, runs: Index = 1) -> tuple[Index, Index]:
        """Where some runs start, and how many things they hold."""
        start = self.start(first)
        return named(b, start, "start"), named(b, self.start(first + runs) - start, "count")

    @contextmanager
    def each(self, b: Builder, first: Index, runs: Index) -> Iterator[tuple[Index, Index, Index]]:
        """A loop over some runs, which gives the number of each among them and its `span`."""
        # Worked out from the number, LLVM would compute the start again in each inner loop.
        following = b.variable(ex.as_expr(self.start(first)), "following")
        with b.loop("run", runs) as nth:
            if self.extra == 0:
                yield nth, *self.span(b, first + nth)
                return
            is_long = ex.convert(ex.apply("lt", ex.as_expr(first + nth), self.extra), DType.i64)
            start = b.symbol(following, "start")
            count = b.symbol(ex.add(is_long, self.length), "count", self.length, self.length + 1)
            b.assign(following, start + count)
            yield nth, start, count


def named(b: Builder, index: Index, name: str) -> Index:
    """A count or position as one symbol, which keeps the indices that are made of it small."""
    return index if isinstance(index, int | Symbol) else b.symbol(index, name)


def tile_heights(rows: Index, tile_rows: int) -> set[int]:
    """The heights that come of cutting `rows` into as few even tiles as will do."""
    if not isinstance(rows, int):
        return set(range(1, tile_rows + 1))
    tiles = -(-rows // tile_rows)
    return {rows // tiles, -(-rows // tiles)}


def usual_tiles(block_tiles: Index) -> int:
    """A block's tiles. Where the size is symbolic, a few, so that small inputs are served too."""
    return block_tiles if isinstance(block_tiles, int) else 8


def offset_table(frame: Frame, offsets: Iterable[Index]) -> Buffer:
    values = list(offsets)
    table = frame.scratch("offsets", [len(values)], DType.i64)
    for position, value in enumerate(values):
        frame.b.write(table, [position], value)
    return table


def strided_table(frame: Frame, count: int, stride: Index) -> Buffer:
    table = frame.scratch("offsets", [count], DType.i64)
    with frame.b.loop("row", count) as row:
        frame.b.write(table, [row], row * stride)
    return table


@frozen
class Stream:
    """Memory that will be needed soon, prefetched evenly over some calls of a tile.

    A burst of prefetches would wait as long as the loads that it is meant to hide.
    """

    pointer: Expr
    #: Bytes for each step of a tile's sum.
    step: Index
    #: About what `step` will be, which decides how many prefetches a tile's loop needs.
    usual_step: float

    @staticmethod
    def over(b: Builder, start: Expr, elements: Index, steps: Index, usual: float) -> Stream:
        """Elements are of 4 bytes. `usual` is about how many that makes for each step."""
        pointer = b.let(ex.reinterpret(start, ir.pointer_to(DType.u8)), "ahead")
        return Stream(pointer, named(b, ix.ceildiv(4 * elements, steps), "step"), 4 * usual)

    def after(self, steps: Index) -> Stream:
        return replace(self, pointer=ex.address(self.pointer, steps * self.step))


class DeepSums:
    """Scratch memory in which each tile's sums build up over some calls."""

    def __init__(
        self, frame: Frame, name: str, shape: Shape, calls: Index, dtype: DType = DType.f32
    ) -> None:
        self._frame, self._calls = frame, calls
        self.buffer = frame.scratch(name, shape, dtype)
        is_long = dtype.is_float and not ix.at_most(calls, CALLS_PER_CARRY)
        self._earlier = frame.scratch("earlier", shape, dtype) if is_long else None

    def tile(self, offset: Index, height: Index, columns: Index) -> Buffer:
        return replace(self.buffer, offset=offset, shape=(height, columns))

    def end_call(self, tile: Buffer, call: Index) -> None:
        """Follows every call. After the last one, `tile` holds the whole sums."""
        if self._earlier is None:
            return
        b, earlier = self._frame.b, replace(tile, pointer=self._earlier.pointer)
        block, blocks = call // CALLS_PER_CARRY, ix.ceildiv(self._calls, CALLS_PER_CARRY)
        with b.if_(ex.less(ix.minimum((block + 1) * CALLS_PER_CARRY, self._calls) - 2, call)):
            carry_in_memory(b, tile, earlier, self._frame.lanes, block, blocks)


def count_calls(depth: Index, longest: int = LONGEST_CHAIN) -> Index:
    """For `in_calls`. A sum of no terms takes a call too, which stores its zeros."""
    return 1 if ix.at_most(depth, longest) else ix.maximum(ix.ceildiv(depth, longest), 1)


def call_factor(depth: Index) -> Index:
    """A number that divides the depth of each of `in_calls`."""
    if count_calls(depth) == 1:
        return depth
    return math.gcd(LONGEST_CHAIN, *(factor for _, factor in ix.terms_of(depth)))


@contextmanager
def in_calls(b: Builder, depth: Index) -> Iterator[tuple[Index, Index, Index]]:
    """A loop that cuts a sum into calls of a tile. Gives each one's number, start and depth."""
    calls = count_calls(depth)
    with b.loop("call", calls) as call:
        yield (0, 0, depth) if calls == 1 else (call, *block_span(b, call, LONGEST_CHAIN, depth))


def columns_of(frame: Frame, columns: Index, width: int, panel: Index) -> Index:
    """How many columns a panel has, in a form that shows when they are whole vectors."""
    if columns % width == 0:
        return width
    left = ix.minimum(columns - panel * width, width)
    if columns % frame.lanes == 0:
        return named(frame.b, left // frame.lanes, "vectors") * frame.lanes
    return named(frame.b, left, "columns")


def by_height(
    frame: Frame, height: Index, heights: Iterable[int], function: Callable[[int], Function]
) -> Expr:
    """The address of the function for a tile's height, which is one of `heights`."""
    chosen = None
    for rows in [height] if isinstance(height, int) else heights:
        address: Expr = ir.FunctionAddress(ir.I64, frame.callee(function(rows)))
        chosen = ex.select(ex.apply("eq", height, rows), address, chosen) if chosen else address
    assert chosen
    return chosen


class Multiplier:
    """Calls the right tile for each height and for each panel of a product's columns."""

    def __init__(
        self,
        frame: Frame,
        shape: TileShape,
        columns: Index,
        heights: Iterable[int],
        depth_factor: Index,
        panel_depth: Index,
        panel_tiles: Index,
        dot: Dot = F32,
    ) -> None:
        """`depth_factor` divides every call's depth. `panel_tiles` calls in a row read the same
        `panel_depth` rows of a panel.
        """
        self._frame, self._columns, self._heights = frame, columns, sorted(heights)
        self.width, self.tallest = shape.vectors * frame.lanes, self._heights[-1]
        # Where another thread shares the core, every instruction of the loop's own counts.
        is_small = shape.rows * shape.vectors <= 12 and ix.at_most(128, panel_depth)
        exact = [count for count in (8 if is_small else 4, 4, 3) if depth_factor % count == 0]
        size, row_bytes = dot.right.stored.size, self.width * dot.total.size
        is_near = ix.at_most(panel_depth * row_bytes, frame.target.l1_bytes * 5 // 4)
        # Halves, and a panel that is read at under two lines a step, are fetched in time unaided.
        is_wide = size >= 4 and row_bytes >= 2 * frame.target.line_bytes
        is_far = not is_near or ix.at_most(panel_tiles, 3)
        prefetches = frame.pick("prefetch", is_wide and is_far, (True, False))
        near_prefetch = frame.target.line_bytes // size if prefetches else 0
        loop = max(exact, default=4), bool(exact), near_prefetch
        self._tile = Tile(shape.rows, shape.vectors, frame.lanes, self.width, *loop, (), dot)
        self.panels = ix.ceildiv(columns, self.width)
        self._last_vectors = shape.vectors
        if isinstance(columns, int):
            self._last_vectors = (columns - 1) % self.width // frame.lanes + 1

    def columns_of(self, panel: Index) -> Index:
        return columns_of(self._frame, self._columns, self.width, panel)

    def multiply(
        self,
        *,
        height: Index,
        panel: Index,
        a: Expr,
        row_offsets: Expr,
        segment_offsets: Expr,
        segments: Index = 1,
        depth: Index,
        weights: Expr,
        sums: Buffer,
        accumulate: Index = 0,
        ahead: Sequence[Stream] = (),
        is_only_reader: bool = False,
        is_careful: bool = False,
        shortest: int = 1,
    ) -> None:
        """`is_only_reader` says that this call alone reads the weights, which come from memory.

        No height is below `shortest`.
        """
        tile, heights = self._fetching(ahead), [n for n in self._heights if n >= shortest]
        if tile.rows * tile.vectors * tile.unrolled >= _LONG_PASS:
            tile = replace(tile, streams=tuple(min(n + n % 2, tile.unrolled) for n in tile.streams))
        if is_careful:
            dot = replace(tile.dot, is_careful=True)
            tile = replace(tile, unrolled=1, is_exact=True, near_prefetch=0, dot=dot)
        if is_only_reader:
            tile = self._from_memory(tile)
        callee = self._by_height(height, heights, replace(tile, vectors=self._last_vectors))
        if self._last_vectors != tile.vectors and self.panels != 1:
            is_whole = ex.less(panel, self.panels - 1)
            callee = ex.select(is_whole, self._by_height(height, heights, tile), callee)
        streams: list[ex.Operand] = [x for each in ahead for x in (each.pointer, each.step)]
        self._frame.b.call(
            callee.name if isinstance(callee, ir.FunctionAddress) else callee,
            *(a, row_offsets, segment_offsets, segments, depth, weights),
            *(sums.address(0, 0), sums.strides[0], accumulate, *streams),
        )

    def zero_sums(self, height: int) -> list[list[Var]]:
        return zero_sums(self._frame.b, replace(self._tile, rows=height))

    def add_in_place(
        self, sums: list[list[Var]], factors: Factors, ahead: Sequence[Stream]
    ) -> None:
        """Builds the loops of a whole panel's tile into the kernel."""
        streams = [(each.pointer, each.step) for each in ahead]
        add_products(self._frame.b, self._fetching(ahead), sums, factors, streams)

    def _from_memory(self, tile: Tile) -> Tile:
        """Strands of halves end too soon for the processor to get ahead of them by itself."""
        size, tile = tile.dot.right.stored.size, replace(tile, unrolled=min(tile.unrolled, 4))
        if self._frame.pick("strands", size >= 4, (True, False)):
            return replace(tile, near_prefetch=0, is_stranded=True)
        line, rows = self._frame.target.line_bytes // size, BYTES_AHEAD // (self.width * size)
        return replace(tile, near_prefetch=line, rows_ahead=rows)

    def _fetching(self, ahead: Sequence[Stream]) -> Tile:
        unrolled, line = self._tile.unrolled, self._frame.target.line_bytes
        counts = (min(math.ceil(each.usual_step * unrolled / line), unrolled) for each in ahead)
        return replace(self._tile, streams=tuple(counts))

    def _by_height(self, height: Index, heights: list[int], tile: Tile) -> Expr:
        def function(rows: int) -> Function:
            return tile_function(replace(tile, rows=rows))

        return by_height(self._frame, height, heights, function)
