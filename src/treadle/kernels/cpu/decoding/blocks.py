"""The blocks of keys that one task reads, and the rows of the result that it writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treadle.frozen import frozen
from treadle.graph.nodes import KEY_BLOCK, Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.decoding import Cached
from treadle.loops.vectorize import Lanes, vector_for


@frozen
class Rows:
    """Consecutive keys, or values, of one head in one page."""

    cached: Cached
    cache: Value
    page: Index
    head: Index
    slot: Index

    def vector(self, row: Index, lanes: Lanes) -> Expr:
        """In f32, with zeros in the lanes that are not active."""
        at = self.page, self.head, self.slot + row
        return ex.select(
            lanes.mask, lanes.map(lambda i: self.cached.element(self.cache, (*at, i))), 0
        )

    def prefetch(self, step: Index, steps: int, start: float = 0, stop: float = 1) -> None:
        """Asks, in one of `steps` even steps, for a share of a block, which need not exist."""
        frame, size = self.cached.frame, KEY_BLOCK * ix.evaluate(self.cache.shape[3], {})
        line, each = (
            frame.target.line_bytes // self.cache.dtype.size,
            math.ceil(size * (stop - start) / steps),
        )
        if place := frame.locate(self.cache, (self.page, self.head, self.slot, 0)):
            for i in range(0, each, line):
                frame.b.prefetch(place[0], place[1] + int(size * start) + step * each + i, level=1)


@frozen
class Block:
    #: The position of its first key, and how many it has.
    start: Index
    count: Index
    keys: Rows
    values: Rows
    #: Those that this thread will most likely read next.
    next_keys: Rows
    next_values: Rows


@frozen
class Share:
    """One part of a sequence's context, for one head of keys."""

    cached: Cached
    sequence: Index
    head: Index
    part: Index

    @contextmanager
    def blocks(self, first: Index, stop: Index) -> Iterator[Block]:
        """A loop over this part's keys in `range(first, stop)`. No other key is read."""
        c, b = self.cached, self.cached.frame.b
        first, parts = b.symbol(first, "first"), b.symbol(c.parts, "parts", 1)
        own = b.symbol(first // KEY_BLOCK + (self.part - first // KEY_BLOCK) % parts, "block")
        with b.loop("turn", ix.ceildiv(ix.ceildiv(stop, KEY_BLOCK) - own, parts)) as turn:
            edge = (own + turn * parts) * KEY_BLOCK
            start = b.symbol(ix.maximum(edge, first), "start")
            count = b.symbol(ix.minimum(edge + KEY_BLOCK, stop) - start, "count", 1, KEY_BLOCK)
            later, next_part = edge + parts * KEY_BLOCK, ix.minimum((own + 1) * KEY_BLOCK, stop - 1)
            ahead = b.symbol(ex.select(ex.less(later, stop), ex.as_expr(later), next_part), "ahead")
            yield Block(start, count, *self._rows(start), *self._rows(ahead))

    def write(self, token: Index, member: Index, mixed: Buffer, largest: Expr, total: Expr) -> None:
        """The result for one of the heads of queries that share this head of keys."""
        c, frame = self.cached, self.cached.frame
        row = token, self.head * c.group + member, *([self.part] if c.op.is_partial else [])
        factor = frame.b.let(ex.apply("div", 1, total))

        def write(i: Index) -> None:
            frame.write(
                (*row, i), mixed.load(i) if c.op.is_partial else ex.mul(mixed.load(i), factor)
            )

        vector_for(frame.b, c.features, frame.lanes, write)
        if c.op.is_partial:
            c.write_totals(row, largest, total)

    def _rows(self, key: Index) -> tuple[Rows, Rows]:
        c, (page, slot) = self.cached, self.cached.place(self.sequence, key)
        return Rows(c, c.keys, page, self.head, slot), Rows(c, c.values, page, self.head, slot)


def larger(new: Expr, old: Expr) -> Expr:
    """One instruction. A NaN is passed over, and reaches the result through its weight."""
    return ex.select(ex.apply("lt", old, new), new, old)


def in_bunches(cached: Cached, total: int, size: int, body: Callable[[Index, int], None]) -> None:
    """Builds `body(first, count)` for the whole bunches of `range(total)`, and for the rest."""
    if total >= size:
        with cached.frame.b.loop("bunch", total // size) as bunch:
            body(bunch * size, size)
    if rest := total % size:
        body(total - rest, rest)


def vectors_of(cached: Cached, first: Index, count: int) -> list[Lanes]:
    b, lanes = cached.frame.b, cached.frame.lanes
    starts = range(0, count, lanes)
    return [Lanes(b, lanes, first + i, count - i if count - i < lanes else None) for i in starts]
