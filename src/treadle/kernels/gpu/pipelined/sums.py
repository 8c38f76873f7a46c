"""A workgroup's sums in registers: how `mma` adds to them, and their way out."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from treadle.ir import expr as ex
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Const, Expr, Type
from treadle.kernels.gpu.gemm.staging import bounded, is_multiple
from treadle.kernels.gpu.pipelined.tiles import PIECE, ROW, Tile, lane_and_wave
from treadle.loops.vectorize import Lanes

#: A workgroup has this many threads for each row of its sums.
THREADS_PER_ROW = 2


class Sums:
    """Four lanes share a row. Each holds two neighbours of every 8 columns, in rows 8 apart."""

    def __init__(self, b: Builder, shape: tuple[int, int], thread: Index, across: int) -> None:
        """`across` waves lie side by side, and each has its own columns."""
        self.b, self.shape, self.thread = b, shape, thread
        self.lane, wave = lane_and_wave(b, thread, shape[0] * THREADS_PER_ROW)
        self._height, self._width = 16 * across, shape[1] // across
        self._top, self._left = wave // across * self._height, wave % across * self._width
        #: Of this thread's first sum.
        self.row, self.column = self._top + self.lane // 4, self._left + self.lane % 4 * 2
        #: By the row and the column of their first lanes, after this thread's own.
        self.vectors = {
            (row, column): b.variable(Const(Type(DType.f32, 4), 0), "sums")
            for row in range(0, self._height, 16)
            for column in range(0, self._width, 8)
        }

    def accumulate(self, left: Tile, right: Tile) -> None:
        for k in range(0, ROW, 16):
            self.multiply(self.fragments(left, k), right, k)

    def fragments(self, left: Tile, k: int) -> list[Expr]:
        rows = range(0, self._height, 16)
        return [left.fragment(self.b, self._top + row, k, self.lane) for row in rows]

    def multiply(self, lefts: list[Expr], right: Tile, k: int) -> None:
        """Adds 16 of the depth."""
        b, instruction = self.b, f"mma_m16n8k16_{right.pointer.type.dtype}"
        for column in range(0, self._width, 16):
            both = right.fragment(b, self._left + column, k, self.lane)
            for skip, lanes in ((0, (0, 1, 4, 5)), (8, (2, 3, 6, 7))):
                factor = b.let(ex.shuffle(both, both, lanes))
                for number, left in enumerate(lefts):
                    sums = self.vectors[16 * number, column + skip]
                    b.assign(sums, b.matrix_multiply(instruction, left, factor, sums))

    def pairs(self) -> Iterator[tuple[int, int, Expr]]:
        """Each two neighbours, with their row and column after this thread's own."""
        for (row, column), vector in self.vectors.items():
            yield row, column, ex.shuffle(vector, vector, (0, 1))
            yield row + 8, column, ex.shuffle(vector, vector, (2, 3))

    def drain(
        self,
        shared: Expr,
        width: int,
        limits: tuple[Index, Index],
        write: Callable[[Index, Index, Expr], None],
    ) -> None:
        """Passes the sums to `write(row, column, value)`, within `limits`, in vectors of `width`.

        They go through `drained_elements` of shared memory, and are rounded to its dtype. That
        coalesces the stores, and needs only one copy of the epilogue's code.
        """
        b, (rows, columns) = self.b, self.shape
        stride, per_row, threads = columns + PIECE, columns // width, rows * THREADS_PER_ROW
        assert is_multiple(limits[1], width)
        b.barrier()
        for row, column, pair in self.pairs():
            place = (self.row + row) * stride + self.column + column
            b.store(shared, place, ex.convert(pair, shared.type.dtype))
        b.barrier()
        with b.loop("turn", rows * per_row // threads) as turn:
            vector = turn * threads + self.thread
            down = bounded(b, vector // per_row, "row", rows)
            across = bounded(b, vector % per_row, "column", per_row) * width
            with b.if_(ex.both(ex.less(down, limits[0]), ex.less(across, limits[1]))):
                totals = b.let(ex.load(shared, down * stride + across, width))
                if width == 1:
                    write(down, across, totals)
                else:
                    Lanes(b, width, across).run(lambda at, total: write(down, at, total), totals)


def drained_elements(rows: int, columns: int) -> int:
    return rows * (columns + PIECE)
