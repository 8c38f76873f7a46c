"""The softmax of an attention, which sees a query's keys one chunk after another."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Function, Type, Var
from treadle.kernels.attention import exponential
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import accumulator, vector_for

#: Stands for the largest of no scores. It is finite, so that minus infinity gets no weight.
NO_SCORE = -3.4028234663852886e38


@cache
def weighing_function(rows: int, lanes: int, function: str) -> Function:
    """Replaces the first `count` scores of each row with `function(score - largest[row])`.

    It first raises `largest` to the row's own, and it leaves the sum of the weights in `totals`.
    The rows go in step, so that each hides the latency of the others.
    """
    floats = ir.pointer_to(DType.f32)
    scores, largest, totals = (Var(floats, name) for name in ("scores", "largest", "totals"))
    stride, count = Symbol("stride"), Symbol("count")
    b = Builder("weigh")
    starts = [b.let(ex.address(scores, row * stride), "row") for row in range(rows)]
    vectors = b.symbol(ix.ceildiv(count, lanes), "vectors")
    if lanes > 1:
        with b.if_(ex.less(0, count % lanes)):
            last = b.symbol(count // lanes * lanes, "last")
            exists = b.let(ir.ActiveLanes(Type(DType.bool_, lanes), count % lanes))
            for start in starts:
                b.store(start, last, ex.select(exists, ex.load(start, last, lanes), -float("inf")))

    tops = [b.variable(ex.splat(ex.load(largest, row), lanes), "top") for row in range(rows)]
    with b.loop("vector", vectors) as vector:
        for start, top in zip(starts, tops, strict=True):
            b.assign(top, _larger(b.let(ex.load(start, vector * lanes, lanes)), top))
    for distance in (1 << shift for shift in range(lanes.bit_length() - 1)):
        for top in tops:
            other = b.let(ex.shuffle(top, top, tuple(n ^ distance for n in range(lanes))))
            b.assign(top, _larger(other, top))
    for row, top in enumerate(tops):
        b.store(largest, row, ex.shuffle(top, top, (0,)) if lanes > 1 else top)

    sums = [accumulator(b, "add", DType.f32, lanes) for _ in starts]
    with b.loop("vector", vectors) as vector:
        gaps = [
            b.let(ex.sub(ex.load(start, vector * lanes, lanes), top))
            for start, top in zip(starts, tops, strict=True)
        ]
        weights = [b.let(ex.apply(function, gap), "weight") for gap in gaps]
        for start, weight, total in zip(starts, weights, sums, strict=True):
            b.store(start, vector * lanes, weight)
            b.assign(total, ex.add(total, weight))
    for row, total in enumerate(sums):
        b.store(totals, row, ex.reduce_lanes("add", total))
    parameters = scores, stride, count, largest, totals
    return Function(f"weigh_{rows}x{lanes}_{function}", parameters, b.finish())


def _larger(new: Expr, old: Expr) -> Expr:
    """One instruction. It passes over a NaN, which will reach the sum."""
    return ex.select(ex.apply("lt", old, new), new, old)


class Earlier:
    """What the chunks so far have given each of a task's queries.

    It is in f64, so that its error does not grow with the number of chunks.
    """

    def __init__(self, frame: Frame, queries: Index, features: Index) -> None:
        self._frame, self._features = frame, features
        self.largest = frame.scratch("earlier_largest", [queries])
        self._totals = frame.scratch("earlier_totals", [queries], DType.f64)
        self._sums = frame.scratch("earlier_sums", [queries, features], DType.f64)

    def clear(self, queries: Index) -> None:
        b = self._frame.b
        with b.loop("query", queries) as query:
            b.write(self.largest, [query], NO_SCORE)
            b.write(self._totals, [query], 0)
            self._each_feature(lambda i: b.write(self._sums, [query, i], 0))

    def merge(
        self, query: Index, row: Index, largest: Buffer, totals: Buffer, sums: Buffer
    ) -> None:
        """Adds a row of a chunk's results, and leaves there the results of all the chunks."""
        b, top = self._frame.b, self._frame.b.let(largest.load(row))
        rise = b.let(ex.sub(self.largest.load(query), top))
        # Infinite scores have made the total NaN. The sums must still tell what the values hold.
        rise = ex.select(ex.apply("eq", rise, rise), rise, 0)
        factor = b.let(ex.convert(ex.apply(exponential(self._frame), rise), DType.f64), "factor")
        b.write(self.largest, [query], top)

        def add(old: Buffer, new: Buffer, *at: Index) -> None:
            both = b.let(ex.fma(old.load(*at), factor, ex.convert(new.load(*at), DType.f64)))
            b.write(old, at, both)
            b.write(new, at, ex.convert(both, DType.f32))

        add(self._totals[query], totals[row])
        self._each_feature(lambda i: add(self._sums[query], sums[row], i))

    def _each_feature(self, body: Callable[[Index], None]) -> None:
        vector_for(self._frame.b, self._features, self._frame.lanes, body)
