"""A workgroup's sums in registers: how each vendor's waves add to them, and their way out."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from treadle.ir import expr as ex
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Const, Expr, Type, Var
from treadle.kernels.gpu.gemm.staging import bounded, is_multiple
from treadle.kernels.gpu.pipelined.tiles import PIECE, ROW, Tile
from treadle.loops.vectorize import Lanes
from treadle.targets.matrix import MatrixInstruction

#: A workgroup has this many threads for each row of its sums.
THREADS_PER_ROW = 2


class Sums(ABC):
    #: Of this thread's first sum.
    row: Index
    column: Index
    #: By the row and the column of their first lanes, after this thread's own.
    vectors: dict[tuple[int, int], Var]

    def __init__(
        self, b: Builder, shape: tuple[int, int], thread: Index, lanes: int, across: int
    ) -> None:
        """`across` waves of so many lanes lie side by side, and each has its own columns."""
        self.b, self.shape, self.thread = b, shape, thread
        self.lane = bounded(b, thread % lanes, "lane", lanes)
        wave = bounded(b, thread // lanes, "wave", shape[0] * THREADS_PER_ROW // lanes)
        self._height, self._width = lanes // THREADS_PER_ROW * across, shape[1] // across
        self._top, self._left = wave // across * self._height, wave % across * self._width

    @abstractmethod
    def accumulate(self, left: Tile, right: Tile, refill: Callable[[], None]) -> None:
        """Adds the product of two tiles. `refill` starts the copies that run meanwhile."""

    @abstractmethod
    def pairs(self) -> Iterator[tuple[int, int, Expr]]:
        """Each two neighbours, with their row and column after this thread's own."""

    def _zeros(self, columns: int) -> dict[tuple[int, int], Var]:
        """A vector for each block of 16 rows and so many columns."""
        return {
            (row, column): self.b.variable(Const(Type(DType.f32, 4), 0), "sums")
            for row in range(0, self._height, 16)
            for column in range(0, self._width, columns)
        }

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


class WaveSums(Sums):
    """By NVIDIA's `mma`. A lane holds two neighbours of every 8 columns, in rows 8 apart."""

    def __init__(self, b: Builder, shape: tuple[int, int], thread: Index, across: int) -> None:
        super().__init__(b, shape, thread, 32, across)
        self.row, self.column = self._top + self.lane // 4, self._left + self.lane % 4 * 2
        self.vectors = self._zeros(8)

    def accumulate(self, left: Tile, right: Tile, refill: Callable[[], None]) -> None:
        refill()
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
        for (row, column), vector in self.vectors.items():
            yield row, column, ex.shuffle(vector, vector, (0, 1))
            yield row + 8, column, ex.shuffle(vector, vector, (2, 3))


class CoreSums(Sums):
    """By AMD's matrix cores, with the operands swapped, so that a lane holds four of a row.

    The order of k is free, so a lane takes a whole piece of each tile, for one or two instructions.
    """

    def __init__(
        self, b: Builder, shape: tuple[int, int], thread: Index, matrix: MatrixInstruction
    ) -> None:
        super().__init__(b, shape, thread, matrix.wave_size, across=2)
        assert matrix.shape[:2] == (16, 16)
        self._matrix, self.vectors = matrix, self._zeros(16)
        self.row, self.column = self._top + self.lane % 16, self._left + self.lane // 16 * 4

    def accumulate(self, left: Tile, right: Tile, refill: Callable[[], None]) -> None:
        b, count = self.b, self._matrix.a.elements
        # A read of shared memory would wait for the copies, so all come before them.
        rounds = [
            (
                self._pieces(left, self._top, self._height, first),
                self._pieces(right, self._left, self._width, first),
            )
            for first in range(0, ROW // PIECE, 4)
        ]
        refill()
        for (lefts, rights), skip in itertools.product(rounds, range(0, PIECE, count)):
            for (row, column), sums in self.vectors.items():
                lanes = tuple(range(skip, skip + count))
                first, second = (ex.shuffle(x, x, lanes) for x in (rights[column], lefts[row]))
                b.assign(sums, b.matrix_multiply(self._matrix.name, first, second, sums))

    def _pieces(self, tile: Tile, start: Index, lines: int, first: int) -> dict[int, Expr]:
        own, number = start + self.lane % 16, first + self.lane // 16
        return {line: tile.piece(self.b, own + line, number) for line in range(0, lines, 16)}

    def pairs(self) -> Iterator[tuple[int, int, Expr]]:
        for (row, column), vector in self.vectors.items():
            for skip in (0, 2):
                yield row, column + skip, ex.shuffle(vector, vector, (skip, skip + 1))
