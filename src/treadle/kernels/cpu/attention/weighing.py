"""The softmax of an attention, which sees a query's keys one block after another."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, reduce

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Function, Var
from treadle.kernels.attention import exponential
from treadle.kernels.cpu.dots import Dot
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import accumulator, vector_for

#: Stands for the largest of no scores. It is finite, so that minus infinity gets no weight.
NO_SCORE = -3.4028234663852886e38
#: So many keys go in step, and each hides the latency of the others.
KEYS_IN_STEP = 4


@cache
def weighing_function(lanes: int, stride: int, function: str, dot: Dot, clears: bool) -> Function:
    """One step of the softmax of a vector of queries, over `count` rows of scores.

    It raises `largest` to the scores' own, and leaves in `fading` the factor of earlier weights.
    The scores become `function(score - largest)`, in the words of `dot`, and `totals` gains those.
    If it `clears`, a weight that is NaN reaches only the total. If `has_peaks` is positive,
    `peaks` already holds the scores' largest.
    """
    floats = ir.pointer_to(DType.f32)
    pointers = tuple(
        Var(floats, name) for name in ("scores", "largest", "totals", "fading", "peaks")
    )
    scores, largest, totals, fading, peaks = pointers
    count, has_peaks = Symbol("count"), Symbol("has_peaks")
    b = Builder("weigh")
    steps = b.symbol(ix.ceildiv(count, KEYS_IN_STEP), "steps")
    with b.loop("key", steps * KEYS_IN_STEP, count) as key:
        b.store(scores, key * stride, ex.splat(ex.as_expr(-math.inf, DType.f32), lanes))

    def loaded(step: Index) -> list[Expr]:
        keys = (step * KEYS_IN_STEP + n for n in range(KEYS_IN_STEP))
        return [b.let(ex.load(scores, key * stride, lanes), "score") for key in keys]

    old = b.let(ex.load(largest, 0, lanes), "old")
    tops = [b.variable(old, "top") for _ in range(KEYS_IN_STEP)]
    with b.if_(ex.less(0, has_peaks)):
        b.assign(tops[0], larger(b.let(ex.load(peaks, 0, lanes)), old))
    with b.else_(), b.loop("step", steps) as step:
        for score, each in zip(loaded(step), tops, strict=True):
            b.assign(each, larger(score, each))
    top = b.let(reduce(larger, tops[1:], ex.as_expr(tops[0])), "top")
    b.store(largest, 0, top)
    factor = _fading(b, function, old, top)
    b.store(fading, 0, factor)

    added = accumulator(b, "add", DType.f32, lanes)
    with b.loop("step", steps) as step:
        weights = [b.let(ex.apply(function, ex.sub(x, top)), "weight") for x in loaded(step)]
        b.assign(added, ex.add(added, reduce(ex.add, weights)))
        if clears:
            weights = [ex.select(ex.apply("eq", x, x), x, 0) for x in weights]
        for n in range(0, KEYS_IN_STEP, dot.group):
            word = dot.word([dot.narrow(x) for x in weights[n : n + dot.group]])
            b.store(scores, (step * (KEYS_IN_STEP // dot.group) + n // dot.group) * stride, word)
    b.store(totals, 0, ex.fma(ex.load(totals, 0, lanes), factor, added))
    name = f"weigh_{lanes}of{stride}_{function}_{dot.left}{'_clearing' * clears}"
    return Function(name, (*pointers, count, has_peaks), b.finish())


def _fading(b: Builder, function: str, old: Expr, new: Expr) -> Expr:
    """What becomes of a weight of 1 when the largest score rises."""
    fall = b.let(ex.sub(old, new))
    # Infinite scores have made the total NaN. The sums must still tell what the values hold.
    return b.let(ex.apply(function, ex.select(ex.apply("eq", fall, fall), fall, 0)), "fading")


def larger(new: Expr, old: Expr) -> Expr:
    """One instruction. It passes over a NaN, which will reach the sum."""
    return ex.select(ex.apply("lt", old, new), new, old)


class Earlier:
    """What the chunks of keys so far have given each of a task's queries.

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

    def merge(self, query: Index, largest: Buffer, totals: Buffer, sums: Buffer) -> None:
        """Adds a query's results for a chunk, and leaves there those of all the chunks."""
        b, top = self._frame.b, self._frame.b.let(largest.load(query))
        fading = _fading(b, exponential(self._frame), self.largest.load(query), top)
        factor = b.let(ex.convert(fading, DType.f64), "factor")
        b.write(self.largest, [query], top)

        def add(old: Buffer, new: Buffer, *at: Index) -> None:
            both = b.let(ex.fma(old.load(*at), factor, ex.convert(new.load(*at), DType.f64)))
            b.write(old, at, both)
            b.write(new, at, ex.convert(both, DType.f32))

        add(self._totals[query], totals[query])
        self._each_feature(lambda i: add(self._sums[query], sums[query], i))

    def _each_feature(self, body: Callable[[Index], None]) -> None:
        vector_for(self._frame.b, self._features, self._frame.lanes, body)
