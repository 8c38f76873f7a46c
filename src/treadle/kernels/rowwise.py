"""Softmax and normalization in vectors. A row goes through the prologue once, into scratch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treadle.frozen import frozen
from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels.frame import Frame
from treadle.kernels.nests import TASK_ELEMENTS
from treadle.kernels.sums import reduce_in_lanes
from treadle.loops.vectorize import vector_for


@frozen
class Row:
    """A row in scratch memory, which is reduced in vectors of `lanes`."""

    frame: Frame
    kept: Buffer
    lanes: int

    def keep(self, position: Index, element: Expr) -> Expr:
        element = self.frame.b.let(element)
        self.frame.b.write(self.kept, [position], element)
        return element

    def reduce(self, operation: str, term: Callable[[Index], Expr]) -> Expr:
        b, shape = self.frame.b, self.kept.shape
        return reduce_in_lanes(b, operation, DType.f32, shape, self.lanes, lambda at: term(*at))

    def mean(self, term: Callable[[Index], Expr]) -> Expr:
        count = ex.convert(ex.as_expr(self.kept.shape[0]), DType.f32)
        return self.frame.b.let(ex.apply("div", self.reduce("add", term), count), "mean")

    def fill(self, score: Callable[[Index], Expr]) -> Expr:
        """Keeps the scores, and gives the largest."""
        return self.reduce("max", lambda i: self.keep(i, score(i)))

    def exponentiate(self, largest: Expr, function: str) -> Expr:
        """Replaces each score with exp(score - largest), and gives the sum of those."""

        def weight(i: Index) -> Expr:
            return self.keep(i, ex.apply(function, ex.sub(self.kept.load(i), largest)))

        return self.reduce("add", weight)


def softmax(frame: Frame, lanes: int, kind: type[Row] = Row) -> None:
    (x,), function = frame.node.inputs, "exp_flush" if frame.machine.math == "fast" else "exp"
    with each_row(frame, x.shape) as (at, kept):
        row = kind(frame, kept, lanes)
        total = row.exponentiate(row.fill(lambda i: frame.read(x, (*at, i))), function)
        _write_row(frame, at, lanes, kept.load, total)


def normalize(frame: Frame, lanes: int, sum_lanes: int) -> None:
    """Two passes, because the mean of squares less the square of the mean can lose every digit."""
    op, (x,) = frame.node.op, frame.node.inputs
    assert isinstance(op, g.Normalize)
    with each_row(frame, x.shape) as (at, kept):
        row = Row(frame, kept, sum_lanes)

        def fetch(i: Index) -> Expr:
            return row.keep(i, frame.read(x, (*at, i)))

        centre = row.mean(fetch) if op.centered else None

        def deviation(i: Index) -> Expr:
            return ex.sub(kept.load(i), centre) if centre else kept.load(i)

        def square(i: Index) -> Expr:
            element = frame.b.let(deviation(i) if centre else fetch(i))
            return ex.mul(element, element)

        spread = ex.apply("sqrt", ex.add(row.mean(square), op.epsilon))
        _write_row(frame, at, lanes, deviation, spread)


@contextmanager
def each_row(frame: Frame, shape: Shape) -> Iterator[tuple[Shape, Buffer]]:
    *outer, length = shape
    rows, per_task = ix.product(outer), ix.maximum(TASK_ELEMENTS // ix.maximum(length, 1), 1)
    first = frame.split_into(ix.ceildiv(rows, per_task)) * per_task
    with frame.b.loop("row", ix.minimum(first + per_task, rows), first) as row:
        yield ix.unravel(row, outer), frame.scratch("row", [length])


def _write_row(
    frame: Frame, at: Shape, lanes: int, element: Callable[[Index], Expr], divisor: Expr
) -> None:
    length, scale = frame.result.shape[-1], frame.b.let(ex.apply("div", 1, divisor), "scale")
    vector_for(frame.b, length, lanes, lambda i: frame.write((*at, i), ex.mul(element(i), scale)))
