"""How tiles get at a product's operands. Depths and offsets count the words of `dots`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from treadle.frozen import frozen
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.cpu.dots import Dot


@frozen
class RowBlock:
    """Rows that a tile can read: row `r` of the product starts at `pointer + offset(r)`."""

    pointer: Expr
    offset: Callable[[Index], Index]
    #: From a row's start to each of its contiguous segments.
    segment_offsets: tuple[Index, ...] = (0,)
    #: Where the rows after these begin, if they lie back to back.
    following: Expr | None = None


class Rows(Protocol):
    """The left operand. Each row is `segments` contiguous pieces of `depth` words."""

    segments: int
    depth: Index
    #: Whether `block` copies the rows, so that a task should make good use of them.
    is_staged: bool

    def most_rows(self, budget: int, step_depth: int) -> Index:
        """How many rows to take at once, given the elements of cache that they may fill."""

    def block(self, batch: Index, first: Index, count: Index, capacity: Index) -> RowBlock:
        """Builds whatever makes these rows readable. `count` is at most `capacity`."""


@frozen
class Wanted:
    """A stretch of memory, which has so many words for each row of a product."""

    start: Expr
    per_row: int


@frozen
class Reading:
    dot: Dot
    left: Rows
    #: Of a right operand that each task packs for itself: whether it lies side by side along k.
    is_transposed: bool
    #: With more than one, its k runs through that many segments of the left operand in turn, as it
    #: runs through a filter's taps for each channel. A step of the sum then takes from them all.
    interleaved: int = 1
    #: Whether the results lie side by side down each column, as a row-major image's pixels do.
    writes_planes: bool = False
    #: Where the weights stay in the cache: memory that the caller will want after these rows.
    wanted: tuple[Wanted, ...] = ()


class SomeRows:
    """The rows of one matrix, from `first` on."""

    def __init__(self, rows: Rows, batch: Index, first: Index) -> None:
        self._rows, self._batch, self._first = rows, batch, first
        self.segments, self.depth, self.is_staged = rows.segments, rows.depth, rows.is_staged

    def most_rows(self, budget: int, step_depth: int) -> Index:
        return self._rows.most_rows(budget, step_depth)

    def block(self, batch: Index, first: Index, count: Index, capacity: Index) -> RowBlock:
        block = self._rows.block(self._batch, self._first + first, count, capacity)
        return replace(block, offset=lambda row: block.offset(self._first + row), following=None)
