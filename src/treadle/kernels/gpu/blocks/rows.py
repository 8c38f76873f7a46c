"""The rows of a `Project` node: their way into shared memory, and the way of their sums out.

A row's normalization is one factor, so it is applied to the sums, and needs no pass of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from treadle.graph import nodes as g
from treadle.graph.blocks import BlockFormat
from treadle.graph.nodes import Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Const, Expr, Type
from treadle.kernels.frame import Frame
from treadle.kernels.gpu.blocks.layout import CHUNK, Panels
from treadle.kernels.gpu.blocks.runs import F32, I32, vector
from treadle.kernels.gpu.gemm.registers import join
from treadle.kernels.gpu.gemm.staging import SharedTile, bounded
from treadle.loops.vectorize import Lanes
from treadle.schedule.workgroup import Team
from treadle.targets.dots import DOTS, byte_dot_of

#: The neighbours in a row that a thread takes at a time.
PIECE = 8
#: Added to a small number, this leaves it in the lowest bits, rounded to even.
_ROUNDER = 1.5 * 2**23
#: A block is scaled as if it held at least this, so that the scale has a reciprocal.
_SMALLEST = 2.0**-100


def matrix_of(frame: Frame) -> tuple[Panels, Expr]:
    layout, pointer = frame.blocks(frame.node.inputs[1])
    assert isinstance(layout, Panels)
    return layout, pointer


def takes_bytes(frame: Frame, form: BlockFormat) -> bool:
    """Whether the rows are rounded to bytes. A table's levels cost less as floats."""
    return form.byte_activations and not form.table and byte_dot_of(frame.target) is not None


def block_of(form: BlockFormat) -> int:
    """How many neighbours are sure to share a scale. As many of a row's bytes share theirs."""
    return CHUNK if form.is_half else math.gcd(form.block, CHUNK)


