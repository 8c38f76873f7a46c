"""Attention as one kernel, whose memory does not grow with the number of keys.

Each lane of a vector is one query, so the softmax has no sums across lanes. For each block of one
head's keys and values, a task goes through its *panels* of queries: a few vectors, which are
scored together, and then weighed and mixed one by one, all in the first-level cache.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from treadle.graph.nodes import Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.attention import exponential
from treadle.kernels.cpu import tiling
from treadle.kernels.cpu.attention import operands, products
from treadle.kernels.cpu.attention.lookahead import Lookahead
from treadle.kernels.cpu.attention.operands import Matrix, chosen
from treadle.kernels.cpu.attention.spans import Seen
from treadle.kernels.cpu.attention.task import CHUNK, Block, Task
from treadle.kernels.cpu.attention.weighing import NO_SCORE, weighing_function
from treadle.kernels.cpu.dots import F32
from treadle.kernels.cpu.tiling import TileShape, named
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import vector_for, vector_tile


def build(frame: Frame) -> None:
    b, task = frame.b, Task(frame)
    first, stop = task.find_blocks()
    if task.earlier:
        with b.if_(task.is_chunked):
            task.earlier.clear(task.turns * task.width)
    with b.loop("block", stop, first) as number:
        block = Block(task, number, ex.less(number, first + 1), ex.less(stop - 2, number))
        with b.loop("turn", task.turns) as turn:
            _Panel(block, turn).build()


class _Panel:
    """The steps that take a few vectors of queries through one block of keys."""

    def __init__(self, block: Block, turn: Index) -> None:
        self.block, self.task, self.turn = block, block.task, turn
        task = self.task
        self.frame, self.b, self.op = task.frame, task.b, task.op
        self.first, self.vectors = task.panel_at(turn)
        held = named(self.b, turn * task.is_held, "held")
        self.turned, self.slot = task.turned[held], held * task.width
        self.next_queries, self.results = self._fetch_queries(), self._fetch_results()

    def _fetch_queries(self) -> Lookahead:
        task, block = self.task, self.block
        is_final = ex.less(task.turns - 2, self.turn)
        first = task.first_query(chosen(task.b, is_final, 0, self.turn + 1))
        is_wanted = ex.select(is_final, _truth(block.is_last), _truth(block.is_first))
        count = chosen(task.b, is_wanted, ix.minimum(task.width, task.queries), 0)
        rows = task.query_rows(task.head_after(is_final), first, count)
        return Lookahead(self.frame, rows.in_memory(), block.rows_per_step)

    def _fetch_results(self) -> Lookahead:
        task, frame = self.task, self.frame
        count = chosen(task.b, self._may_end(), ix.minimum(task.width, task.queries), 0)
        rows = operands.rows_at(
            lambda row, i: frame.locate_result((*task.head, self.first + row, i)),
            (count, task.features),
        )
        return Lookahead(frame, rows, self.block.rows_per_step)

    def _may_end(self) -> Expr | None:
        if self.task.seen is None:
            return self.block.is_last
        stop, first = self._seen(0).stop, self.block.first
        return ex.both(ex.less(first, stop), ex.less(stop, first + self.task.block_keys + 1))

    def _seen(self, vector: Index) -> Seen:
        task = self.task
        if task.seen is None:
            return Seen(0, task.keys)
        return task.seen[self.turn * task.scoring.vectors + vector]

    def build(self) -> None:
        b, task, block, lanes = self.b, self.task, self.block, self.frame.lanes
        with b.if_(block.is_first), b.loop("vector", self.vectors) as vector:
            rows = task.query_rows(task.head, *task.vector_at(self.first, vector))
            turned = _from(self.turned, 0, vector * lanes)
            operands.copy_turned(rows, task.dot, turned, self.op.scale)
            b.write(task.largest, [self.slot + vector * lanes], _vector_of(NO_SCORE, lanes))
        for column in range(0, task.width if task.finds_peaks else 0, lanes):
            b.write(task.peaks, [column], _vector_of(NO_SCORE, lanes))
        scored = self._score_together()
        with b.loop("vector", self.vectors) as vector:
            whole = self._seen(vector)
            is_seen, is_first, is_last = block.place_in(whole)
            with b.if_(is_seen):
                seen = whole.within(b, block.first, block.count)
                start = named(b, ix.maximum(scored, seen.start // task.scoring.rows), "tile")
                self._score(vector, 1, start, ix.ceildiv(seen.stop, task.scoring.rows))
                self._finish(vector, seen, is_first, is_last)

    def _score_together(self) -> Index:
        """Gives the tile of keys at which some vector stopped."""
        b, block, shape = self.b, self.block, self.task.scoring
        if shape.vectors == 1:
            return 0
        scored = b.variable(ex.as_expr(0), "scored")
        with b.if_(ex.less(shape.vectors - 1, self.vectors)):
            each = [self._seen(n) for n in range(shape.vectors)]
            start, stop = each[0].start, each[0].stop
            for other in each[1:]:
                start, stop = ix.minimum(start, other.start), ix.minimum(stop, other.stop)
            seen = replace(each[0], start=start, stop=stop).within(b, block.first, block.count)
            tiles = named(b, ix.ceildiv(seen.stop, shape.rows), "tiles")
            self._score(0, shape.vectors, seen.start // shape.rows, tiles)
            b.assign(scored, tiles)
        return b.symbol(scored, "scored")

    def _score(self, vector: Index, vectors: int, start: Index, stop: Index) -> None:
        """`start` and `stop` count tiles."""
        b, task, column = self.b, self.task, vector * self.frame.lanes
        shape = TileShape(task.scoring.rows, vectors)
        peaks = task.peaks.address(column) if task.finds_peaks else None
        with b.loop("tile", stop, start) as tile:
            self.results.step()
            self.next_queries.step()
            key, count = tile * shape.rows, self.block.count
            if count % shape.rows != 0:
                # The last tile overlaps the one before, and so reads no key that is not there.
                key = b.symbol(ix.maximum(ix.minimum(key, count - shape.rows), 0), "key")
            place = task.scores.buffer.position((key, column))
            sums = task.scores.tile(place, shape.rows, vectors * self.frame.lanes)
            with tiling.in_calls(b, task.words) as (nth, k, depth):
                factors = _from(self.block.keys, key, k), _from(self.turned, k, column)
                products.multiply(
                    self.frame, task.dot, shape, factors, depth, sums, nth, peaks=peaks
                )
                task.scores.end_call(sums, nth)

    def _finish(
        self, vector: Index, seen: Seen, is_first: Expr | None, is_last: Expr | None
    ) -> None:
        """Everything that follows the scores of one vector."""
        b, task, frame, lanes = self.b, self.task, self.frame, self.frame.lanes
        first, count = task.vector_at(self.first, vector)
        scores, slot = _from(task.scores.buffer, 0, vector * lanes), self.slot + vector * lanes
        if task.is_masked:
            with seen.each_masked(b) as (start, keys):
                self._mask(
                    _from(scores, start, 0), (first, self.block.first + start), (count, keys)
                )
        adds = chosen(task.b, is_first, 0, self.block.number % CHUNK)
        with b.if_(ex.less(adds, 1)):
            b.write(task.totals, [slot], _vector_of(0, lanes))
        weigh = weighing_function(lanes, task.width, exponential(frame), task.dot, self.op.zero_nan)
        state = task.largest.address(slot), task.totals.address(slot), task.factors.pointer
        rest = task.peaks.address(vector * lanes), seen.stop - seen.start, self._has_peaks(seen)
        b.call(frame.callee(weigh), scores.address(seen.start, 0), *state, *rest)
        self._mix(_from(scores, seen.start, 0), seen, slot, count, adds)
        if task.earlier:
            ends = ex.less(CHUNK - 2, self.block.number % CHUNK)
            with (
                b.if_(ex.both(task.is_chunked, ex.either(ends, is_last))),
                b.loop("row", count) as row,
            ):
                task.earlier.merge(slot + row, task.largest, task.totals, task.mixed)
        with b.if_(is_last):
            self._write(slot, first, count)

    def _has_peaks(self, seen: Seen) -> Index:
        """1 if the scores that were made are just the block's, and no mask changes any. Else 0."""
        task, count = self.task, self.block.count
        if not task.finds_peaks:
            return 0
        plain = seen.plain[1] - seen.plain[0] if seen.plain else count
        fills_tile = ex.less(task.scoring.rows - 1, count)
        return chosen(self.b, ex.both(fills_tile, ex.less(count - 1, plain)), 1, 0)

    def _mask(
        self, scores: Buffer, corner: tuple[Index, Index], shape: tuple[Index, Index]
    ) -> None:
        """`corner` and `shape` are in queries and keys."""
        b, frame, op = self.b, self.frame, self.op

        def reader(value: Value) -> Callable[[Index, Index], Expr]:
            matrix = Matrix(
                frame, value, lambda i, j: (*self.task.head, corner[0] + i, corner[1] + j), shape
            )
            if matrix.far_loads(0) == 0:
                return lambda query, key: frame.read(value, matrix.indices(query, key))
            turned = frame.scratch("mask", [scores.shape[0], frame.lanes])
            operands.copy_turned(matrix, F32, turned)
            return lambda query, key: turned.load(key, query)

        masks = frame.node.inputs[3:]
        bias = reader(masks[0]) if op.has_bias else None
        keep = reader(masks[op.has_bias]) if op.fill is not None else None

        def apply(query: Index) -> None:
            with b.loop("key", shape[1]) as key:
                score = scores.load(key, query)
                if keep and op.fill is not None:
                    score = ex.select(ex.convert(keep(query, key), DType.bool_), score, op.fill)
                if bias:
                    score = ex.add(score, ex.convert(bias(query, key), DType.f32))
                b.write(scores, [key, query], score)

        vector_for(b, shape[0], frame.lanes, apply)

    def _mix(self, weights: Buffer, seen: Seen, slot: Index, count: Index, adds: Index) -> None:
        b, task, lanes, group = self.b, self.task, self.frame.lanes, self.task.dot.group
        depth = named(b, ix.ceildiv(seen.stop - seen.start, group), "words")
        by_query = replace(weights, shape=weights.shape[::-1], strides=weights.strides[::-1])

        def down(panel: Index, shape: TileShape) -> None:
            values = _from(self.block.values[panel], seen.start // group, 0)
            with b.loop("tile", ix.ceildiv(count, shape.rows)) as tile:
                self.block.next_values.step()
                self.block.next_keys.step()
                row = tile * shape.rows
                sums = _from(task.mixed, slot + row, panel * task.mixing.vectors * lanes)
                factors, fading = (_from(by_query, row, 0), values), task.factors.address(row)
                products.multiply(
                    self.frame, task.dot, shape, factors, depth, sums, adds, fading=fading
                )

        vectors = ix.ceildiv(task.features, lanes)
        whole, rest = vectors // task.mixing.vectors, vectors % task.mixing.vectors
        if not isinstance(rest, int):
            whole, rest = task.values.shape[0], 0
        with b.loop("panel", whole) as panel:
            down(panel, task.mixing)
        if rest:
            down(whole, replace(task.mixing, vectors=rest))

    def _write(self, slot: Index, first: Index, count: Index) -> None:
        b, task, op, lanes = self.b, self.task, self.op, self.frame.lanes
        total = b.let(task.totals.load(slot, lanes=lanes), "total")
        # The largest weight is 1. A total of 0 makes the result NaN, unless this raises it.
        gives_zeros = None if op.zero_masked or op.zero_nan else ex.less(task.keys, 1)
        floor = ex.splat(ex.select(gives_zeros, ex.as_expr(1, DType.f32), 0), lanes)
        scale = ex.apply("div", 1, ex.select(ex.apply("lt", total, floor), floor, total))
        is_number = ex.apply("eq", total, total) if op.zero_nan else None
        b.write(task.factors, [0], ex.select(is_number, scale, 0))
        with b.loop("row", count) as row:
            scale = b.let(task.factors.load(row), "scale")

            def write(i: Index) -> None:
                mixed = task.mixed.load(slot + row, i)
                self.frame.write((*task.head, first + row, i), ex.mul(mixed, scale))

            vector_tile(b, task.features, lanes, write)


def _from(matrix: Buffer, row: Index, column: Index) -> Buffer:
    return replace(matrix, offset=matrix.position((row, column)))


def _vector_of(number: float, lanes: int) -> Expr:
    return ex.splat(ex.as_expr(number, DType.f32), lanes)


def _truth(condition: Expr | None) -> Expr:
    return ex.as_expr(1, DType.bool_) if condition is None else condition
