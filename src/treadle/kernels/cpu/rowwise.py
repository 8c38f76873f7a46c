"""Softmax and normalization. A row goes through the prologue once, into the first-level cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels.frame import Frame
from treadle.kernels.generic import TASK_ELEMENTS
from treadle.kernels.sums import reduce_in_lanes
from treadle.schedule.vectorize import Lanes, accumulator, vector_for, vector_loop


def softmax(frame: Frame) -> None:
    (x,) = frame.node.inputs
    with _each_row(frame) as (at, row):
        function = "exp_flush" if frame.machine.math == "fast" else "exp"
        largest = fill_scores(frame, row, lambda i: frame.read(x, (*at, i)))
        total = exponentiate(frame, row, largest, function)
        scale = frame.b.let(ex.apply("div", 1, total), "scale")
        _write_row(frame, at, lambda i: ex.mul(row.load(i), scale))


def normalize(frame: Frame) -> None:
    """Two passes, because the mean of squares less the square of the mean can lose every digit."""
    b, op, (x,) = frame.b, frame.node.op, frame.node.inputs
    assert isinstance(op, g.Normalize)
    length = x.shape[-1]
    # Two registers to a vector are two chains of sums, which hide each other's latency.
    lanes = frame.lanes * (2 if length % (2 * frame.lanes) == 0 else 1)

    def mean(term: Callable[[Index], Expr]) -> Expr:
        count = ex.convert(ex.as_expr(length), DType.f32)
        return b.let(ex.apply("div", _sum(frame, length, lanes, term), count), "mean")

    def square(element: Expr) -> Expr:
        element = b.let(element)
        return ex.mul(element, element)

    with _each_row(frame) as (at, row):

        def fetch(i: Index) -> Expr:
            return _keep(frame, row, i, frame.read(x, (*at, i)))

        centre = mean(fetch) if op.centered else None

        def deviation(i: Index) -> Expr:
            return ex.sub(row.load(i), centre) if centre else row.load(i)

        variance = mean(lambda i: square(deviation(i) if centre else fetch(i)))
        scale = b.let(ex.apply("div", 1, ex.apply("sqrt", ex.add(variance, op.epsilon))), "scale")
        _write_row(frame, at, lambda i: ex.mul(deviation(i), scale))


def fill_scores(frame: Frame, row: Buffer, score: Callable[[Index], Expr]) -> Expr:
    """Fills `row`, and gives its largest number. A NaN is passed over: it will reach the sum."""
    b, largest = frame.b, accumulator(frame.b, "max", DType.f32, frame.lanes)

    def larger(new: Expr, old: Expr) -> Expr:
        return ex.select(ex.apply("lt", old, new), new, old)

    def step(lanes: Lanes) -> None:
        scores = lanes.map(lambda i: _keep(frame, row, i, score(i)))
        b.assign(largest, ex.select(lanes.mask, larger(scores, largest), largest))

    vector_loop(b, row.shape[0], frame.lanes, step)
    result: Expr = largest
    while half := result.type.lanes // 2:
        low, high = (tuple(range(start, start + half)) for start in (0, half))
        result = b.let(larger(*(b.let(ex.shuffle(result, result, each)) for each in (low, high))))
    return result


def exponentiate(frame: Frame, row: Buffer, largest: Expr, function: str) -> Expr:
    """Replaces each score with exp(score - largest), and gives the sum of those."""

    def weight(i: Index) -> Expr:
        return _keep(frame, row, i, ex.apply(function, ex.sub(row.load(i), largest)))

    return _sum(frame, row.shape[0], frame.lanes, weight)


@contextmanager
def _each_row(frame: Frame) -> Iterator[tuple[Shape, Buffer]]:
    *outer, length = frame.result.shape
    rows, per_task = ix.product(outer), ix.maximum(TASK_ELEMENTS // ix.maximum(length, 1), 1)
    first = frame.split_into(ix.ceildiv(rows, per_task)) * per_task
    with frame.b.loop("row", ix.minimum(first + per_task, rows), first) as row:
        yield ix.unravel(row, outer), frame.scratch("row", [length])


def _keep(frame: Frame, row: Buffer, position: Index, element: Expr) -> Expr:
    element = frame.b.let(element)
    frame.b.write(row, [position], element)
    return element


def _sum(frame: Frame, length: Index, lanes: int, term: Callable[[Index], Expr]) -> Expr:
    return reduce_in_lanes(frame.b, "add", DType.f32, (length,), lanes, lambda at: term(*at))


def _write_row(frame: Frame, at: Shape, element: Callable[[Index], Expr]) -> None:
    length = frame.result.shape[-1]
    vector_for(frame.b, length, frame.lanes, lambda i: frame.write((*at, i), element(i)))
