"""What one task of an attention is given, the memory that it holds, and its blocks of keys."""

from __future__ import annotations

from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels.cpu import tiling
from treadle.kernels.cpu.attention import operands, products
from treadle.kernels.cpu.attention.lookahead import Lookahead
from treadle.kernels.cpu.attention.operands import Matrix, chosen
from treadle.kernels.cpu.attention.spans import Seen, SeenTable
from treadle.kernels.cpu.attention.weighing import Earlier
from treadle.kernels.cpu.dealing import dealt, threads_for
from treadle.kernels.cpu.dots import F32, choose_dot
from treadle.kernels.cpu.tiling import DeepSums, named
from treadle.kernels.frame import Frame

#: For so few, rounding the keys and values to bf16 costs more than it saves.
_MOST_UNROUNDED_QUERIES = 8
#: Copying the keys and values again after so many queries costs about 1%.
_MOST_TASK_QUERIES = 512
#: For so few panels, keys are read where they lie.
_MOST_TURNS_BY_FAR_KEYS = 8
#: The sums of so many blocks are added in f32.
CHUNK = 64


class Task:
    """Some panels of one head. A *turn* counts among them, and a *slot* among their queries."""

    def __init__(self, frame: Frame) -> None:
        op, (q, _, v, *_) = frame.node.op, frame.node.inputs
        assert isinstance(op, g.Attention)
        self.frame, self.b, self.op, lanes = frame, frame.b, op, frame.lanes
        *self.head_shape, self.queries, self.depth = q.shape
        self.keys, self.features = v.shape[-2:]
        self.dot = choose_dot(frame.target, frame.machine.precision, DType.f32)
        if ix.at_most(self.queries, _MOST_UNROUNDED_QUERIES):
            self.dot = F32
        self.scoring = products.scoring_tile(frame, self.queries)
        self.mixing = products.mixing_tile(frame, self.queries, self.features)
        self.width = self.scoring.vectors * lanes
        self.words = ix.ceildiv(self.depth, self.dot.group)
        self.block_keys = self._choose_block()
        self.blocks = ix.maximum(ix.ceildiv(self.keys, self.block_keys), 1)
        self.is_chunked = ex.less(CHUNK, self.blocks)
        self._deal()
        self._allocate()

    def _choose_block(self) -> int:
        """A panel of the values stays in the first-level cache, beside the scores and the sums."""
        per_key = 4 * self.mixing.vectors * self.frame.lanes // self.dot.group + 4 * self.width
        return self.frame.pick("block", 128 if per_key <= 256 else 64, (32, 64, 128))

    def _deal(self) -> None:
        frame, b, heads = self.frame, self.b, ix.product(self.head_shape)
        vectors = ix.ceildiv(self.queries, frame.lanes)
        work = heads * vectors * frame.lanes * self.keys * (self.depth + self.features)
        threads = threads_for(frame, work)
        # With too few whole panels to go round, each has one vector.
        spare = ix.minimum(heads * vectors // (2 * self.scoring.vectors * (threads - 1) + 1), 1)
        together = 1 + (self.scoring.vectors - 1) * spare
        self.panels = ix.ceildiv(vectors, together)
        self.most_turns = max(_MOST_TASK_QUERIES // self.width, 1)
        number, self.first_turn, self.turns = dealt(
            frame, threads, heads, self.panels, self.most_turns
        )
        self.together, self.panels = (named(b, n, "count") for n in (together, self.panels))
        self.head, self.next_head = (
            tuple(named(b, i, "head") for i in ix.unravel(n, self.head_shape))
            for n in (number, number + 1)
        )

    def _allocate(self) -> None:
        frame, lanes, group = self.frame, self.frame.lanes, self.dot.group
        keys = ix.round_up(ix.minimum(self.keys, self.block_keys), max(lanes, self.scoring.rows))
        words, columns = ix.round_up(self.words, lanes), self.mixing.vectors * lanes
        self.key_rows = frame.scratch("keys", [keys, words])
        shape = ix.ceildiv(self.features, columns), ix.round_up(keys // group, lanes), columns
        self.values = frame.scratch("values", shape)
        self.scores = DeepSums(frame, "scores", (keys, self.width), tiling.count_calls(self.words))
        #: For each query of one vector, what its sums are next multiplied by.
        self.factors = frame.scratch("factors", [lanes])
        #: The largest of a panel's scores, before any mask.
        self.peaks = frame.scratch("peaks", [self.width])
        self.is_masked = self.op.has_bias or self.op.fill is not None
        is_one_call = tiling.count_calls(self.words) == 1
        self.finds_peaks = is_one_call and (self.op.has_spans or not self.is_masked)
        # With one block, each panel is done before the next starts, and all use the same memory.
        self.is_held = ix.minimum(self.blocks - 1, 1)
        turns = ix.minimum(ix.ceildiv(self.queries, lanes), self.most_turns)
        held = 1 + self.is_held * (turns - 1)
        self.turned = frame.scratch("queries", [held, words, self.width])
        slots = held * self.width
        self.mixed = frame.scratch("mixed", [slots, shape[0] * columns])
        self.largest, self.totals = (frame.scratch(x, [slots]) for x in ("largest", "totals"))
        self.earlier = None
        if self.is_chunked is not ex.FALSE:
            needed = ix.minimum((self.blocks - 1) // CHUNK, 1)
            self.earlier = Earlier(frame, needed * slots, self.features)
        self.seen = None
        if self.op.has_spans:
            step = max(lanes, self.scoring.rows)
            self.seen = SeenTable(frame, turns * self.scoring.vectors, self.keys, step)

    def find_blocks(self) -> tuple[Index, Index]:
        """The first that any query sees, and the one after the last. There is at least one."""
        b = self.b
        if self.seen is None:
            return 0, self.blocks
        with b.loop("turn", self.turns) as turn:
            first, vectors = self.panel_at(turn)
            with b.loop("vector", vectors) as vector:
                place = turn * self.scoring.vectors + vector
                self.seen.fill(place, self.head, *self.vector_at(first, vector))
        start, stop = (b.symbol(key, "key") for key in (self.seen.start, self.seen.stop))
        first = b.symbol(start // self.block_keys, "first")
        return first, b.symbol(ix.maximum(ix.ceildiv(stop, self.block_keys), first + 1), "stop")

    def first_query(self, turn: Index) -> Index:
        """Under a causal mask, turns from both ends make every run of them cost the same."""
        panel = self.first_turn + turn
        if self.op.has_spans:
            panel = panel // 2 + panel % 2 * (self.panels - 1 - panel // 2 * 2)
        return self.b.symbol(panel * self.together, "vector") * self.frame.lanes

    def panel_at(self, turn: Index) -> tuple[Index, Index]:
        """Its first query, and its vectors."""
        first, most = self.first_query(turn), self.scoring.vectors
        left = ix.ceildiv(self.queries - first, self.frame.lanes)
        return first, 1 if most == 1 else self.b.symbol(
            ix.minimum(left, self.together), "vectors", 1, most
        )

    def vector_at(self, first: Index, vector: Index) -> tuple[Index, Index]:
        """Its first query, and how many it has."""
        lanes = self.frame.lanes
        first += vector * lanes
        if self.queries % lanes == 0:
            return first, lanes
        if ix.at_most(self.queries, lanes):
            return first, self.queries
        return first, self.b.symbol(ix.minimum(self.queries - first, lanes), "queries", 1, lanes)

    def query_rows(self, head: Shape, first: Index, count: Index) -> Matrix:
        q = self.frame.node.inputs[0]
        return Matrix(self.frame, q, lambda row, i: (*head, first + row, i), (count, self.depth))

    def key_and_value_rows(self, head: Shape, first: Index, count: Index) -> tuple[Matrix, Matrix]:
        frame, (k, v) = self.frame, self.frame.node.inputs[1:3]
        shape = count, self.depth
        return (
            Matrix(frame, k, lambda row, i: (*head, i, first + row), shape),
            Matrix(frame, v, lambda row, i: (*head, first + row, i), (count, self.features)),
        )

    def head_after(self, is_done: Expr | None) -> Shape:
        return tuple(
            chosen(self.b, is_done, *pair) for pair in zip(self.next_head, self.head, strict=True)
        )


class Block:
    """Some keys and values, ready for the products. The next are fetched meanwhile."""

    def __init__(
        self, task: Task, number: Index, is_first: Expr | None, is_last: Expr | None
    ) -> None:
        self.task, self.number, self.is_first, self.is_last = task, number, is_first, is_last
        b, self.first, self.count = (
            task.b,
            number * task.block_keys,
            self._count(number * task.block_keys),
        )
        keys, values = task.key_and_value_rows(task.head, self.first, self.count)
        are_reused = ex.less(_MOST_TURNS_BY_FAR_KEYS, task.turns)
        self.keys = operands.as_rows(keys, task.dot, task.key_rows, task.scoring.rows, are_reused)
        # Values are read much faster, and rows that are far apart share few cache sets.
        self.values = operands.as_panels(values, task.dot, task.values, ex.less(1, task.turns))

        first = chosen(task.b, is_last, 0, self.first + task.block_keys)
        count = self._count(first)
        mixings = task.turns * (task.width // task.mixing.rows) * task.values.shape[0]
        # Under a causal mask, a block is of no use to half of the panels.
        per_step = (1 + task.op.has_spans) * count // mixings + 1
        self.next_keys, self.next_values = (
            Lookahead(task.frame, each.in_memory(), per_step)
            for each in task.key_and_value_rows(task.head_after(is_last), first, count)
        )
        tiles = ix.maximum(ix.ceildiv(self.count, task.scoring.rows) // (1 + task.op.has_spans), 1)
        #: For fetching a panel's worth of rows during its scoring.
        self.rows_per_step = named(b, ix.ceildiv(task.width, tiles), "rows")

    def place_in(self, seen: Seen) -> tuple[Expr | None, Expr | None, Expr | None]:
        """Whether it is among the blocks of some keys, and whether the first, and the last."""
        if self.task.seen is None:
            return None, self.is_first, self.is_last
        b, size, number = self.task.b, self.task.block_keys, self.number
        first = b.symbol(seen.start // size, "block")
        last = b.symbol(ix.maximum(ix.ceildiv(seen.stop, size) - 1, first), "block")
        is_among = ex.both(ex.less(first - 1, number), ex.less(number, last + 1))
        return is_among, ex.less(number, first + 1), ex.less(last - 1, number)

    def _count(self, first: Index) -> Index:
        task = self.task
        if task.blocks == 1:
            return task.keys
        if task.keys % task.block_keys == 0:
            return task.block_keys
        return task.b.symbol(
            ix.minimum(task.keys - first, task.block_keys), "keys", 0, task.block_keys
        )
