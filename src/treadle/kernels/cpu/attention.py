"""Attention as one kernel, whose memory does not grow with the number of keys.

A task packs a chunk of one head's keys and values, which stays in the second-level cache. Then
each tile of its queries is scored, weighed and mixed, with the scores in the first-level cache.
"""

from __future__ import annotations

from dataclasses import replace

from treadle.graph import nodes as g
from treadle.graph.nodes import Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels.attention import exponential, masked
from treadle.kernels.cpu import tiling
from treadle.kernels.cpu.dealing import dealt, threads_for
from treadle.kernels.cpu.dots import F32, choose_dot
from treadle.kernels.cpu.lookahead import Lookahead, Matrix
from treadle.kernels.cpu.matmul import stage
from treadle.kernels.cpu.spans import Seen, seen_by
from treadle.kernels.cpu.strips import Strip, StripProduct
from treadle.kernels.cpu.tiling import named
from treadle.kernels.cpu.weighing import NO_SCORE, Earlier, weighing_function
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import vector_for

#: For so few, rounding the keys and values to bf16 costs more than it saves.
_MOST_UNROUNDED_QUERIES = 8
#: Packing the keys and values again after so many queries costs under 1%.
_MOST_TASK_QUERIES = 1024
#: A tile's scores for so many keys take a third of the first-level cache.
_LONGEST_CHUNK = 512


def build(frame: Frame) -> None:
    _Attention(frame).build()


