"""The sums that a workgroup keeps in registers, and the two ways of adding products to them."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Const, Expr, Type, Var
from treadle.kernels.gpu.gemm.staging import SharedTile, bounded
from treadle.kernels.gpu.gemm.tiling import VECTOR_BYTES, Tiling, widest
from treadle.kernels.sums import LONGEST_CHAIN, Totals
from treadle.targets.dots import DOTS
from treadle.targets.matrix import Layout, accumulator_of

#: A vector, and one of its lanes.
Element: TypeAlias = tuple[Expr, int]
Place: TypeAlias = tuple[int, int]


class Sums(ABC):
    """One thread's part of a tile of the result."""

    #: Where this thread's elements start in the tile, and which part of the depth is its own.
    row: Index
    column: Index
    part: Index

    def __init__(self, b: Builder, tiling: Tiling, dtype: DType) -> None:
        self.b, self.tiling, self.accumulator = b, tiling, accumulator_of(dtype)
        #: Each vector of sums, with the place of each of its lanes after (row, column).
        self.places: dict[Var, list[Place]] = {}

    @abstractmethod
    def accumulate(self, left: SharedTile, right: SharedTile) -> None:
        """Adds the product of two tiles."""

    def totals(self, depth: Index, *others: Var) -> Totals:
        """For a loop that accumulates over this depth, and adds to the `others` too."""
        # In f64, no depth that fits in memory loses as much as one rounding of f32.
        terms = depth if self.accumulator is DType.f32 else 1
        return Totals(self.b, [*self.places, *others], terms, longest=self.tiling.plain_depth)

    @property
    def steps_per_block(self) -> int:
        """How many calls of `accumulate` make a block of a long sum."""
        return max(LONGEST_CHAIN // self.tiling.depth, 1)

    def scale_rows(self, totals: Totals, factor: Callable[[Index], Expr]) -> None:
        rows = sorted({row for places in self.places.values() for row, _ in places})
        factors = {row: self.b.let(factor(self.row + row)) for row in rows}
        for vector, places in self.places.items():
            totals.scale(vector, join([(factors[row], 0) for row, _ in places]))

    def store(self, pointer: Expr, start: Index, stride: int, rows: range) -> None:
        """Stores some whole bands of rows, the first of them at `start`."""
        origin, width = (
            start + self.row * stride + self.column,
            VECTOR_BYTES // self.accumulator.size,
        )
        for vector, places in self.places.items():
            if places[0][0] in rows:
                offsets = [(row - rows.start) * stride + column for row, column in places]
                for lanes in _runs(offsets, width):
                    value = join([(vector, lane) for lane in lanes])
                    self.b.store(pointer, origin + offsets[lanes[0]], value)

    def _new_vector(self, places: list[Place]) -> Var:
        vector = self.b.variable(Const(Type(self.accumulator, len(places)), 0), "sums")
        self.places[vector] = places
        return vector

    def _place_in_grid(self, number: Index) -> list[Index]:
        shape = self.tiling.local_split, *self.tiling.grid
        parts = zip(ix.unravel(number, shape), ("part", "down", "across"), shape, strict=True)
        return [bounded(self.b, *each) for each in parts]

    def _rounds(self, depth: int) -> Iterator[Index]:
        """A loop that gives where each round of this depth starts. The parts take turns."""
        split = self.tiling.local_split
        with self.b.loop("round", self.tiling.depth // (depth * split)) as number:
            yield (number * split + self.part) * depth

    def _load(
        self, tile: SharedTile, line: Index, lines: Sequence[int], k: Index, depth: int
    ) -> dict[Place, Element]:
        """The elements at `line + lines` and `k + range(depth)`, in as few loads as may be."""
        origin, block = tile.position(line, k), {}
        places = sorted(itertools.product(lines, range(depth)), key=lambda at: _offset(tile, at))
        offsets = [_offset(tile, place) for place in places]
        for run in _runs(offsets, self.tiling.vector_width):
            vector = self.b.let(ex.load(tile.pointer, origin + offsets[run[0]], len(run)))
            block.update({places[n]: (vector, lane) for lane, n in enumerate(run)})
        return block


class ThreadSums(Sums):
    """Multiply-adds. Threads' lines are interleaved, so their loads fall in different banks."""

    def __init__(
        self, b: Builder, tiling: Tiling, dtype: DType, along_depth: Sequence[bool], thread: Index
    ) -> None:
        super().__init__(b, tiling, dtype)
        self.part, down, across = self._place_in_grid(thread)
        runs = [tiling.run(side, along_depth[side]) for side in (0, 1)]
        self.row, self.column = down * runs[0], across * runs[1]
        self._rows, self._columns = (
            [n // run * run * threads + n % run for n in range(count)]
            for count, threads, run in zip(tiling.repeats, tiling.grid, runs, strict=True)
        )
        self._vectors = {
            row: self._new_vector([(row, column) for column in self._columns]) for row in self._rows
        }

    def accumulate(self, left: SharedTile, right: SharedTile) -> None:
        b, tiling = self.b, self.tiling
        if tiling.dot and tiling.depth // tiling.local_split % 4 == 0:
            self._accumulate_bytes(tiling.dot, left, right)
            return
        # A round's operands are all in registers at once, so a large tile takes short rounds.
        most = 2 if sum(tiling.repeats) * self.accumulator.size > 48 else 4
        depth = widest(tiling.depth // tiling.local_split, most)
        for first in self._rounds(depth):
            lefts = self._load(left, self.row, self._rows, first, depth)
            rights = self._load(right, self.column, self._columns, first, depth)
            for k in range(depth):
                factors = b.let(self._widen([rights[column, k] for column in self._columns]))
                for row, sums in self._vectors.items():
                    factor = self._widen([lefts[row, k]])
                    if self.accumulator.is_float:
                        b.assign(sums, ex.fma(factor, factors, sums))
                    else:
                        b.assign(sums, ex.add(ex.mul(factor, factors), sums))

    def _accumulate_bytes(self, dot: str, left: SharedTile, right: SharedTile) -> None:
        b, tiling = self.b, self.tiling
        depth = widest(tiling.depth // tiling.local_split, 4 if sum(tiling.repeats) > 12 else 16)

        def words(tile: SharedTile, line: Index, lines: list[int], k: Index) -> dict[Place, Expr]:
            block = self._load(tile, line, lines, k, depth)
            quads = itertools.product(lines, range(0, depth, 4))
            joined = {(n, k): join([block[n, k + i] for i in range(4)]) for n, k in quads}
            return {at: b.let(ex.reinterpret(x, Type(DType.i32))) for at, x in joined.items()}

        for first in self._rounds(depth):
            lefts = words(left, self.row, self._rows, first)
            rights = words(right, self.column, self._columns, first)
            for row, sums in self._vectors.items():
                totals: list[Element] = []
                for lane, column in enumerate(self._columns):
                    total = join([(sums, lane)])
                    for k in range(0, depth, 4):
                        total = DOTS[dot](lefts[row, k], rights[column, k], total)
                    totals.append((b.let(total), 0))
                b.assign(sums, join(totals))

    def _widen(self, elements: Sequence[Element]) -> Expr:
        return ex.convert(join(elements), self.accumulator)


class WaveSums(Sums):
    """A matrix instruction.

    The order of k is free so long as both operands agree. So a lane takes neighbouring k whatever
    the instruction's own order is, and one wide load serves several instructions.
    """

    def __init__(self, b: Builder, tiling: Tiling, dtype: DType, thread: Index) -> None:
        super().__init__(b, tiling, dtype)
        assert tiling.matrix
        self._matrix = matrix = tiling.matrix
        self._lane = lane = bounded(b, thread % matrix.wave_size, "lane", matrix.wave_size)
        self.part, down, across = self._place_in_grid(thread // matrix.wave_size)
        self._origin = down * matrix.shape[0], across * matrix.shape[1]
        self.row = self._origin[0] + matrix.c.coordinate("m", lane, 0)
        self.column = self._origin[1] + matrix.c.coordinate("n", lane, 0)
        self._starts = [
            range(0, tiling.tile[side], tiling.grid[side] * matrix.shape[side]) for side in (0, 1)
        ]
        own = list(zip(matrix.c.offsets("m"), matrix.c.offsets("n"), strict=True))
        self._vectors = {
            (top, left): self._new_vector([(top + row, left + column) for row, column in own])
            for top, left in itertools.product(*self._starts)
        }

    def accumulate(self, left: SharedTile, right: SharedTile) -> None:
        b, tiling, matrix = self.b, self.tiling, self._matrix
        # Across a tile that runs along its lines, lanes more than 4 deep apart share banks.
        most = tiling.vector_width
        most = most if left.along_depth and right.along_depth else min(most, 4)
        per_load = max(most // len(set(matrix.a.offsets("k"))), 1)
        count = widest(tiling.depth // tiling.local_split // matrix.shape[2], per_load)
        for first in self._rounds(count * matrix.shape[2]):
            lefts = self._fragments(0, matrix.a, left, first, count)
            rights = self._fragments(1, matrix.b, right, first, count)
            for n in range(count):
                for (row, column), sums in self._vectors.items():
                    operands = lefts[row, n], rights[column, n], sums
                    b.assign(sums, b.matrix_multiply(matrix.name, *operands))

    def _fragments(
        self, side: int, layout: Layout, tile: SharedTile, first: Index, count: int
    ) -> dict[Place, Expr]:
        """An operand of `count` successive instructions, by its first line and its number."""
        axis, own_k = "mn"[side], sorted(set(layout.offsets("k")))
        own = list(zip(layout.offsets(axis), map(own_k.index, layout.offsets("k")), strict=True))
        depth, starts = count * len(own_k), self._starts[side]
        block = self._load(
            tile,
            self._origin[side] + layout.coordinate(axis, self._lane, 0),
            sorted({start + line for start in starts for line, _ in own}),
            first + layout.depth_group(self._lane) * depth,
            depth,
        )
        return {
            (start, n): self.b.let(join([block[start + i, n * len(own_k) + k] for i, k in own]))
            for start in starts
            for n in range(count)
        }


def new_sums(
    b: Builder, tiling: Tiling, dtype: DType, along_depth: Sequence[bool], thread: Index
) -> Sums:
    """A tile of zeros."""
    if tiling.matrix:
        return WaveSums(b, tiling, dtype, thread)
    return ThreadSums(b, tiling, dtype, along_depth, thread)


def _offset(tile: SharedTile, place: Place) -> int:
    return ix.evaluate(tile.position(*place) - tile.offset, {})


def _runs(offsets: Sequence[int], width: int) -> Iterator[range]:
    """The positions of `offsets`, in groups of up to `width` whose offsets are consecutive."""
    start = 0
    for end in range(1, len(offsets) + 1):
        if end == len(offsets) or end - start == width or offsets[end] != offsets[end - 1] + 1:
            yield range(start, end)
            start = end


def join(elements: Sequence[Element]) -> Expr:
    """The vector of these elements. On a GPU this mostly just renames registers."""
    source, lanes = elements[0][0], tuple(lane for _, lane in elements)
    if all(vector is source for vector, _ in elements):
        is_whole = lanes == tuple(range(source.type.lanes))
        return source if is_whole else ex.shuffle(source, source, lanes)
    half = -(-len(elements) // 2)
    second = [*elements[half:], elements[-1]][:half]
    return ex.shuffle(join(elements[:half]), join(second), tuple(range(len(elements))))
