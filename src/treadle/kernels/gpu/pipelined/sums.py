"""A workgroup's sums in registers: the two ways to add to them, and their way out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from treadle.ir import expr as ex
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Const, Expr, Type, Var
from treadle.kernels.gpu.gemm.staging import bounded, is_multiple
from treadle.kernels.gpu.pipelined.tiles import PIECE, ROW, Tile, lane_and_wave
from treadle.loops.vectorize import Lanes
from treadle.targets import ptx

#: A workgroup has this many threads for each row of its sums.
THREADS_PER_ROW = 2


class Sums(ABC):
    """Four lanes share a row. Each holds two neighbours of every 8 columns, in rows 8 apart."""

    #: Of this thread's first sum.
    row: Index
    column: Index

    def __init__(self, b: Builder, shape: tuple[int, int], thread: Index) -> None:
        self.b, self.shape, self.thread = b, shape, thread
        self.lane, self.wave = lane_and_wave(b, thread, shape[0] * THREADS_PER_ROW)
        #: By the row and the column of their first lanes, after this thread's own.
        self.vectors: dict[tuple[int, int], Var] = {}

    @abstractmethod
    def accumulate(self, left: Tile, right: Tile) -> None:
        """Adds the product of two tiles, or starts to."""

    @abstractmethod
    def wait(self, most: int) -> None:
        """Until at most so many products still read their tiles."""

    def pairs(self) -> Iterator[tuple[int, int, Expr]]:
        """Each two neighbours, with their row and column after this thread's own."""
        for (row, column), vector in self.vectors.items():
            for lane in range(0, vector.type.lanes, 2):
                pair = ex.shuffle(vector, vector, (lane, lane + 1))
                yield row + lane % 4 * 4, column + lane // 4 * 8, pair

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

    def _zeros(self, lanes: int) -> Var:
        return self.b.variable(Const(Type(DType.f32, lanes), 0), "sums")


def drained_elements(rows: int, columns: int) -> int:
    return rows * (columns + PIECE)


class WaveSums(Sums):
    """By `mma`, from registers. `across` waves lie side by side, and each has its own columns."""

    def __init__(self, b: Builder, shape: tuple[int, int], thread: Index, across: int) -> None:
        super().__init__(b, shape, thread)
        self._height, self._width = 16 * across, shape[1] // across
        self._top, self._left = self.wave // across * self._height, self.wave % across * self._width
        self.row, self.column = self._top + self.lane // 4, self._left + self.lane % 4 * 2
        for row in range(0, self._height, 16):
            for column in range(0, self._width, 8):
                self.vectors[row, column] = self._zeros(4)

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

    def wait(self, most: int) -> None:
        """None is ever under way."""


class GroupSums(Sums):
    """By `wgmma`, with which four waves multiply 64 rows straight from shared memory."""

    def __init__(self, b: Builder, shape: tuple[int, int], thread: Index) -> None:
        super().__init__(b, shape, thread)
        self.row, self.column = self.wave * 16 + self.lane // 4, self.lane % 4 * 2
        self._sums = self.vectors[0, 0] = self._zeros(shape[1] // 2)

    def accumulate(self, left: Tile, right: Tile) -> None:
        orders = (int(not tile.along_depth) for tile in (left, right))
        name = ptx.name_of("multiply", left.pointer.type.dtype, *orders)
        self._update(name, left.from_line(self.wave // 4 * 64).pointer, right.pointer)

    def wait(self, most: int) -> None:
        self._update(ptx.name_of("await_products", most))

    def _update(self, name: str, *tiles: Expr) -> None:
        self.b.assign(self._sums, self.b.call_for(self._sums.type, name, self._sums, *tiles))
