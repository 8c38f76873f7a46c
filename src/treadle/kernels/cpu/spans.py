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
    """The keys of a chunk, counted from its start, that any query of a tile sees."""

    start: Index
    stop: Index
    #: The start and the stop of some whose scores the masks leave alone, for all the queries.
    plain: tuple[Index, Index] | None = None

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


def seen_by(
    frame: Frame, head: Shape, queries: tuple[Index, Index], keys: tuple[Index, Index], step: int
) -> Seen:
    """Of an attention's queries and keys, each as a first and a count. `step` divides the start."""
    b, spans, lanes = frame.b, frame.node.inputs[-1], frame.lanes
    bounds = ("min", 0), ("max", 2), ("max", 0), ("min", 1)
    found = [b.variable(frame.read(spans, (*head, queries[0], n))) for _, n in bounds]
    with b.loop("row", queries[1], 1) as row:
        for bound, (operation, n) in zip(found, bounds, strict=True):
            other = frame.read(spans, (*head, queries[0] + row, n))
            b.assign(bound, ex.apply(operation, bound, other))

    def within(bound: Expr, low: Index, high: Index) -> Index:
        key = ex.apply("min", ex.apply("max", ex.sub(bound, keys[0]), low), high)
        return b.symbol(key, "key", 0, keys[1])

    stop = within(found[1], 0, keys[1])
    start = b.symbol(within(found[0], 0, stop) // step * step, "start", 0, stop)
    # In whole vectors, which the next load can take straight from the store.
    before = b.symbol(ix.minimum(ix.round_up(within(found[2], start, stop), lanes), stop), "before")
    middle = within(found[3], 0, stop)
    after = ex.select(ex.less(middle, stop), ex.as_expr(middle // lanes * lanes), stop)
    return Seen(start, stop, (before, b.symbol(ex.apply("max", after, before), "after")))


def _narrow(key: Index) -> Expr:
    return ex.convert(ex.as_expr(key), DType.i32)
