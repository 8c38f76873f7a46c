"""Attention whose scores and weights never leave the registers.

Each wave takes 16 queries past the keys, a block at a time, while the next block is copied. The
sums of one `mma` lie as the left operand of the next does, so scores become weights in place.
"""

from __future__ import annotations

import math
from functools import partial, reduce

from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Const, Expr, Type, pointer_to
from treadle.kernels.attention import key_and_value, masked, may_skip_blocks
from treadle.kernels.frame import Frame
from treadle.kernels.gpu.gemm.registers import join
from treadle.kernels.gpu.gemm.staging import bounded
from treadle.kernels.gpu.gemm.tiling import CROWDED_CHAIN
from treadle.kernels.gpu.operands import multiplied_as, vector_width, width_of
from treadle.kernels.gpu.pipelined.copies import copies_for
from treadle.kernels.gpu.pipelined.product import HALVES
from treadle.kernels.gpu.pipelined.sums import THREADS_PER_ROW, WaveSums, drained_elements
from treadle.kernels.gpu.pipelined.tiles import ROW, Copier, Tile
from treadle.kernels.product import strided
from treadle.kernels.sums import LONGEST_CHAIN, Totals
from treadle.loops.vectorize import Lanes
from treadle.targets import ptx

QUERIES = KEYS = ROW
THREADS = QUERIES * THREADS_PER_ROW
#: Of the depth and of the features. A wave holds its queries and what it has mixed in registers.
WIDEST_HEAD = 128
F32 = DType.f32


def suits(frame: Frame) -> bool:
    q, _, v, *_ = frame.node.inputs
    fits = all(isinstance(n, int) and n <= WIDEST_HEAD for n in (q.shape[-1], v.shape[-1]))
    return fits and ptx.has(frame.target, "copy") and multiplied_as(frame) in HALVES


