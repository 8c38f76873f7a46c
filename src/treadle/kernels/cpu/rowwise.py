"""Softmax and normalization, whose rows stay in the first-level cache."""

from __future__ import annotations

from collections.abc import Callable

from treadle.ir import expr as ex
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels import rowwise
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import Lanes, accumulator, vector_loop


def softmax(frame: Frame) -> None:
    rowwise.softmax(frame, frame.lanes, Scores)


def normalize(frame: Frame) -> None:
    # Two registers to a vector are two chains of sums, which hide each other's latency.
    registers = 2 if frame.result.shape[-1] % (2 * frame.lanes) == 0 else 1
    rowwise.normalize(frame, frame.lanes, registers * frame.lanes)


class Scores(rowwise.Row):
    def fill(self, score: Callable[[Index], Expr]) -> Expr:
        """A NaN is passed over in finding the largest: it will reach the sum."""
        b = self.frame.b
        largest = accumulator(b, "max", DType.f32, self.lanes)

        def larger(new: Expr, old: Expr) -> Expr:
            return ex.select(ex.apply("lt", old, new), new, old)

        def step(lanes: Lanes) -> None:
            scores = lanes.map(lambda i: self.keep(i, score(i)))
            b.assign(largest, ex.select(lanes.mask, larger(scores, largest), largest))

        vector_loop(b, self.kept.shape[0], self.lanes, step)
        result: Expr = largest
        while half := result.type.lanes // 2:
            halves = (tuple(range(start, start + half)) for start in (0, half))
            result = b.let(larger(*(b.let(ex.shuffle(result, result, each)) for each in halves)))
        return result
