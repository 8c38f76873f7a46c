"""Finds the keys that a mask lets each query see, once for all the heads and layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treadle.frozen import frozen
from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels.cpu.rowwise import Row
from treadle.kernels.cpu.tiling import named
from treadle.kernels.frame import Frame
from treadle.kernels.rowwise import each_row
from treadle.loops.vectorize import Lanes, vector_loop


def build(frame: Frame) -> None:
    b, (bias,) = frame.b, frame.node.inputs
    keys, count = bias.shape[-1], frame.lanes
    ramp = Lanes(b, count).map(_narrow)

    def extreme(operation: str, initial: Index, test: Callable[[Expr, Expr], Expr]) -> Expr:
        """The least or the greatest key that passes a test of its bias and itself."""
        otherwise = b.let(ex.splat(_narrow(initial), count))
        found = b.variable(otherwise, "found")

        def step(lanes: Lanes) -> None:
            key = b.let(ex.add(ramp, _narrow(lanes.first)), "key")
            passed = ex.select(test(lanes.map(levels.again), key), key, otherwise)
            lanes.accumulate(found, operation, passed)

        vector_loop(b, keys, count, step)
        return b.let(ex.reduce_lanes(operation, found))

    def is_visible(level: Expr, _: Expr) -> Expr:
        return ex.apply("not", ex.apply("lt", level, least))

    def ends_plain_keys(level: Expr, key: Expr) -> Expr:
        return ex.apply("and", ex.apply("le", start, key), ex.apply("ne", level, 0))

    with each_row(frame, bias.shape) as (at, row):
        levels = Row(frame, at, row, count)
        largest = levels.largest(levels.fetch)
        least = b.let(ex.sub(largest, g.HIDDEN_BY), "least")
        start, last = extreme("min", keys, is_visible), extreme("max", -1, is_visible)
        for n, key in enumerate((start, extreme("min", keys, ends_plain_keys), ex.add(last, 1))):
            frame.write((*at, n), ex.convert(key, DType.i64))


@frozen
class Seen:
    """The keys that any of some queries sees."""

    start: Index
    stop: Index
    #: The start and the stop of some whose scores the masks leave alone, for all the queries.
    plain: tuple[Index, Index] | None = None

    def within(self, b: Builder, first: Index, count: Index) -> Seen:
        """Those among a block of keys, counted from its start."""

        def clamped(key: Index, low: Index, high: Index) -> Index:
            inside = ex.apply("min", ex.apply("max", key - first, low), high)
            return b.symbol(inside, "key", 0, count)

        if self.plain is None:
            return Seen(0, count)
        stop = clamped(self.stop, 0, count)
        start = clamped(self.start, 0, stop)
        before = clamped(self.plain[0], start, stop)
        return Seen(start, stop, (before, clamped(self.plain[1], before, stop)))

    @contextmanager
    def each_masked(self, b: Builder) -> Iterator[tuple[Index, Index]]:
        """A loop over the stretches of the others. Gives the start and the length of each."""
        with b.loop("side", 2 if self.plain else 1) as side:
            start, stop = self.start, self.stop
            if self.plain:
                is_after = ex.less(0, side)
                start = b.symbol(ex.select(is_after, ex.as_expr(self.plain[1]), start), "start")
                stop = b.symbol(ex.select(is_after, ex.as_expr(stop), self.plain[0]), "stop")
            count = named(b, stop - start, "count")
            with b.if_(ex.less(0, count)):
                yield start, count


class SeenTable:
    """What each of a task's vectors of queries sees, and the keys that any of them does."""

    def __init__(self, frame: Frame, vectors: Index, keys: Index, step: int) -> None:
        """`step` divides each start."""
        self._frame, self._keys, self._step = frame, keys, step
        self._table = frame.scratch("seen", [vectors, 4], DType.i64)
        self.start, self.stop = (frame.b.variable(ex.as_expr(n), "key") for n in (keys, 0))

    def fill(self, vector: Index, head: Shape, first: Index, queries: Index) -> None:
        frame, b, spans = self._frame, self._frame.b, self._frame.node.inputs[-1]
        bounds = ("min", 0), ("max", 2), ("max", 0), ("min", 1)
        found = [b.variable(frame.read(spans, (*head, first, n))) for _, n in bounds]
        with b.loop("row", queries, 1) as row:
            for bound, (operation, n) in zip(found, bounds, strict=True):
                other = frame.read(spans, (*head, first + row, n))
                b.assign(bound, ex.apply(operation, bound, other))
        seen, stop, low, high = (b.symbol(each, "key") for each in found)
        # In whole vectors, which is how a mask in memory is turned.
        lanes, start = frame.lanes, seen // self._step * self._step
        before = ex.select(ex.less(start, low), ex.as_expr(ix.round_up(low, lanes)), start)
        after = ex.select(ex.less(high, stop), ex.as_expr(high // lanes * lanes), stop)
        for n, key in enumerate((start, stop, before, after)):
            b.write(self._table, [vector, n], key)
        b.assign(self.start, ex.apply("min", self.start, start))
        b.assign(self.stop, ex.apply("max", self.stop, stop))

    def __getitem__(self, vector: Index) -> Seen:
        loads = (self._table.load(vector, n) for n in range(4))
        start, stop, before, after = (self._frame.b.symbol(each, "key") for each in loads)
        return Seen(start, stop, (before, after))


def _narrow(key: Index) -> Expr:
    return ex.convert(ex.as_expr(key), DType.i32)
