"""Attention for consecutive tokens, whose speed is that of arithmetic. Each lane is one query.

So the keys need no transposing, and the softmax no sums across lanes. A block's keys and values are
converted once for a few panels of queries, and both products are the same register tile.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from treadle.graph.nodes import KEY_BLOCK
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.cpu.decoding.blocks import Block, Rows, Share, larger
from treadle.kernels.cpu.panels import copy_panel, panel_rows
from treadle.kernels.decoding import LEAST_SCORE, Cached
from treadle.loops.vectorize import Lanes, accumulator, vector_for, vector_loop

#: Of queries in a panel, and the panels of a task.
_VECTORS, _PANELS = 3, 4


def most_tokens(c: Cached) -> int:
    return max(_PANELS * _VECTORS * c.frame.lanes // c.group, 1)


def fewest_tokens(c: Cached) -> int:
    """With more than a vector of a panel idle, one token at a time is faster."""
    return -(-(_VECTORS - 1) * c.frame.lanes // c.group)


def attend(share: Share, token: Index, position: Index, length: Index) -> None:
    """Query `r` is member `r % group` of the token `token + r // group`."""
    c, b, p = share.cached, share.cached.frame.b, _Prompt(share, token, length * share.cached.group)
    with b.loop("panel", p.panels) as panel:
        p.start(panel)
    with share.blocks(c.first_key(position), position + length) as block:
        p.convert(block, block.keys, block.next_keys, p.keys)
        p.convert(block, block.values, block.next_values, p.values)
        with b.loop("panel", p.panels) as panel:
            last = position + (panel * p.width + p.columns(panel) - 1) // c.group
            visible = b.symbol(ix.minimum(block.count, last + 1 - block.start), "visible", None)
            with b.if_(ex.less(0, visible)):
                count = b.symbol(visible, "count", 1, KEY_BLOCK)
                p.score(panel, count)
                biases = p.biases(panel, block.start, count)
                p.mix(panel, count, p.weigh(panel, count, block.start - position, biases))
    with b.loop("panel", p.panels) as panel:
        p.finish(panel)


class _Prompt:
    def __init__(self, share: Share, token: Index, queries: Index) -> None:
        self.share, self.c, self.frame = share, share.cached, share.cached.frame
        c, frame, self.token, self.count = self.c, self.frame, token, queries
        self.b, self.lanes, self.width = frame.b, frame.lanes, _VECTORS * frame.lanes
        self.height = 8 if frame.target.vector_registers >= 32 else 4
        self.panels = ix.ceildiv(queries, self.width)
        self.firsts = range(0, self.width, self.lanes)
        most = ix.ceildiv(most_tokens(c) * c.group, self.width)
        depth, features = (
            panel_rows(frame, c.depth),
            ix.round_up(c.features, max(self.lanes, self.height)),
        )
        self.queries = frame.scratch("queries", [most, depth, self.width])
        self.mixed = frame.scratch("mixed", [most, features, self.width])
        self.largest, self.totals = (
            frame.scratch(name, [most, self.width]) for name in ("largest", "totals")
        )
        #: How far each query's token is from the first.
        self.delays = frame.scratch("delays", [most, self.width])
        self.keys = frame.scratch("keys", [KEY_BLOCK, depth])
        self.values = frame.scratch("values", [KEY_BLOCK, features])
        self.scores = frame.scratch("scores", [KEY_BLOCK, self.width])
        self.results = frame.scratch("results", [self.width, features])

    def columns(self, panel: Index) -> Index:
        return self.b.symbol(
            ix.minimum(self.count - panel * self.width, self.width), "columns", 1, self.width
        )

    def start(self, panel: Index) -> None:
        b, c = self.b, self.c

        def query(i: Index, column: Index) -> Expr:
            delay, member = self._query(panel, column)
            return c.query(self.token + delay, self.share.head * c.group + member, i)

        def clear(column: Index) -> None:
            b.write(self.largest, [panel, column], LEAST_SCORE)
            b.write(self.totals, [panel, column], 0)
            with b.loop("feature", self.mixed.shape[1]) as feature:
                b.write(self.mixed, [panel, feature, column], 0)

        copy_panel(self.frame, self.queries[panel], c.depth, self.columns(panel), query, True)
        vector_for(b, self.width, self.lanes, clear)
        with b.loop("column", self.width) as column:
            delay = ex.as_expr(self._query(panel, column)[0])
            b.write(self.delays, [panel, column], ex.convert(delay, DType.f32))

    def convert(self, block: Block, rows: Rows, later: Rows, into: Buffer) -> None:
        b, size = self.b, ix.evaluate(rows.cache.shape[3], {})
        with b.loop("row", block.count) as row:

            def copy(lanes: Lanes) -> None:
                b.write(into, [row, lanes.first], rows.vector(row, lanes))

            later.prefetch(row, KEY_BLOCK)
            vector_loop(b, size, self.lanes, copy)

    def score(self, panel: Index, count: Index) -> None:
        """The rows after `count` are of stale keys, and are never read."""
        with self.b.loop("tile", ix.ceildiv(count, self.height)) as tile:
            first = tile * self.height
            sums = self._tile(
                self.c.depth, lambda n, k: self.keys.load(first + n, k), self.queries[panel]
            )
            for (n, column), total in sums.items():
                self.b.write(self.scores, [first + n, column], total)

    def biases(self, panel: Index, start: Index, count: Index) -> Buffer | None:
        """Laid out as the scores are."""
        if (bias := self.c.bias) is None:
            return None

        def element(key: Index, column: Index) -> Expr:
            return self.frame.read(bias, (self.token + self._query(panel, column)[0], start + key))

        biases = self.frame.scratch("biases", self.scores.shape)
        copy_panel(self.frame, biases, count, self.columns(panel), element, True)
        return biases

    def weigh(
        self, panel: Index, count: Index, offset: Index, biases: Buffer | None
    ) -> dict[int, Expr]:
        """A step of the online softmax, for keys from `offset` after the first token's own.

        Gives the factors for what was summed before.
        """
        b, c = self.b, self.c
        old, totals, delays = (
            {n: b.let(each.load(panel, n, lanes=self.lanes)) for n in self.firsts}
            for each in (self.largest, self.totals, self.delays)
        )
        largest = {n: b.variable(each, "largest") for n, each in old.items()}
        with b.loop("key", count) as key:
            # The least delay that sees the key, and the least that no longer does.
            edges = (offset + key + n for n in ((0, c.op.window) if c.op.window else (0,)))
            born, *gone = (b.let(ex.convert(ex.as_expr(n), DType.f32)) for n in edges)
            for n, delay in delays.items():
                is_seen = ex.both(
                    ex.apply("le", born, delay), *map(partial(ex.apply, "lt", delay), gone)
                )
                score = c.capped(self.scores.load(key, n, lanes=self.lanes))
                score = ex.add(score, biases.load(key, n, lanes=self.lanes)) if biases else score
                score = b.let(ex.select(is_seen, score, -math.inf), "score")
                b.write(self.scores, [key, n], score)
                b.assign(largest[n], larger(score, largest[n]))
        added = {n: accumulator(b, "add", DType.f32, self.lanes) for n in self.firsts}
        with b.loop("key", count) as key:
            for n, total in added.items():
                weight = c.weight(self.scores.load(key, n, lanes=self.lanes), largest[n])
                b.write(self.scores, [key, n], weight)
                b.assign(total, ex.add(total, weight))
        fading = {n: c.weight(old[n], largest[n]) for n in self.firsts}
        for n in self.firsts:
            b.write(self.largest, [panel, n], largest[n])
            b.write(self.totals, [panel, n], ex.fma(totals[n], fading[n], added[n]))
        return fading

    def mix(self, panel: Index, count: Index, fading: dict[int, Expr]) -> None:
        with self.b.loop("tile", ix.ceildiv(self.c.features, self.height)) as tile:
            first = tile * self.height
            sums = self._tile(count, lambda n, key: self.values.load(key, first + n), self.scores)
            for (n, column), total in sums.items():
                old = self.mixed.load(panel, first + n, column, lanes=self.lanes)
                self.b.write(
                    self.mixed, [panel, first + n, column], ex.fma(old, fading[column], total)
                )

    def finish(self, panel: Index) -> None:
        def mixed(column: Index, feature: Index) -> Expr:
            return self.mixed.load(panel, feature, column)

        copy_panel(self.frame, self.results, self.width, self.c.features, mixed, True)
        with self.b.loop("column", self.columns(panel)) as column:
            delay, member = self._query(panel, column)
            largest, total = (each.load(panel, column) for each in (self.largest, self.totals))
            self.share.write(self.token + delay, member, self.results[column], largest, total)

    def _query(self, panel: Index, column: Index) -> tuple[Index, Index]:
        number = panel * self.width + column
        return number // self.c.group, number % self.c.group

    def _tile(
        self, depth: Index, left: Callable[[int, Index], Expr], right: Buffer
    ) -> dict[tuple[int, int], Expr]:
        """The sums over k of `left(row, k) * right[k]`, by their row and first column."""
        b, rows = self.b, range(self.height)
        sums = {
            (row, n): accumulator(b, "add", DType.f32, self.lanes)
            for row in rows
            for n in self.firsts
        }
        with b.loop("k", depth) as k:
            vectors = {n: b.let(right.load(k, n, lanes=self.lanes)) for n in self.firsts}
            for row in rows:
                factor = b.let(ex.splat(left(row, k), self.lanes))
                for n, vector in vectors.items():
                    b.assign(sums[row, n], ex.fma(factor, vector, sums[row, n]))
        return {**sums}
