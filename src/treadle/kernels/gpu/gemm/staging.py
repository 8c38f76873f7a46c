"""Moves a tile of an operand from global memory, through registers, into shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.builder import Builder
from treadle.ir.index import Index
from treadle.ir.nodes import Const, Expr
from treadle.kernels.product import Operand
from treadle.loops.vectorize import Lanes


@frozen
class SharedTile:
    """It is contiguous along the same axis as its source, so nothing is ever transposed."""

    pointer: Expr
    offset: Index
    lines: int
    depth: int
    along_depth: bool
    padding: int
    #: The contiguous runs from one padding to the next.
    pad_every: int = 1

    def position(self, line: Index, k: Index) -> Index:
        run, length, along = (line, self.depth, k) if self.along_depth else (k, self.lines, line)
        return self.offset + run * length + run // self.pad_every * self.padding + along


def bounded(b: Builder, index: Index, name: str, count: Index) -> Index:
    """Names an index in `range(count)`, so that what is made from it stays simple."""
    if count == 1 or isinstance(index, int):
        return 0 if count == 1 else index
    return b.symbol(index, name, 0, count - 1)


class Stager:
    """One thread's share of the copy. Neighbouring threads take neighbouring vectors."""

    def __init__(
        self,
        b: Builder,
        operand: Operand,
        tile: tuple[int, int],
        width: int,
        thread: Index,
        threads: int,
    ) -> None:
        """`tile` is the lines and the depth that are copied at a time."""
        self._b, self._operand, self._width = b, operand, width
        runs, length = tile if operand.along_depth else tile[::-1]
        per_run = length // width
        self._length = length
        self._vectors: list[tuple[Index, Index, Expr | None]] = []
        named: dict[Index, Index] = {}

        def name(index: Index, count: int) -> Index:
            if index not in named:
                named[index] = bounded(b, index, "place", count)
            return named[index]

        for first in range(0, runs * per_run, threads):
            skipped, rest = divmod(first, per_run)
            run = skipped + name((thread + rest) // per_run, (threads - 1 + rest) // per_run + 1)
            along = name((thread + rest) % per_run, per_run) * width
            line, k = (run, along) if operand.along_depth else (along, run)
            self._vectors.append((line, k, ex.less(run, runs)))

    def fetch(
        self, batch: Index, first: tuple[Index, Index], limits: Sequence[Index]
    ) -> list[Expr]:
        """Loads the tile that starts at (line, k) of a matrix with `limits` lines and depth."""
        load = partial(load_vector, self._b, self._operand, self._width)
        return [
            load((batch, first[0] + line, first[1] + k), limits, exists)
            for line, k, exists in self._vectors
        ]

    def fetch_split(
        self, batch: Index, first: tuple[Index, Index], limits: Sequence[Index]
    ) -> list[Expr]:
        """Like `fetch`, but only a tile at the edge is loaded lane by lane."""
        b, axis = self._b, int(self._operand.along_depth)
        if is_multiple(limits[axis], self._width):
            return self.fetch(batch, first, limits)
        end = first[axis] + self._length
        with b.capture() as statements:
            whole = self.fetch(batch, first, (limits[0], end) if axis else (end, limits[1]))
        vectors = [b.variable(Const(each.type, 0), "fetched") for each in whole]
        with b.if_(ex.apply("le", end, limits[axis])):
            b.add(*statements)
            for vector, value in zip(vectors, whole, strict=True):
                b.assign(vector, value)
        with b.else_():
            for vector, value in zip(vectors, self.fetch(batch, first, limits), strict=True):
                b.assign(vector, value)
        return list(vectors)

    def store(self, tile: SharedTile, vectors: Sequence[Expr]) -> None:
        for (line, k, exists), vector in zip(self._vectors, vectors, strict=True):
            if decode := self._operand.decode:
                vector = decode(vector, line, k)
            narrowed = ex.convert(vector, tile.pointer.type.dtype)
            self._b.store(tile.pointer, tile.position(line, k), narrowed, exists)


def load_vector(
    b: Builder,
    operand: Operand,
    width: int,
    at: tuple[Index, Index, Index],
    limits: Sequence[Index],
    exists: Expr | None = None,
) -> Expr:
    """Neighbours in memory from (batch, line, k) on. Past `limits` lines or depth they are 0."""
    (batch, *start), axis = at, int(operand.along_depth)

    def element(position: Index) -> Expr:
        place = [start[0], position] if axis else [position, start[1]]
        # Where no vector can straddle the edge, one test serves all of its lanes.
        tested = start if is_multiple(limits[axis], width) else place
        inside = [] if operand.is_padded else map(ex.less, tested, limits)
        return operand.read(batch, place[0], place[1], ex.both(exists, *inside))

    return b.let(element(start[axis])) if width == 1 else Lanes(b, width, start[axis]).map(element)


def is_multiple(size: Index, width: int) -> bool:
    return all(factor % width == 0 for _, factor in ix.terms_of(size))