class _Attention:
    def __init__(self, frame: Frame) -> None:
        op, (q, _, v, *_) = frame.node.op, frame.node.inputs
        assert isinstance(op, g.Attention)
        self.frame, self.b, self.op = frame, frame.b, op
        *self.head_shape, self.queries, self.depth = q.shape
        self.keys, self.features = v.shape[-2:]
        self.dot = choose_dot(frame.target, frame.machine.precision, DType.f32)
        if ix.at_most(self.queries, _MOST_UNROUNDED_QUERIES):
            self.dot = F32
        shapes = (
            tiling.pick_tile(frame, self.keys),
            tiling.pick_tile(frame, self.features, "value_tile"),
        )
        self.strip = strip = Strip.of(self.queries, min(shape.rows for shape in shapes))
        self.tiles = ix.ceildiv(self.queries, strip.rows)
        self.chunk_keys = self._choose_chunk(shapes[0].vectors * frame.lanes)
        self.chunks = ix.maximum(ix.ceildiv(self.keys, self.chunk_keys), 1)
        most_keys = ix.minimum(self.keys, self.chunk_keys)
        self.scoring = StripProduct(frame, self.dot, strip, shapes[0], self.depth, most_keys)
        self.mixing = StripProduct(frame, self.dot, strip, shapes[1], most_keys, self.features)
        self.largest, self.totals = (frame.scratch(x, [strip.rows]) for x in ("largest", "totals"))
        held = ix.minimum(self.tiles, _MOST_TASK_QUERIES // strip.rows) * strip.rows
        self.staged = frame.scratch("queries", [held, self.scoring.row_words])
        self.earlier = None if self.chunks == 1 else Earlier(frame, held, self.features)
        self.is_divided = ex.less(1, self.chunks)

    def _choose_chunk(self, width: int) -> int:
        """Its keys and values take up to half of the second-level cache."""
        words = (self.depth + self.features) // self.dot.group
        fitting = self.frame.target.l2_bytes // 8 // (words if isinstance(words, int) else 256)
        step = width * self.dot.group
        return max(min(fitting, _LONGEST_CHUNK) // step, 2) * step

    def build(self) -> None:
        b, rows, heads = self.b, self.strip.rows, ix.product(self.head_shape)
        # Packing takes about as long as one more tile.
        work = heads * (self.queries + rows) * self.keys * (self.depth + self.features)
        threads, most = threads_for(self.frame, work), _MOST_TASK_QUERIES // rows
        # A turn is a tile of queries.
        number, first_turn, turns = dealt(self.frame, threads, heads, self.tiles, most)
        head, next_head = (
            tuple(named(b, i, "head") for i in ix.unravel(n, self.head_shape))
            for n in (number, number + 1)
        )
        with b.loop("turn", turns) as turn:
            self._stage(head, self._tile_at(first_turn + turn) * rows, turn * rows)
        if self.earlier:
            with b.if_(self.is_divided):
                self.earlier.clear(turns * rows)
        with b.loop("chunk", self.chunks) as chunk:
            first_key, keys = chunk * self.chunk_keys, self.keys
            if self.earlier:
                keys = ix.minimum(keys - first_key, self.chunk_keys)
                keys = b.symbol(keys, "keys", 0, self.chunk_keys)
            self._pack(head, first_key, keys)
            is_last = ex.less(self.chunks - 2, chunk)
            ahead = self._look_ahead(head, next_head, first_key + keys, is_last, turns)
            with b.loop("turn", turns) as turn:
                first = b.symbol(self._tile_at(first_turn + turn) * rows, "first")
                _Tile(self, head, first, turn * rows, first_key, keys).build(ahead, is_last)

    def _tile_at(self, turn: Index) -> Index:
        """Under a causal mask, turns from both ends make every run of them cost the same."""
        if not self.op.has_spans:
            return turn
        return turn // 2 + turn % 2 * (self.tiles - 1 - turn // 2 * 2)

    def _stage(self, head: Shape, first: Index, first_row: Index) -> None:
        """Rows beyond the last query repeat it, because stale numbers might be slow ones."""
        frame, b = self.frame, self.b
        first = b.symbol(first, "first")
        with b.loop("row", self.strip.rows) as row:
            query = b.symbol(ix.minimum(first + row, self.queries - 1), "query")

            def element(i: Index) -> Expr:
                return ex.mul(frame.read(frame.node.inputs[0], (*head, query, i)), self.op.scale)

            stage(frame, self.dot, self.staged.address(first_row + row, 0), self.depth, element)

    def _look_ahead(
        self, head: Shape, next_head: Shape, next_key: Index, is_last: Expr | None, turns: Index
    ) -> Lookahead:
        """For the next chunk, which after the last is the first of the next head."""
        frame, (q, k, v) = self.frame, self.frame.node.inputs[:3]

        def either(then: Index, otherwise: Index) -> Index:
            if is_last is None or then == otherwise:
                return then
            return self.b.symbol(ex.select(is_last, ex.as_expr(then), otherwise), "next")

        at, key = tuple(map(either, next_head, head)), either(0, next_key)
        matrices: list[Matrix] = [
            (self.depth, lambda token, i: frame.locate(k, (*at, i, key + token))),
            (self.features, lambda token, i: frame.locate(v, (*at, key + token, i))),
            (self.depth, lambda token, i: frame.locate(q, (*next_head, token, i))),
            (self.features, lambda token, i: frame.locate_result((*next_head, token, i))),
        ]
        return Lookahead(frame, matrices, turns * (self.features // self.mixing.width))

    def _pack(self, head: Shape, first: Index, keys: Index) -> None:
        frame, (k, v) = self.frame, self.frame.node.inputs[1:3]

        def key(i: Index, column: Index, guard: Expr | None) -> Expr:
            return frame.read_or(k, (*head, i, first + column), guard, 0)

        def value(i: Index, column: Index, guard: Expr | None) -> Expr:
            return frame.read_or(v, (*head, first + i, column), guard, 0)

        def is_transposed(x: Value) -> bool:
            return frame.group.minor[x] == len(head)

        self.scoring.pack(self.depth, keys, key, is_transposed(k))
        self.mixing.pack(keys, self.features, value, is_transposed(v))


class _Tile:
    """The steps that take a few queries through one chunk of keys."""

    def __init__(
        self,
        whole: _Attention,
        head: Shape,
        first: Index,
        held: Index,
        first_key: Index,
        keys: Index,
    ) -> None:
        """`first` counts among the head's queries, and `held` among the task's."""
        self.whole, self.frame, self.b, self.op = whole, whole.frame, whole.b, whole.op
        self.head, self.first, self.held, self.first_key = head, first, held, first_key
        self.rows, self.height = whole.strip.rows, whole.strip.height(self.b, whole.queries, first)
        self.scores, self.seen = whole.scoring.sums, Seen(0, keys)
        if self.op.has_spans:
            step = whole.scoring.width * whole.dot.group
            self.seen = seen_by(self.frame, head, (first, self.height), (first_key, keys), step)
        self.count = named(self.b, self.seen.stop - self.seen.start, "count")

    def build(self, ahead: Lookahead, is_last: Expr | None) -> None:
        b, whole, span = self.b, self.whole, (self.seen.start, self.seen.stop)
        has_keys = ex.less(0, self.count)
        with b.if_(has_keys and is_last and ex.apply("or", has_keys, is_last)):
            queries = replace(whole.staged, offset=whole.staged.position((self.held, 0)))
            whole.scoring.multiply(queries, self.height, (0, whole.depth), span)
            if self.op.has_bias or self.op.fill is not None:
                self._mask()
            whole.mixing.multiply(self._weigh(), self.height, span, (0, whole.features), ahead)
            if whole.earlier:
                with b.if_(whole.is_divided), b.loop("row", self.height) as row:
                    results = whole.largest, whole.totals, whole.mixing.sums
                    whole.earlier.merge(self.held + row, row, *results)
            with b.if_(is_last), b.loop("row", self.height) as row:
                self._write(row)

    def _mask(self) -> None:
        b = self.b
        with self.seen.each_masked(b) as (start, count), b.loop("row", self.height) as row:

            def apply(n: Index) -> None:
                at = *self.head, self.first + row, self.first_key + start + n
                score = masked(self.frame, at, self.scores.load(row, start + n))
                b.write(self.scores, [row, start + n], score)

            vector_for(b, count, self.frame.lanes, apply)

    def _weigh(self) -> Buffer:
        """Gives the weights, as the second product takes them."""
        b, frame, whole, scores = self.b, self.frame, self.whole, self.scores
        start, count = self.seen.start, self.count
        for n in range(self.rows):
            b.write(whole.largest, [n], NO_SCORE)
        if whole.earlier:
            with b.if_(whole.is_divided):
                for n in range(self.rows):
                    b.write(whole.largest, [n], whole.earlier.largest.load(self.held + n))
        weigh = frame.callee(weighing_function(self.rows, frame.lanes, exponential(frame)))
        results = whole.largest.pointer, whole.totals.pointer
        b.call(weigh, scores.address(0, start), scores.strides[0], count, *results)
        if self.op.zero_nan:
            with b.loop("row", self.height) as row, b.if_(_is_nan(whole.totals.load(row))):
                vector_for(b, count, frame.lanes, lambda n: b.write(scores, [row, start + n], 0))
        if whole.dot is F32:
            return scores
        weights = frame.scratch("weights", [self.rows, whole.mixing.row_words])
        with b.loop("row", self.rows) as row:
            words = weights.address(row, start // whole.dot.group)
            stage(frame, whole.dot, words, count, lambda n: scores.load(row, start + n))
        return weights

    def _write(self, row: Index) -> None:
        b, whole, op = self.b, self.whole, self.op
        total = b.let(whole.totals.load(row), "total")
        # The largest weight is 1. A total of 0 makes the result NaN, unless this raises it.
        gives_zeros = None if op.zero_masked or op.zero_nan else ex.less(whole.keys, 1)
        floor = ex.select(gives_zeros, ex.as_expr(1, DType.f32), 0)
        scale = ex.apply("div", 1, ex.select(ex.apply("lt", total, floor), floor, total))
        scale = b.let(ex.select(ex.apply("eq", total, total) if op.zero_nan else None, scale, 0))

        def write(i: Index) -> None:
            mixed = whole.mixing.sums.load(row, i)
            self.frame.write((*self.head, self.first + row, i), ex.mul(mixed, scale))

        vector_for(b, whole.features, self.frame.lanes, write)


def _is_nan(x: Expr) -> Expr:
    return ex.apply("ne", x, x)
