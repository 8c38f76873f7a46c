"""Prefetches matrices whose rows are a few lines long and far apart, such as one head's keys.

No processor foresees those rows, and some drop most prefetches of a burst. So each call of a tile
goes down one column of lines, a line for each step of its sum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr
from treadle.kernels.frame import Frame

#: The length of a matrix's rows, and where the element at a row and a column lies, if anywhere.
Matrix: TypeAlias = tuple[Index, Callable[[Index, Index], tuple[Expr, Index] | None]]


class Lookahead:
    def __init__(self, frame: Frame, matrices: Sequence[Matrix], calls: Index) -> None:
        """The last of about so many `calls` do the work, lest the cache lose it again."""
        self._b = b = frame.b
        row, column = Symbol("row"), Symbol("column")
        found = []
        for length, locate in matrices:
            place = locate(row, column)
            if place and (stride := ix.stride_of(place[1], row)) is not None:
                size = place[0].type.dtype.size
                per_line = frame.target.line_bytes // size
                found.append((*place, stride * size, per_line, ix.ceildiv(length, per_line)))
        self._columns = ix.total(lines for *_, lines in found)
        #: An address and a step for each column, and then ones that stay in the cache.
        self._table = table = frame.scratch("columns", [self._columns + 1, 2], DType.i64)
        done: Index = 0
        for pointer, offset, step, per_line, lines in found:
            with b.loop("line", lines) as line:
                start = ex.address(
                    pointer, ix.substitute(offset, {row: 0, column: line * per_line})
                )
                b.write(table, [done + line, 0], ex.reinterpret(start, ir.I64))
                b.write(table, [done + line, 1], ix.substitute(step, {column: line * per_line}))
            done += lines
        b.write(table, [done, 0], ex.reinterpret(table.pointer, ir.I64))
        b.write(table, [done, 1], 0)
        self._next = b.variable(ex.as_expr(ix.minimum(self._columns - calls, 0)), "column")

    def take(self) -> tuple[Expr, Expr]:
        """The pointer and the step of a tile's stream."""
        is_early = ex.apply("lt", self._next, 0)
        column = self._b.symbol(
            ex.select(is_early, ex.as_expr(self._columns), self._next), "column"
        )
        self._b.assign(self._next, ex.apply("min", ex.add(self._next, 1), self._columns))
        start, step = (self._table.load(column, n) for n in (0, 1))
        return ex.reinterpret(start, ir.pointer_to(DType.u8)), step
