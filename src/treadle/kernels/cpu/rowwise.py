"""Softmax and normalization, whose rows stay in a core's own caches."""

from __future__ import annotations

from collections.abc import Callable

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels import rowwise
from treadle.kernels.cpu.prefetching import only_prefetching
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import Lanes, accumulator, vector_loop


def softmax(frame: Frame) -> None:
    rowwise.softmax(frame, frame.lanes, _sum_lanes(frame), Row)


def log_softmax(frame: Frame) -> None:
    rowwise.log_softmax(frame, frame.lanes, _sum_lanes(frame), Row)


def normalize(frame: Frame) -> None:
    rowwise.normalize(frame, frame.lanes, _sum_lanes(frame), Row)


def _sum_lanes(frame: Frame) -> int:
    """Each register of a vector is a chain, and they hide each other's latency."""
    length = frame.result.shape[-1]
    for registers in (4, 2) if frame.target.vector_registers >= 32 else (2,):
        wide = registers * frame.lanes
        if length % wide == 0 or ix.at_most(8 * wide, length):
            return wide
    return 2 * frame.lanes if ix.symbols_of(length) else frame.lanes


class Row(rowwise.Row):
    """One that lies in memory as it is needs no copy."""

    def fetch(self, position: Index) -> Expr:
        return self.again(position) if self._is_in_memory() else super().fetch(position)

    def again(self, position: Index) -> Expr:
        if self._is_in_memory():
            return self.frame.read(self.frame.node.inputs[0], (*self.at, position))
        return super().again(position)

    def _is_in_memory(self) -> bool:
        return self.frame.is_contiguous(self.frame.node.inputs[0], len(self.at))

    def meanwhile(self, vector: Lanes) -> None:
        """Fetches this row of the result and the next of the operand, if the cache has room."""
        frame, (length,) = self.frame, self.kept.shape
        size, target = DType.f32.size, frame.target
        with frame.b.if_(ex.less(4 * length * size, target.l2_bytes)), only_prefetching(frame):
            for lane in range(0, vector.count, target.line_bytes // size):
                frame.read(frame.node.inputs[0], (*self.at, length + vector.first + lane))
                frame.write((*self.at, vector.first + lane), ex.as_expr(0, DType.f32))

    def largest(self, score: Callable[[Index], Expr]) -> Expr:
        """A NaN is passed over: it will reach the sum."""
        b = self.frame.b
        largest = accumulator(b, "max", DType.f32, self.lanes)

        def larger(new: Expr, old: Expr) -> Expr:
            return ex.select(ex.apply("lt", old, new), new, old)

        def step(lanes: Lanes) -> None:
            scores = lanes.map(score)
            b.assign(largest, ex.select(lanes.mask, larger(scores, largest), largest))

        vector_loop(b, self.kept.shape[0], self.lanes, step)
        result: Expr = largest
        while half := result.type.lanes // 2:
            halves = (tuple(range(start, start + half)) for start in (0, half))
            result = b.let(larger(*(b.let(ex.shuffle(result, result, each)) for each in halves)))
        return result
