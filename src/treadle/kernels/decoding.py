"""What attention over a paged cache reads and how it scores, and its kernels for any machine."""

from __future__ import annotations

import math

from treadle.graph import nodes as g
from treadle.graph.nodes import Node, Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels.attention import exponential
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import accumulator
from treadle.schedule.compute import Compute

#: Where a running maximum starts. With minus infinity, a block with no keys would give NaN.
LEAST_SCORE = -3.4028234663852886e38


class Cached:
    """The operands of a `CachedAttention`."""

    def __init__(self, frame: Frame) -> None:
        assert isinstance(frame.node.op, g.CachedAttention)
        self.frame, self.op = frame, frame.node.op
        self.q, self.keys, self.values, self.table, *self._tokens = frame.node.inputs[:6]
        self.bias = next(iter(frame.node.inputs[6:]), None)
        self.tokens, self.parts = (
            self.q.shape[0],
            frame.result.shape[2] if self.op.is_partial else 1,
        )
        sizes = self.q.shape[1] // self.keys.shape[1], self.q.shape[2], self.values.shape[3]
        #: The heads of queries for each head of keys, and the sizes of a key and of a value.
        self.group, self.depth, self.features = (ix.evaluate(size, {}) for size in sizes)

    def sequence(self, token: Index) -> Index:
        return self.frame.b.symbol(self.frame.read(self._tokens[0], (token,)), "sequence")

    def position(self, token: Index) -> Index:
        return self.frame.b.symbol(self.frame.read(self._tokens[1], (token,)), "position")

    def first_key(self, position: Index) -> Index:
        return ix.maximum(position + 1 - self.op.window, 0) if self.op.window else 0

    def place(self, sequence: Index, key: Index) -> tuple[Index, Index]:
        """A key's page and slot."""
        b, size = self.frame.b, self.keys.shape[2]
        entry, slot = (0, key) if self.table.shape[1] == 1 else (key // size, key % size)
        page = b.symbol(self.frame.read(self.table, (sequence, entry)), "page")
        return page, b.symbol(slot, "slot")

    def query(self, token: Index, head: Index, i: Index) -> Expr:
        """Scaled, so that `capped` makes a score of its product with a key."""
        scale = self.op.scale / (self.op.cap or 1)
        return ex.mul(self.frame.read(self.q, (token, head, i)), scale)

    def capped(self, product: Expr) -> Expr:
        return ex.mul(ex.apply("tanh", product), self.op.cap) if self.op.cap else product

    def element(self, cache: Value, at: Shape) -> Expr:
        return ex.convert(self.frame.read(cache, at), DType.f32)

    def weight(self, score: Expr, largest: Expr) -> Expr:
        return self.frame.b.let(ex.apply(exponential(self.frame), ex.sub(score, largest)), "weight")

    def write_totals(self, row: Shape, largest: Expr, total: Expr) -> None:
        """The last two elements of a partial result's row."""
        largest = ex.select(ex.apply("ne", total, 0), largest, -math.inf)
        self.frame.write((*row, self.features), largest)
        self.frame.write((*row, self.features + 1), total)


def has_whole_blocks(attention: Node) -> bool:
    """Whether no block of `KEY_BLOCK` keys lies in two pages."""
    _, keys, _, table, *_ = attention.inputs
    return table.shape[1] == 1 or keys.shape[2] % g.KEY_BLOCK == 0


def attend_alone(frame: Frame, row: Shape) -> None:
    """One row of the result, by one thread, a key at a time."""
    b, c, (token, head, *part) = frame.b, Cached(frame), row
    query, mixed = (b.allocate(DType.f32, [n], "row") for n in (c.depth, c.features))
    with b.loop("i", c.depth) as i:
        b.write(query, [i], c.query(token, head, i))
    with b.loop("i", c.features) as i:
        b.write(mixed, [i], 0)
    largest = b.variable(ex.as_expr(LEAST_SCORE, DType.f32), "largest")
    total, sequence, position = (
        accumulator(b, "add", DType.f32),
        c.sequence(token),
        c.position(token),
    )
    with (
        b.loop("key", position + 1, c.first_key(position)) as key,
        b.if_(ex.apply("eq", key // g.KEY_BLOCK % c.parts, part[0]) if part else None),
    ):
        (page, slot), product = c.place(sequence, key), accumulator(b, "add", DType.f32)
        at = page, head // c.group, slot
        with b.loop("i", c.depth) as i:
            b.assign(product, ex.fma(query.load(i), c.element(c.keys, (*at, i)), product))
        score = c.capped(product)
        score = b.let(ex.add(score, frame.read(c.bias, (token, key))) if c.bias else score, "score")
        most = b.let(ex.apply("max", largest, score), "most")
        fading, weight = c.weight(largest, most), c.weight(score, most)
        b.assign(largest, most)
        b.assign(total, ex.fma(total, fading, weight))
        with b.loop("i", c.features) as i:
            term = ex.mul(weight, c.element(c.values, (*at, i)))
            b.write(mixed, [i], ex.fma(mixed.load(i), fading, term))
    with b.loop("i", c.features) as i:
        frame.write((*row, i), mixed.load(i) if part else ex.apply("div", mixed.load(i), total))
    if part:
        c.write_totals(row, largest, total)


def merged(frame: Frame) -> Compute:
    b, (x,), features = frame.b, frame.node.inputs, frame.result.shape[2]

    def element(at: Shape, _: Shape) -> Expr:
        def read(part: Index, i: Index) -> Expr:
            return frame.read(x, (*at[:2], part, i))

        largest = accumulator(b, "max", DType.f32)
        mixed, total = (accumulator(b, "add", DType.f32) for _ in range(2))
        with b.loop("part", x.shape[2]) as part:
            b.assign(largest, ex.apply("max", largest, read(part, features)))
        with b.loop("part", x.shape[2]) as part:
            share = b.let(ex.apply(exponential(frame), ex.sub(read(part, features), largest)))
            b.assign(mixed, ex.fma(read(part, at[2]), share, mixed))
            b.assign(total, ex.fma(read(part, features + 1), share, total))
        return b.let(ex.apply("div", mixed, total))

    return Compute(frame.result.shape, element, frame.write)


def appended_parts(frame: Frame) -> list[Compute]:
    """Only the new rows are written: the planner has put the cache where the result lies."""
    b, (_, pages, slots, *parts) = frame.b, frame.node.inputs

    def rows(x: Value, first_head: Index) -> Compute:
        def store(at: Shape, element: Expr) -> None:
            page, slot = (b.symbol(frame.read(each, at[:1]), "place") for each in (pages, slots))
            b.write(frame.buffer(frame.result), (page, first_head + at[1], slot, at[3]), element)

        # With the cache's rank, so that its contiguous axis is the one that vectors follow.
        shape = *x.shape[:2], 1, x.shape[2]
        return Compute(shape, lambda at, _: frame.read(x, (*at[:2], at[3])), store)

    heads = [x.shape[1] for x in parts]
    return [rows(x, ix.total(heads[:n])) for n, x in enumerate(parts)]
