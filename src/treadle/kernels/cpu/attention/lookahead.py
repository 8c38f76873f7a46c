"""Prefetches matrices whose rows are a few lines long and far apart, such as one head's keys.

No processor foresees those rows, and a long burst of prefetches waits as long as loads would. So a
few rows are asked for before each tile.
"""

from __future__ import annotations

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.index import Index
from treadle.kernels.frame import Frame

#: The processor follows a longer row by itself.
_MOST_LINES = 8
_MOST_ROWS_IN_STEP = 16


class Lookahead:
    def __init__(self, frame: Frame, matrix: Buffer | None, rows_per_step: Index) -> None:
        """The rows need not exist."""
        self._frame, self._matrix = frame, matrix
        if matrix:
            self._per_step = frame.b.symbol(
                ix.minimum(rows_per_step, _MOST_ROWS_IN_STEP), "rows", 1
            )
            self._next = frame.b.variable(matrix.pointer, "ahead")
            self._left = frame.b.variable(ex.as_expr(matrix.shape[0]), "left")

    def step(self) -> None:
        if self._matrix is None:
            return
        b, length = self._frame.b, self._matrix.shape[1]
        line = self._frame.target.line_bytes // self._next.type.dtype.size
        lines = (
            min(-(-length // line), _MOST_LINES) if isinstance(length, int) else _MOST_LINES // 2
        )
        with b.if_(ex.apply("lt", 0, self._left)):
            rows = b.symbol(
                ex.apply("min", self._left, self._per_step), "rows", 1, _MOST_ROWS_IN_STEP
            )
            b.assign(self._left, ex.sub(self._left, rows))
            with b.loop("row", rows):
                for n in range(lines):
                    # Into the first level, because a prefetch for the second is sometimes dropped.
                    b.prefetch(self._next, n * line, level=1)
                b.assign(self._next, ex.address(self._next, self._matrix.strides[0]))
