"""Softmax and normalization in vectors. A row goes through the prologue once."""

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
from treadle.kernels.nests import SHORT_ROW, TASK_ELEMENTS
from treadle.kernels.sums import reduce_in_lanes
from treadle.loops.vectorize import Lanes, accumulator, vector_for
from treadle.targets.target import MathMode

#: Where a mean is this many deviations from zero, the rounding of its sum would show in the result.
#: So the mean of the deviations corrects it.
_FLAT = 8.0


@frozen
class Row:
    """A row of the first operand, which is reduced in vectors of `lanes`."""

    frame: Frame
    at: Shape
    #: Scratch memory of its length.
    kept: Buffer
    lanes: int

    def keep(self, position: Index, element: Expr) -> Expr:
        element = self.frame.b.let(element)
        self.frame.b.write(self.kept, [position], element)
        return element

    def fetch(self, position: Index) -> Expr:
        """An element, in the first pass."""
        return self.keep(position, self.frame.read(self.frame.node.inputs[0], (*self.at, position)))

    def again(self, position: Index) -> Expr:
        """An element, in a later pass."""
        return self.kept.load(position)

    def meanwhile(self, vector: Lanes) -> None:
        """Is built into the pass that has most to compute."""

    def reduce(
        self,
        operation: str,
        term: Callable[[Index], Expr],
        beside: Callable[[Lanes], None] = lambda _: None,
    ) -> Expr:
        b, shape = self.frame.b, self.kept.shape
        return reduce_in_lanes(
            b, operation, DType.f32, shape, self.lanes, lambda at: term(*at), beside
        )

    def mean(self, total: Expr) -> Expr:
        count = ex.convert(ex.as_expr(self.kept.shape[0]), DType.f32)
        return self.frame.b.let(ex.apply("div", total, count), "mean")

    def largest(self, score: Callable[[Index], Expr]) -> Expr:
        return self.reduce("max", score)

    def write(self, lanes: int, element: Callable[[Index], Expr]) -> None:
        frame, b, (length,) = self.frame, self.frame.b, self.kept.shape
        first = next(iter(frame.group.epilogue), frame.node)
        image = first.outputs[0]
        planes = isinstance(first.op, g.Reshape) and planes_in_a_row(
            frame.result.shape, image.shape
        )
        if not planes:
            vector_for(b, length, lanes, lambda i: frame.write((*self.at, i), element(i)))
            return
        row, pixels = ix.ravel(self.at, frame.result.shape[:-1]), length // planes
        with b.loop("plane", planes) as plane:
            channel = [b.symbol(n, "at") for n in ix.unravel(row * planes + plane, image.shape[:2])]

            def store(pixel: Index) -> None:
                at = *channel, *ix.unravel(pixel, image.shape[2:])
                frame.write(at, element(plane * pixels + pixel), image)

            vector_for(b, pixels, lanes, store)


def planes_in_a_row(rows: Shape, image: Shape) -> int:
    """How many whole planes of an image each row is, or else 0.

    Rows are written a plane at a time, so an epilogue reads by pixel or channel with no division.
    """
    pixels = ix.product(image[2:])
    planes = 0 if ix.at_most(pixels, SHORT_ROW) else rows[-1] // pixels
    return planes if isinstance(planes, int) and planes * pixels == rows[-1] else 0


def exponential(math: MathMode) -> str:
    return "exp_flush" if math == "fast" else "exp"


def softmax(frame: Frame, lanes: int, sum_lanes: int, kind: type[Row] = Row) -> None:
    function = exponential(frame.machine.math)
    with each_row(frame, frame.result.shape) as (at, kept):
        row = kind(frame, at, kept, sum_lanes)
        largest = row.largest(row.fetch)

        def weight(i: Index) -> Expr:
            return row.keep(i, ex.apply(function, ex.sub(row.again(i), largest)))

        scale = frame.b.let(ex.apply("div", 1, row.reduce("add", weight, row.meanwhile)), "scale")
        row.write(lanes, lambda i: ex.mul(kept.load(i), scale))


def log_softmax(frame: Frame, lanes: int, sum_lanes: int, kind: type[Row] = Row) -> None:
    """The peak's own 1 stays out of the sum, where it would round away a small remainder."""
    b = frame.b
    with each_row(frame, frame.result.shape) as (at, kept):
        row = kind(frame, at, kept, sum_lanes)
        largest, peaks = row.largest(row.fetch), accumulator(b, "add", DType.i32, sum_lanes)

        def shifted(i: Index) -> Expr:
            return b.let(ex.sub(row.again(i), largest))

        def weight(i: Index) -> Expr:
            x = shifted(i)
            return ex.select(ex.apply("ne", x, 0), ex.apply("exp", x), 0)

        def count_peaks(vector: Lanes) -> None:
            is_peak = ex.both(vector.mask, vector.map(lambda i: ex.apply("eq", shifted(i), 0)))
            b.assign(peaks, ex.select(is_peak, ex.add(peaks, 1), peaks))
            row.meanwhile(vector)

        others = row.reduce("add", weight, count_peaks)
        ties = ex.sub(ex.reduce_lanes("add", ex.convert(peaks, DType.f32)), 1)
        logarithm = b.let(ex.apply("log1p", ex.add(others, ties)), "logarithm")
        row.write(lanes, lambda i: ex.sub(shifted(i), logarithm))


def normalize(frame: Frame, lanes: int, sum_lanes: int, kind: type[Row] = Row) -> None:
    """Two passes, because the mean of squares less the square of the mean can lose every digit."""
    b, op = frame.b, frame.node.op
    assert isinstance(op, g.Normalize)
    with each_row(frame, frame.result.shape) as (at, kept):
        row = kind(frame, at, kept, sum_lanes)
        centre = b.variable(row.mean(row.reduce("add", row.fetch))) if op.centered else None

        def deviation(i: Index) -> Expr:
            return ex.sub(row.again(i), centre) if centre else row.again(i)

        def square(i: Index) -> Expr:
            element = b.let(deviation(i) if centre else row.fetch(i))
            return ex.mul(element, element)

        variance = b.variable(row.mean(row.reduce("add", square, row.meanwhile)), "variance")
        if centre:
            with b.if_(ex.apply("lt", ex.mul(variance, _FLAT**2), ex.mul(centre, centre))):
                b.assign(centre, ex.add(centre, row.mean(row.reduce("add", deviation))))
                b.assign(variance, row.mean(row.reduce("add", square)))
        scale = b.let(ex.apply("div", 1, ex.apply("sqrt", ex.add(variance, op.epsilon))), "scale")
        row.write(lanes, lambda i: ex.mul(deviation(i), scale))


@contextmanager
def each_row(frame: Frame, shape: Shape) -> Iterator[tuple[Shape, Buffer]]:
    *outer, length = shape
    rows, per_task = ix.product(outer), ix.maximum(TASK_ELEMENTS // ix.maximum(length, 1), 1)
    first = frame.split_into(ix.ceildiv(rows, per_task)) * per_task
    with frame.b.loop("row", ix.minimum(first + per_task, rows), first) as row:
        yield ix.unravel(row, outer), frame.scratch("row", [length])