class Rows:
    """A workgroup's rows, from `top` on. A team of threads brings each into the tile."""

    def __init__(
        self, frame: Frame, tile: SharedTile, block: int, top: Index, thread: Index, threads: int
    ) -> None:
        b, op, wave_size = frame.b, frame.node.op, frame.target.wave_size
        assert isinstance(op, g.Project)
        self._frame, self._op, self.block, self._top = frame, op, block, top
        self.tile, self._thread, self._threads = tile, thread, threads
        self._x, _, *self._gains = frame.node.inputs
        self._outer, self._depth = self._x.shape[:-1], ix.evaluate(self._x.shape[-1], {})
        self._team = Team(b, thread, threads, wave_size, threads // tile.lines)
        self._sharers = Team(b, thread, threads, wave_size, block // PIECE)
        self._row = bounded(b, self._team.number, "row", tile.lines)
        self._member = bounded(b, self._team.member, "member", self._team.size)
        count = ix.product(self._outer)
        own = 0 if top + self._row == 0 else ix.minimum(top + self._row, count - 1)
        self._at = ix.unravel(bounded(b, own, "row", count), self._outer)
        #: How many pieces each thread brings.
        self.turns = -(-tile.depth // (PIECE * self._team.size))
        if tile.pointer.type.dtype is DType.i8:
            self._factors = b.allocate(
                F32, [tile.depth // block, tile.lines, 2], "factors", "shared"
            )
        if op.epsilon is not None:
            self._squares = b.variable(Const(Type(F32, PIECE), 0), "squares")
            self._norms = b.allocate(F32, [tile.lines], "norms", "shared")

    def prefetch_gains(self) -> None:
        """Like weights, they are not in the cache."""
        for gain in self._gains:
            with self._frame.b.loop("turn", -(-self._depth // (PIECE * self._team.size))) as turn:
                self._frame.prefetch(gain, (*self._at, ix.minimum(self._k(turn), self._depth - 1)))

    def fetch(self, first: Index, turns: Sequence[Index]) -> list[Expr]:
        """This thread's pieces of the tile whose k starts at `first`."""
        return [self._read(self._x, first, turn) for turn in turns]

    def store(self, first: Index, turns: Sequence[Index], pieces: Sequence[Expr]) -> None:
        b, tile = self._frame.b, self.tile
        gains = [[self._read(gain, first, turn) for gain in self._gains] for turn in turns]
        for turn, piece, own in zip(turns, pieces, gains, strict=True):
            if self._op.epsilon is not None:
                b.assign(self._squares, ex.fma(piece, piece, self._squares))
            piece, k = b.let(ex.mul(piece, *own) if own else piece), self._k(turn)
            if tile.pointer.type.dtype is DType.i8:
                piece = self._rounded(piece, k)
            narrowed = ex.convert(piece, tile.pointer.type.dtype)
            b.store(tile.pointer, tile.position(self._row, k), narrowed, ex.less(k, tile.depth))

    def factors(self, row: Index, block: Index) -> tuple[Expr, Expr]:
        """A block's scale, and the sum of its bytes."""
        at = self._factors.position((block, row, 0))
        pair = self._frame.b.let(ex.load(self._factors.pointer, at, 2), "factors")
        return join([(pair, 0)]), join([(pair, 1)])

    def measure(self) -> None:
        """After the last `store`. A barrier must come between this and `write`."""
        if self._op.epsilon is not None:
            total = self._team.reduce_by("add", ex.reduce_lanes("add", self._squares))
            mean = ex.add(ex.apply("div", total, float(self._depth)), self._op.epsilon)
            with self._frame.b.if_(ex.less(self._member, 1)):
                norm = ex.apply("div", 1, ex.apply("sqrt", mean))
                self._frame.b.write(self._norms, [self._row], norm)

    def write(self, left: Index, columns: int, total: Callable[[Index, Index], Expr]) -> None:
        """Takes `total(row, column)`, for so many columns from `left` on, through the epilogue."""
        frame, b, op = self._frame, self._frame.b, self._op
        parts = 2 if op.gate else 1
        width, first = columns // parts, left // parts

        def write(position: Index) -> None:
            row, column = position // width, position % width
            places = (
                (self._top + row, ix.product(self._outer)),
                (first + column, frame.result.shape[-1]),
            )
            with b.if_(ex.both(*[ex.less(*pair) for pair in places])):
                sums = [total(row, column * parts + part) for part in range(parts)]
                if op.epsilon is not None:
                    sums = [ex.mul(each, self._norms.load(row)) for each in sums]
                result = b.let(sums[0])
                if op.gate:
                    opened = ex.apply(op.gate, result)
                    result = ex.mul(
                        ex.mul(result, opened) if op.gate == "sigmoid" else opened, sums[1]
                    )
                at, across = (bounded(b, index, "result", size) for index, size in places)
                frame.write((*ix.unravel(at, self._outer), across), result)

        everyone = Team(b, self._thread, self._threads, frame.target.wave_size, self._threads)
        everyone.share_out(self.tile.lines * width, write)

    def _k(self, turn: Index) -> Index:
        return (turn * self._team.size + self._member) * PIECE

    def _read(self, value: Value, first: Index, turn: Index) -> Expr:
        start, in_tile = first + self._k(turn), ex.less(self._k(turn), self.tile.depth)

        def element(k: Index) -> Expr:
            # Where no piece can straddle the end, one test serves all of its lanes.
            inside = ex.less(k if self._depth % PIECE else start, self._depth)
            return self._frame.read_or(value, (*self._at, k), ex.both(in_tile, inside), 0)

        return self._frame.b.let(ex.convert(Lanes(self._frame.b, PIECE, start).map(element), F32))

    def _rounded(self, piece: Expr, k: Index) -> Expr:
        """The bytes of a piece. Stores its block's factors, which keep a NaN or an infinity."""
        b, dot = self._frame.b, DOTS[byte_dot_of(self._frame.target) or ""]
        own = ex.apply("max", ex.reduce_lanes("max", ex.apply("abs", piece)), _SMALLEST)
        largest = self._sharers.reduce_by("max", own)
        shifted = ex.fma(piece, ex.apply("div", 127, largest), _ROUNDER)
        rounded = b.let(ex.convert(ex.reinterpret(shifted, Type(I32, PIECE)), DType.i8), "bytes")
        words, total = ex.reinterpret(rounded, Type(I32, PIECE // 4)), ex.as_expr(0, I32)
        for word in range(PIECE // 4):
            total = dot(join([(words, word)]), ex.as_expr(0x01010101, I32), total)
        pair = ex.mul(largest, 1 / 127), ex.convert(self._sharers.reduce_by("add", total), F32)
        is_first = ex.both(ex.less(self._sharers.member, 1), ex.less(k, self.tile.depth))
        at = self._factors.position((k // self.block, self._row, 0))
        b.store(self._factors.pointer, at, vector(pair), is_first)
        return rounded
