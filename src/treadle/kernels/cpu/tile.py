"""The register tile of a matrix product, which every matmul, convolution and attention calls.

A tile is a function of its own and is compiled once for a whole model. It leaves its sums in
the first-level cache, where the caller's epilogue is a small loop. That costs a few dozen cycles
in several thousand, and keeps each kernel's code short enough to compile in milliseconds. Only
a kernel whose sums are shallow builds the tile's loops into itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Function, Type, Var
from treadle.kernels.cpu.dots import F32, Dot

#: How far ahead a panel is brought from the second-level cache into the first, in its rows.
NEAR_PREFETCH_ROWS = 8
#: How far ahead a tile fetches weights from memory, if no other tile will read them.
BYTES_AHEAD = 8192


@frozen
class Tile:
    rows: int
    vectors: int
    lanes: int
    #: Elements from one row of the panel to the next. A last panel is narrower than this.
    panel_width: int
    #: Steps of the sum in one pass of the loop, and whether that always divides the depth.
    unrolled: int
    is_exact: bool
    #: The elements from one prefetch of the panel to the next, or 0 for none.
    near_prefetch: int
    #: For each stretch of memory that it fetches for later calls, the prefetches in one pass.
    streams: tuple[int, ...]
    #: Every size and offset of a tile counts this instruction's words.
    dot: Dot = F32
    #: Whether the steps of a pass are spread evenly over the depth. A processor reads several
    #: strands of memory at once faster than one, and faster than any prefetches of ours.
    is_stranded: bool = False
    #: How far ahead those prefetches of the panel are, in its rows.
    rows_ahead: int = NEAR_PREFETCH_ROWS

    @property
    def name(self) -> str:
        size = f"{self.rows}x{self.vectors * self.lanes}of{self.panel_width}"
        loop = f"{'by' if self.is_exact else 'upto'}{self.unrolled}{'apart' * self.is_stranded}"
        prefetches = (
            f"near{self.near_prefetch}at{self.rows_ahead}_far{''.join(map(str, self.streams))}"
        )
        kind = f"{self.dot.left}{self.dot.right.suffix}{'careful' * self.dot.is_careful}"
        return f"tile_{kind}_{size}_{loop}_{prefetches}"


@frozen
class Factors:
    """What a tile multiplies: where each row starts, and the table of its segments' offsets."""

    rows: Sequence[Expr]
    #: None for a single segment, which starts where the row does.
    segment_offsets: Expr | None
    segments: Index
    depth: Index
    panel: Expr


def zero_sums(b: Builder, tile: Tile) -> list[list[Var]]:
    """By row and vector."""
    zero = ir.Const(Type(tile.dot.total, tile.lanes), 0)
    return [[b.variable(zero, "sum") for _ in range(tile.vectors)] for _ in range(tile.rows)]


def load_sums(b: Builder, sums: list[list[Var]], matrix: Expr, stride: Index) -> None:
    for offset, total in _placed(sums, stride):
        b.assign(total, ex.load(matrix, offset, total.type.lanes))


def store_sums(b: Builder, sums: list[list[Var]], matrix: Expr, stride: Index) -> None:
    for offset, total in _placed(sums, stride):
        b.store(matrix, offset, total)


def _placed(sums: list[list[Var]], stride: Index) -> Iterator[tuple[Index, Var]]:
    for row, totals in enumerate(sums):
        for n, total in enumerate(totals):
            yield row * stride + n * total.type.lanes, total


def add_products(
    b: Builder,
    tile: Tile,
    sums: list[list[Var]],
    factors: Factors,
    streams: Sequence[tuple[Expr, Index]],
) -> None:
    """The tile's loops. A stream is a pointer, and the bytes by which it moves for each k."""
    weights, lanes, load = b.variable(factors.panel, "weights"), tile.lanes, tile.dot.right.load
    ahead = [(b.variable(pointer, "ahead"), stride) for pointer, stride in streams]

    def step(k: Index, row: Expr) -> None:
        loaded = [b.let(load(row, v * lanes, lanes, None), "w") for v in range(tile.vectors)]
        if tile.near_prefetch:
            for line in range(0, tile.vectors * lanes, tile.near_prefetch):
                b.prefetch(row, tile.rows_ahead * tile.panel_width + line, level=1)
        for start, totals in zip(factors.rows, sums, strict=True):
            repeated = b.let(ex.splat(ex.load(start, k), lanes), "x")
            for total, weight in zip(totals, loaded, strict=True):
                b.assign(total, tile.dot.accumulate(total, repeated, weight))

    def advance(count: Index) -> None:
        b.assign(weights, ex.address(weights, count * tile.panel_width))

    with b.loop("segment", factors.segments) as segment:
        start = _offset(b, factors.segment_offsets, segment) if factors.segment_offsets else 0
        passes = factors.depth // tile.unrolled
        gap, per_pass = (passes, 1) if tile.is_stranded else (1, tile.unrolled)
        with b.loop("pass", passes) as nth:
            for (pointer, stride), count in zip(ahead, tile.streams, strict=True):
                for n in range(count):
                    # Zen drops some prefetches for the second level, and none for the first.
                    b.prefetch(pointer, stride * tile.unrolled * n // count, level=1)
                b.assign(pointer, ex.address(pointer, stride * tile.unrolled))
            for n in range(tile.unrolled):
                row = b.let(ex.address(weights, n * gap * tile.panel_width))
                step(start + nth * per_pass + n * gap, row)
            advance(per_pass)
        advance(passes * (tile.unrolled - per_pass))
        if not tile.is_exact:
            with b.loop("k", factors.depth, passes * tile.unrolled) as k:
                step(start + k, b.let(weights))
                advance(1)


def _offset(b: Builder, table: Expr, position: Index) -> Symbol:
    return b.symbol(ex.load(table, position), "offset", low=None)


@cache
def tile_function(tile: Tile) -> Function:
    """c[i, j] (+)= sum over s and k of a[row_offsets[i] + segment_offsets[s] + k] * panel[s, k, j].

    The offsets let a row be any pixel of an image, and a segment one row of a filter. Meanwhile
    each `ahead` pointer is prefetched, and moves on by its step, in bytes, for each k.
    """
    dot, table = tile.dot, ir.pointer_to(DType.i64)
    a, c = (Var(ir.pointer_to(dot.total), name) for name in "ac")
    panel = Var(ir.pointer_to(dot.right.stored), "panel")
    row_offsets, segment_offsets = Var(table, "row_offsets"), Var(table, "segment_offsets")
    segments, depth, c_stride = Symbol("segments"), Symbol("depth"), Symbol("c_stride")
    accumulate = Symbol("accumulate")
    streams = [(Var(ir.pointer_to(DType.u8), "ahead"), Symbol("step")) for _ in tile.streams]
    lanes, adding = tile.lanes, ex.less(0, accumulate)

    b = Builder(tile.name)
    sums = zero_sums(b, tile)
    rows = [b.let(ex.address(a, _offset(b, row_offsets, row))) for row in range(tile.rows)]
    add_products(b, tile, sums, Factors(rows, segment_offsets, segments, depth, panel), streams)
    # Last, so that each call is a chain of its own, which rounds at the size of its own sums.
    with b.if_(adding):
        for offset, total in _placed(sums, c_stride):
            b.assign(total, ex.add(total, ex.load(c, offset, lanes)))
    store_sums(b, sums, c, c_stride)

    parameters = (a, row_offsets, segment_offsets, segments, depth, panel, c, c_stride, accumulate)
    prefetched = tuple(each for stream in streams for each in stream)
    return Function(tile.name, (*parameters, *prefetched), b.finish())
