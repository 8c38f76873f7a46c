"""Products of a few rows by any part of a matrix that is packed at run time.

Whatever the sizes, they take at most four tiles: a tall or a low one, which is wide or narrow.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.cpu import tiling
from treadle.kernels.cpu.dots import Dot
from treadle.kernels.cpu.lookahead import Lookahead
from treadle.kernels.cpu.panels import copy_panel, panel_rows
from treadle.kernels.cpu.tile import Tile, tile_function
from treadle.kernels.cpu.tiling import DeepSums, TileShape, named
from treadle.kernels.frame import Frame

#: A start and a stop.
Span: TypeAlias = tuple[Index, Index]


@frozen
class Strip:
    """How rows are cut: into strips of `rows`, and a last one that tiles of `low` rows cover."""

    rows: int
    low: int

    @staticmethod
    def of(total: Index, most: int) -> Strip:
        if not isinstance(total, int):
            return Strip(max(most // 2 * 2, 2), 2)
        rows = -(-total // -(-total // most))
        return Strip(rows, total % rows or rows)

    def height(self, b: Builder, total: Index, first: Index) -> Index:
        if isinstance(total, int) and total % self.rows == 0:
            return self.rows
        return b.symbol(ix.minimum(total - first, self.rows), "height", 1, self.rows)


class StripProduct:
    """The matrix has up to `depth` rows and `columns` columns. `sums` gets a strip's products."""

    def __init__(
        self, frame: Frame, dot: Dot, strip: Strip, shape: TileShape, depth: Index, columns: Index
    ) -> None:
        self._frame, self._dot, self._strip, self._vectors = frame, dot, strip, shape.vectors
        self.width, words = shape.vectors * frame.lanes, ix.ceildiv(depth, dot.group)
        #: The room for a row of the left operand.
        self.row_words = ix.round_up(words, frame.lanes)
        panels = ix.ceildiv(columns, self.width)
        self._panels = frame.scratch("panels", [panels, panel_rows(frame, words), self.width])
        # One vector more, so that the rows do not fall on the same cache sets.
        room = strip.rows, panels * self.width + frame.lanes
        self._sums = DeepSums(frame, "sums", room, tiling.count_calls(words))
        self.sums = self._sums.buffer

    def pack(
        self,
        depth: Index,
        columns: Index,
        element: Callable[[Index, Index, Expr | None], Expr],
        is_transposed: bool,
    ) -> None:
        """`element` takes k, a column, and a guard without which it is 0."""
        frame, dot, width = self._frame, self._dot, self.width
        with frame.b.loop("panel", ix.ceildiv(columns, width)) as panel:

            def word(k: Index, column: Index) -> Expr:
                def part(n: int) -> Expr:
                    i = k * dot.group + n
                    guard = ex.less(i, depth) if n and depth % dot.group != 0 else None
                    return ex.convert(element(i, panel * width + column, guard), dot.left)

                return dot.word([part(n) for n in range(dot.group)])

            own, words = (
                tiling.columns_of(frame, columns, width, panel),
                ix.ceildiv(depth, dot.group),
            )
            copy_panel(frame, self._panels[panel], words, own, word, is_transposed)

    def multiply(
        self,
        left: Buffer,
        height: Index,
        inner: Span,
        columns: Span,
        ahead: Lookahead | None = None,
    ) -> None:
        """`inner` starts at a word, and `columns` at a panel."""
        frame, b, dot, strip = self._frame, self._frame.b, self._dot, self._strip
        lanes, wide, first = frame.lanes, self._vectors, inner[0] // dot.group
        words = named(b, ix.ceildiv(inner[1], dot.group) - first, "words")
        offsets = tiling.offset_table(frame, (n * left.strides[0] for n in range(strip.rows)))
        vectors = named(b, ix.ceildiv(columns[1], lanes), "vectors")
        narrow = vectors % wide or wide if isinstance(vectors, int) else 1
        is_exact = isinstance(words, int) and tiling.call_factor(words) % 4 == 0

        def call(rows: int, row: Index, count: int, vector: Index) -> None:
            stream = ahead.take() if ahead and (rows, count) == (strip.rows, wide) else ()
            tile = Tile(rows, count, lanes, self.width, 4, is_exact, 0, (4,) if stream else (), dot)
            with tiling.in_calls(b, words) as (nth, k, depth):
                own = self._sums.tile(
                    self.sums.position((row, vector * lanes)), rows, count * lanes
                )
                b.call(
                    frame.callee(tile_function(tile)),
                    *(left.address(row, first + k), offsets.pointer, offsets.pointer, 1, depth),
                    self._panels.address(vector // wide, first + k, vector % wide * lanes),
                    *(own.address(0, 0), own.strides[0], nth, *stream),
                )
                self._sums.end_call(own, nth)

        def across(rows: int, row: Index) -> None:
            with b.loop("panel", vectors // wide, columns[0] // self.width) as panel:
                call(rows, row, wide, panel * wide)
            with b.loop("vector", vectors % wide // narrow) as nth:
                call(rows, row, narrow, vectors // wide * wide + nth * narrow)

        if height == strip.rows:
            across(strip.rows, 0)
            return
        pieces = b.symbol(ix.ceildiv(height, strip.low), "pieces")
        covered = pieces * strip.low if strip.rows % strip.low == 0 else height
        with b.if_(ex.less(strip.rows - 1, covered)):
            across(strip.rows, 0)
        with b.else_(), b.loop("piece", pieces) as piece:
            across(strip.low, piece * strip.low)
