"""A matrix product as `gemm` takes it. Depths and offsets count the words of `dots`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from treadle.graph.nodes import Value
from treadle.ir.dtypes import Array
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels.cpu.dots import Dot


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class ConstantColumns:
    """A right operand that is packed while compiling. Batch `n` uses matrix `n % matrices`."""

    value: Value
    matrices: int
    #: Views the constant as [matrices, ..., k, columns]. A word never spans two of the middle axes.
    arrange: Callable[[Array], Array]


@dataclass(frozen=True)
class VariableColumns:
    """A right operand that each task packs for itself."""

    value: Value
    #: The index in `value` of (batch, k, column).
    indices: Callable[[Index, Index, Index], Shape]
    is_transposed: bool
    #: With more than one, k runs through that many segments of the left operand in turn, as it
    #: runs through a filter's taps for each channel. A step of the sum then takes from them all.
    interleaved: int = 1


@dataclass(frozen=True)
class Product:
    dot: Dot
    batch: Index
    rows: Index
    columns: Index
    left: Rows
    right: ConstantColumns | VariableColumns
    #: The index in the node's result of (batch, row, column).
    place: Callable[[Index, Index, Index], Shape]

    def some_rows(self, batch: Index, first: Index, count: Index) -> Product:
        def place(_: Index, row: Index, column: Index) -> Shape:
            return self.place(batch, first + row, column)

        left = _SomeRows(self.left, batch, first)
        return replace(self, batch=1, rows=count, left=left, place=place)


class _SomeRows:
    def __init__(self, rows: Rows, batch: Index, first: Index) -> None:
        self._rows, self._batch, self._first = rows, batch, first
        self.segments, self.depth, self.is_staged = rows.segments, rows.depth, rows.is_staged

    def most_rows(self, budget: int, step_depth: int) -> Index:
        return self._rows.most_rows(budget, step_depth)

    def block(self, batch: Index, first: Index, count: Index, capacity: Index) -> RowBlock:
        block = self._rows.block(self._batch, self._first + first, count, capacity)
        return replace(block, offset=lambda row: block.offset(self._first + row))