def build(frame: Frame) -> None:
    b, (q, _, v, *_), dtype = frame.b, frame.node.inputs, multiplied_as(frame)
    *head_shape, queries, _ = q.shape
    keys, (depth, features) = v.shape[-2], (ix.evaluate(x.shape[-1], {}) for x in (q, v))
    grid = *head_shape, ix.ceildiv(queries, QUERIES)
    task, thread = frame.split_into_workgroups(ix.product(grid), THREADS)
    places = zip(ix.unravel(task, grid), grid, strict=True)
    *head, down = (bounded(b, at, "block", size) for at, size in places)
    top, blocks = down * QUERIES, ix.ceildiv(keys, KEYS)

    views = (
        strided(frame, q, lambda _, line, i: (*head, line, i), (-2, -1)),
        *key_and_value(frame, tuple(head)),
    )
    copies = copies_for(b, frame.target, thread)
    query, key, value = (Copier(copies, x, width_of(x), ROW, THREADS) for x in views)
    deep, wide = -(-depth // ROW), -(-features // ROW)
    columns = -(-features // 16) * 16
    drained = drained_elements(QUERIES, columns) * q.dtype.size // dtype.size
    capacity = max((3 * deep + 2 * wide) * ROW * ROW, drained)
    shared = b.allocate(dtype, [capacity], "tiles", "shared").pointer

    def tile(number: Index, copier: Copier) -> Tile:
        return Tile(ex.address(shared, number * ROW * ROW), copier.along_depth)

    def tiles_of(block: Index) -> tuple[list[Tile], Tile]:
        first = deep + bounded(b, block % 2, "stage", 2) * (deep + wide)
        return [tile(first + n, key) for n in range(deep)], tile(first + deep, value)

    def start(block: Index) -> None:
        if not ix.at_most(blocks, block):
            with b.if_(ex.less(block, blocks)):
                of_keys, of_values = tiles_of(block := bounded(b, block, "next", blocks))
                for n, each in enumerate(of_keys):
                    key.copy(each.pointer, 0, (block * KEYS, n * ROW), (keys, depth))
                for line in range(0, features, ROW):
                    pointer = of_values.from_line(line).pointer
                    value.copy(pointer, 0, (line, block * KEYS), (features, keys))
        copies.commit()

    for n in range(deep):
        query.copy(tile(n, query).pointer, 0, (top, n * ROW), (queries, depth))
    start(0)
    mixed = WaveSums(b, (QUERIES, columns), thread, across=1)
    softmax = _Softmax(frame, mixed, (*head, top + mixed.row))
    with softmax.totals.loop("keys", blocks, LONGEST_CHAIN // KEYS) as block:
        copies.wait(0)
        b.barrier()
        start(block + 1)
        of_keys, of_values = tiles_of(block)
        with b.if_(softmax.any_counts(block * KEYS)):
            scores = WaveSums(b, (QUERIES, KEYS), thread, across=1)
            for k in range(0, depth, 16):
                lefts = scores.fragments(tile(k // ROW, query), k % ROW)
                scores.multiply(lefts, of_keys[k // ROW], k % ROW)
            for number, weights in enumerate(softmax.weigh(scores, block * KEYS)):
                mixed.multiply([b.let(ex.convert(weights, dtype))], of_values, 16 * number)
    copies.wait(0)
    softmax.normalize()
    mixed.drain(
        ex.reinterpret(shared, pointer_to(q.dtype, "shared")),
        vector_width(features, q.dtype),
        (queries - top, features),
        lambda row, column, total: frame.write((*head, top + row, column), total),
    )


class _Softmax:
    """The running softmax of a thread's two queries. A vector of two lanes holds one of each."""

    def __init__(self, frame: Frame, mixed: WaveSums, query: Shape) -> None:
        b, op = frame.b, frame.node.op
        assert isinstance(op, g.Attention)
        self._frame, self._op, self._mixed, self._query = frame, op, mixed, query
        self._queries, self._keys = (frame.node.inputs[n].shape[-2] for n in (0, 2))
        self._largest = b.variable(Const(Type(F32, 2), F32.lowest), "largest")
        #: Of this thread's own weights.
        self._total = b.variable(Const(Type(F32, 2), 0), "total")
        parts = [*mixed.vectors.values(), self._total]
        self.totals = Totals(b, parts, self._keys, longest=CROWDED_CHAIN)

    def any_counts(self, first_key: Index) -> Expr | None:
        """False where the masks give the whole wave minus infinity, whatever its products are."""
        if not may_skip_blocks(self._frame):
            return None
        b, zeros = self._frame.b, Const(Type(F32, 2), 0)
        pairs = [
            self._scores(row, first_key + column, zeros)
            for row in (0, 8)
            for column in range(0, KEYS, 8)
        ]
        largest = ex.reduce_lanes("max", reduce(partial(ex.apply, "max"), pairs))
        return b.let(ex.apply("ne", self._across("max", largest, 32), F32.lowest))

    def weigh(self, products: WaveSums, first_key: Index) -> list[Expr]:
        """The weights of each 16 keys, as left operands. What has been mixed is rescaled."""
        b = self._frame.b
        pairs = [self._scores(row, first_key + at, pair) for row, at, pair in products.pairs()]
        scores = b.let(join([(pair, lane) for pair in pairs for lane in (0, 1)]))
        own = ex.apply("max", self._largest, _by_query("max", scores))
        if self.totals.is_long:
            # Each factor but 1 rounds, so slowly rising scores must not bring one for every block.
            own = ex.select(ex.less(first_key, LONGEST_CHAIN), b.let(own), ex.apply("ceil", own))
        largest = self._across_sharers("max", own)
        # While every score is minus infinity, the weights must be 0 and not NaN.
        shift = b.let(ex.select(ex.apply("ne", largest, F32.lowest), largest, 0), "shift")
        weights = self._exp(ex.sub(scores, _spread(shift, scores.type.lanes)))
        factor = self._exp(ex.sub(self._largest, shift))
        self.totals.scale(self._total, factor)
        b.assign(self._total, ex.add(self._total, _by_query("add", weights)))
        b.assign(self._largest, largest)
        if self._op.zero_nan:
            # The total keeps a NaN of the scores, and what is mixed only one of the values.
            weights, factor = (ex.select(ex.apply("eq", x, x), x, 1) for x in (weights, factor))
        weights, factor = b.let(weights), b.let(_spread(factor, 4))
        for vector in self._mixed.vectors.values():
            self.totals.scale(vector, factor)
        firsts = range(0, weights.type.lanes, 8)
        return [ex.shuffle(weights, weights, tuple(range(n, n + 8))) for n in firsts]

    def normalize(self) -> None:
        """A total of 0 means no keys, or no key that counts."""
        b, op, total = self._frame.b, self._op, self._across_sharers("add", self._total)
        counts = ex.less(0, self._keys)
        if op.zero_nan or op.zero_masked:
            counts = ex.apply("lt" if op.zero_nan else "ne", 0, total)
        factor = b.let(_spread(b.let(ex.select(counts, ex.apply("div", 1, total), 0)), 4))
        for vector in self._mixed.vectors.values():
            b.assign(vector, ex.mul(vector, factor))

    def _scores(self, row: int, key: Index, products: Expr) -> Expr:
        """Of two neighbouring keys. Both are counted from this thread's own."""
        *head, query = *self._query[:-1], self._query[-1] + row
        first = key + self._mixed.column

        def score(key: Index, product: Expr) -> Expr:
            exists = ex.less(first if self._keys % 2 == 0 else key, self._keys)
            guard = ex.both(ex.less(query, self._queries), exists)
            scaled = ex.mul(product, self._op.scale)
            result = masked(self._frame, (*head, query, key), scaled, guard)
            return ex.select(exists, result, F32.lowest)

        return Lanes(self._frame.b, 2, first).map(score, products)

    def _exp(self, x: Expr) -> Expr:
        """The hardware's own is far more exact than the 16 bits that a weight keeps."""
        if self._frame.machine.math == "strict":
            return self._frame.b.let(ex.apply("exp", x))
        name, power = f"llvm.exp2.v{x.type.lanes}f32", ex.mul(x, math.log2(math.e))
        return self._frame.b.let(ir.Intrinsic(x.type, name, (power,)))

    def _across_sharers(self, operation: str, pair: Expr) -> Expr:
        b, pair = self._frame.b, self._frame.b.let(pair)
        halves = [self._across(operation, ex.shuffle(pair, pair, (n,)), 4) for n in (0, 1)]
        return b.let(join([(each, 0) for each in halves]))

    def _across(self, operation: str, value: Expr, lanes: int) -> Expr:
        b = self._frame.b
        for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
            value = b.let(value)
            partner = b.symbol(ex.apply("xor", self._mixed.lane, distance), "partner", 0, 31)
            value = ex.apply(operation, value, b.exchange(value, partner))
        return b.let(value)


def _spread(pair: Expr, lanes: int) -> Expr:
    """Each query's lane of the pair, wherever a vector of sums has that query."""
    return ex.shuffle(pair, pair, tuple(lane // 2 % 2 for lane in range(lanes)))


def _by_query(operation: str, sums: Expr) -> Expr:
    owns = (tuple(n for n in range(sums.type.lanes) if n // 2 % 2 == row) for row in (0, 1))
    return join([(ex.reduce_lanes(operation, ex.shuffle(sums, sums, own)), 0) for own in owns])
