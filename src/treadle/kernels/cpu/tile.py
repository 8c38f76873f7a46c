"""The register tile of a matrix product, which every matmul, convolution and attention calls.

A tile is a function of its own and is compiled once for a whole model. It leaves its sums in
the first-level cache, where the caller's epilogue is a small loop. That costs a few dozen cycles
in several thousand, and keeps each kernel's code short enough to compile in milliseconds.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Expr, Function, Type, Var
from treadle.kernels.cpu.dots import F32, Dot
from treadle.schedule.compute import Compute, Reduction
from treadle.schedule.intrinsic import TensorIntrinsic

#: How far ahead a panel is brought from the second-level cache into the first, in its rows.
NEAR_PREFETCH_ROWS = 8


@dataclass(frozen=True)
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

    @property
    def name(self) -> str:
        size = f"{self.rows}x{self.vectors * self.lanes}of{self.panel_width}"
        loop = f"{'by' if self.is_exact else 'upto'}{self.unrolled}{'apart' * self.is_stranded}"
        prefetches = f"near{self.near_prefetch}_far{''.join(map(str, self.streams))}"
        return f"tile_{self.dot.left}_{size}_{loop}_{prefetches}"


def tile_intrinsic(tile: Tile) -> TensorIntrinsic:
    """c[i, j] (+)= sum over s and k of a[row_offsets[i] + segment_offsets[s] + k] * panel[s, k, j].

    The offsets let a row be any pixel of an image, and a segment one row of a filter. Meanwhile
    each `ahead` pointer is prefetched, and moves on by its step, in bytes, for each k.
    """
    dot, table = tile.dot, ir.pointer_to(DType.i64)
    a, panel, c = (Var(ir.pointer_to(dot.total), name) for name in ("a", "panel", "c"))
    row_offsets, segment_offsets = Var(table, "row_offsets"), Var(table, "segment_offsets")
    segments, depth, c_stride = Symbol("segments"), Symbol("depth"), Symbol("c_stride")
    accumulate = Symbol("accumulate")
    streams = [(Var(ir.pointer_to(DType.u8), "ahead"), Symbol("step")) for _ in tile.streams]
    lanes, adding = tile.lanes, ex.less(0, accumulate)
    places = [(row, vector) for row in range(tile.rows) for vector in range(tile.vectors)]

    def offset(b: Builder, table: Expr, position: Index) -> Symbol:
        return b.symbol(ex.load(table, position), "offset", low=None)

    def meaning(b: Builder) -> Compute:
        def term(i: Shape, r: Shape) -> Expr:
            def element(words: Expr, dtype: DType, word: Index) -> Expr:
                elements = ex.reinterpret(words, ir.pointer_to(dtype))
                return ex.convert(ex.load(elements, word * dot.group + r[2]), dot.total)

            left = offset(b, row_offsets, i[0]) + offset(b, segment_offsets, r[0]) + r[1]
            right = (r[0] * depth + r[1]) * tile.panel_width + i[1]
            return ex.mul(element(a, dot.left, left), element(panel, dot.right, right))

        def store(i: Shape, total: Expr) -> None:
            place = i[0] * c_stride + i[1]
            b.store(c, place, ex.add(total, ex.load(c, place, mask=adding)))

        reduction = Reduction("add", dot.total, (segments, depth, dot.group))
        return Compute((tile.rows, tile.vectors * lanes), term, store, reduction)

    def body(b: Builder) -> None:
        sums = {place: b.variable(ir.Const(Type(dot.total, lanes), 0), "sum") for place in places}
        with b.if_(adding):
            for row, vector in places:
                b.assign(sums[row, vector], ex.load(c, row * c_stride + vector * lanes, lanes))
        rows = [b.let(ex.address(a, offset(b, row_offsets, row))) for row in range(tile.rows)]
        weights = b.variable(panel, "weights")
        ahead = [(b.variable(pointer, "ahead"), stride) for pointer, stride in streams]

        def steps(first: Index, count: int, gap: Index = 1) -> None:
            for n in range(count):
                column = [ex.load(row, first + n * gap) for row in rows]
                step(b, sums, column, b.let(ex.address(weights, n * gap * tile.panel_width)))

        def advance(count: Index) -> None:
            b.assign(weights, ex.address(weights, count * tile.panel_width))

        with b.loop("segment", segments) as segment:
            start, passes = offset(b, segment_offsets, segment), depth // tile.unrolled
            gap, per_pass = (passes, 1) if tile.is_stranded else (1, tile.unrolled)
            with b.loop("pass", passes) as nth:
                for (pointer, stride), count in zip(ahead, tile.streams, strict=True):
                    for n in range(count):
                        b.prefetch(pointer, stride * tile.unrolled * n // count, level=2)
                    b.assign(pointer, ex.address(pointer, stride * tile.unrolled))
                steps(start + nth * per_pass, tile.unrolled, gap)
                advance(per_pass)
            advance(passes * (tile.unrolled - per_pass))
            if not tile.is_exact:
                with b.loop("k", depth, passes * tile.unrolled) as k:
                    steps(start + k, 1)
                    advance(1)
        for row, vector in places:
            b.store(c, row * c_stride + vector * lanes, sums[row, vector])

    def step(b: Builder, sums: dict[tuple[int, int], Var], column: list[Expr], row: Expr) -> None:
        loaded = [b.let(ex.load(row, v * lanes, lanes), "w") for v in range(tile.vectors)]
        if tile.near_prefetch:
            for line in range(0, tile.vectors * lanes, tile.near_prefetch):
                b.prefetch(row, NEAR_PREFETCH_ROWS * tile.panel_width + line, level=1)
        for i, element in enumerate(column):
            repeated = b.let(ex.splat(element, lanes), "x")
            for vector, weight in enumerate(loaded):
                b.assign(sums[i, vector], dot.accumulate(sums[i, vector], repeated, weight))

    parameters = (a, row_offsets, segment_offsets, segments, depth, panel, c, c_stride, accumulate)
    prefetched = tuple(each for stream in streams for each in stream)
    return TensorIntrinsic(tile.name, (*parameters, *prefetched), meaning, body)


@cache
def tile_function(tile: Tile) -> Function:
    return tile_intrinsic(tile).function()
