"""Softmax and normalization. A row goes through the prologue once, into scratch memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels.frame import Frame
from treadle.kernels.generic import TASK_ELEMENTS
from treadle.kernels.sums import reduce_in_lanes
from treadle.schedule.vectorize import vector_for


class _Row:
    def __init__(self, frame: Frame, at: Shape) -> None:
        self._frame, self._at, self._length = frame, at, frame.result.shape[-1]
        self._kept = frame.scratch("row", [self._length])
        is_short = isinstance(self._length, int) and 1 < self._length < frame.lanes
        self._lanes = ix.evaluate(self._length, {}) if is_short else frame.lanes
        self.kept = self._kept.load

    def keep(self, position: Index, element: Expr) -> Expr:
        element = self._frame.b.let(element)
        self._frame.b.write(self._kept, [position], element)
        return element

    def fetch(self, position: Index) -> Expr:
        (x,) = self._frame.node.inputs
        return self.keep(position, self._frame.read(x, (*self._at, position)))

    def reduce(self, operation: str, term: Callable[[Index], Expr]) -> Expr:
        b, shape = self._frame.b, (self._length,)
        return reduce_in_lanes(b, operation, DType.f32, shape, self._lanes, lambda at: term(*at))

    def mean(self, term: Callable[[Index], Expr]) -> Expr:
        count = ex.convert(ex.as_expr(self._length), DType.f32)
        return self._frame.b.let(ex.apply("div", self.reduce("add", term), count), "mean")

    def write(self, element: Callable[[Index], Expr]) -> None:
        frame, at = self._frame, self._at
        vector_for(frame.b, self._length, self._lanes, lambda i: frame.write((*at, i), element(i)))


def softmax(frame: Frame) -> None:
    function = "exp_flush" if frame.machine.math == "fast" else "exp"
    with _each_row(frame) as row:
        largest = row.reduce("max", row.fetch)
        total = row.reduce(
            "add", lambda i: row.keep(i, ex.apply(function, ex.sub(row.kept(i), largest)))
        )
        scale = frame.b.let(ex.apply("div", 1, total), "scale")
        row.write(lambda i: ex.mul(row.kept(i), scale))


def normalize(frame: Frame) -> None:
    """Two passes, because the mean of squares less the square of the mean can lose every digit."""
    b, op = frame.b, frame.node.op
    assert isinstance(op, g.Normalize)
    with _each_row(frame) as row:
        centre = row.mean(row.fetch) if op.centered else None

        def deviation(i: Index) -> Expr:
            return ex.sub(row.kept(i), centre) if centre else row.kept(i)

        def square(i: Index) -> Expr:
            element = b.let(deviation(i) if centre else row.fetch(i))
            return ex.mul(element, element)

        spread = ex.apply("sqrt", ex.add(row.mean(square), op.epsilon))
        scale = b.let(ex.apply("div", 1, spread), "scale")
        row.write(lambda i: ex.mul(deviation(i), scale))


@contextmanager
def _each_row(frame: Frame) -> Iterator[_Row]:
    *outer, length = frame.result.shape
    rows, per_task = ix.product(outer), ix.maximum(TASK_ELEMENTS // ix.maximum(length, 1), 1)
    first = frame.split_into(ix.ceildiv(rows, per_task)) * per_task
    with frame.b.loop("row", ix.minimum(first + per_task, rows), first) as row:
        yield _Row(frame, ix.unravel(row, outer))
