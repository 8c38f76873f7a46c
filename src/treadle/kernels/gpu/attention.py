"""Attention as one kernel, with an online softmax: scores never reach global memory.

A workgroup takes a block of queries past the keys, a block at a time. For each query it keeps
the largest score so far and the sum of the weights, and it rescales what it has mixed whenever
the largest grows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Const, Expr, Type
from treadle.kernels.attention import exponential, key_and_value, masked, may_skip_blocks
from treadle.kernels.frame import Frame
from treadle.kernels.gpu.gemm import Tiling
from treadle.kernels.gpu.gemm.choice import fit_vectors, instruction_for, spread, typical
from treadle.kernels.gpu.gemm.kernel import drain
from treadle.kernels.gpu.gemm.registers import new_sums
from treadle.kernels.gpu.gemm.staging import SharedTile, Stager, bounded
from treadle.kernels.gpu.operands import may_flush, multiplied_as, vector_width, width_of
from treadle.kernels.gpu.pipelined import attention as pipelined
from treadle.kernels.product import View, strided
from treadle.kernels.sums import LONGEST_CHAIN, Totals
from treadle.loops.vectorize import Lanes

#: A block of each, with up to 64 of the depth and of the features, fits in 48 KiB.
QUERIES, KEYS = 32, 32
#: Neighbouring lanes that share one query's scores.
SHARERS = 8
THREADS, OWN_KEYS = QUERIES * SHARERS, KEYS // SHARERS
F32 = DType.f32


def build(frame: Frame) -> None:
    if pipelined.suits(frame):
        pipelined.build(frame)
        return
    b, (q, _, v, *_) = frame.b, frame.node.inputs
    *head_shape, queries, depth = q.shape
    keys, features = v.shape[-2:]
    dtype = multiplied_as(frame)
    grid = *head_shape, ix.ceildiv(queries, QUERIES), ix.ceildiv(features, _block(features))
    task, thread = frame.split_into_workgroups(ix.product(grid), THREADS)
    *head, down, across = (
        bounded(b, at, "block", size) for at, size in zip(ix.unravel(task, grid), grid, strict=True)
    )
    top, left = down * QUERIES, across * _block(features)

    query = strided(frame, q, lambda _, line, i: (*head, line, i), (-2, -1))
    key, value = key_and_value(frame, tuple(head))
    scoring_axes = query.along_depth, key.along_depth
    mixing_axes = True, value.along_depth
    scoring = _tiling(frame, KEYS, _block(depth))
    scoring = fit_vectors(scoring, scoring_axes, (width_of(query), width_of(key), 1))
    mixing = _tiling(frame, _block(features), KEYS)
    mixing = fit_vectors(mixing, mixing_axes, (1, width_of(value), vector_width(features, F32)))
    query_tile, stage_queries = _staged(frame, query, scoring, 0, (queries, depth), thread)
    key_tile, stage_keys = _staged(frame, key, scoring, 1, (keys, depth), thread)
    value_tile, stage_values = _staged(frame, value, mixing, 1, (features, keys), thread)
    softmax = _Softmax(frame, thread, (*head, top), scoring, mixing)
    mixed = new_sums(b, mixing, dtype, mixing_axes, thread)

    steps = ix.ceildiv(depth, scoring.depth)
    if steps == 1:
        stage_queries(top, 0)
    totals = mixed.totals(keys, softmax.total)
    with totals.loop("keys", ix.ceildiv(keys, KEYS), mixed.steps_per_block) as block:
        with b.if_(softmax.any_counts(block)):
            scores = new_sums(b, scoring, dtype, scoring_axes, thread)
            with scores.totals(depth).loop("step", steps, scores.steps_per_block) as step:
                if steps != 1:
                    b.barrier()
                    stage_queries(top, step * scoring.depth)
                stage_keys(block * KEYS, step * scoring.depth)
                b.barrier()
                scores.accumulate(query_tile, key_tile)
            scores.store(
                softmax.scores,
                scores.part * QUERIES * softmax.stride,
                softmax.stride,
                range(QUERIES),
            )
            b.barrier()
            stage_values(left, block * KEYS)
            softmax.weigh(totals, block * KEYS)
            b.barrier()
            mixed.scale_rows(totals, softmax.factors.load)
            mixed.accumulate(softmax.weights, value_tile)

    def write(row: Index, column: Index, total: Expr) -> None:
        element = ex.convert(softmax.normalized(row, total), q.dtype)
        frame.write((*head, top + row, left + column), element)

    softmax.finish()
    limits = queries - top, features - left
    drain(mixed, softmax.scores, softmax.capacity, mixing.band(True), thread, limits, write)


def _block(size: Index) -> int:
    return 32 if typical(size) <= 32 else 64


def _tiling(frame: Frame, columns: int, depth: int) -> Tiling:
    """Both products need every thread, so waves that are left over split the depth."""
    assert frame.target.gpu
    dtype = multiplied_as(frame)
    matrix = instruction_for(frame.target.gpu, dtype, may_flush(frame))
    tiling = spread((QUERIES, columns), THREADS, matrix, dtype)
    return replace(tiling, depth=depth, local_split=THREADS // tiling.threads)


def _staged(
    frame: Frame, view: View, tiling: Tiling, side: int, limits: Shape, thread: Index
) -> tuple[SharedTile, Callable[[Index, Index], None]]:
    """A shared tile, and what fills it from a line and a k on, within `limits`."""
    b, shape = frame.b, (tiling.tile[side], tiling.depth)
    size = tiling.staged(side, view.along_depth)
    pointer = b.allocate(multiplied_as(frame), [size], "tile", "shared").pointer
    tile = SharedTile(pointer, 0, *shape, view.along_depth, tiling.padding[side])
    stager = Stager(b, view, shape, tiling.read_widths[side], thread, THREADS)
    return tile, lambda line, k: stager.store(tile, stager.fetch(0, (line, k), limits))


class _Softmax:
    """The running softmax of one query, which `SHARERS` threads keep together."""

    def __init__(
        self, frame: Frame, thread: Index, first: Shape, scoring: Tiling, mixing: Tiling
    ) -> None:
        b, op, dtype = frame.b, frame.node.op, multiplied_as(frame)
        assert isinstance(op, g.Attention) and frame.target.gpu
        self._frame, self._op, self._parts = frame, op, scoring.local_split
        self._row = bounded(b, thread // SHARERS, "query", QUERIES)
        self._key = bounded(b, thread % SHARERS, "sharer", SHARERS) * OWN_KEYS
        self._query = *first[:-1], first[-1] + self._row
        self._lane = thread % frame.target.gpu.wave_size
        self.stride = scoring.sums_stride(F32)
        # The mixed values leave through the same memory.
        self.capacity = max(
            self._parts * QUERIES * self.stride,
            mixing.local_split * mixing.band(True) * mixing.sums_stride(F32),
        )
        self.scores = b.allocate(F32, [self.capacity], "scores", "shared").pointer
        weights = b.allocate(dtype, [mixing.staged(0, True)], "weights", "shared").pointer
        self.weights = SharedTile(weights, 0, QUERIES, KEYS, True, mixing.padding[0])
        #: What each query's mixed values are to be multiplied by.
        self.factors = b.allocate(F32, [QUERIES], "factors", "shared")
        self._totals = b.allocate(F32, [QUERIES], "totals", "shared")
        self._ceilings = None
        if may_skip_blocks(frame):
            self._ceilings = b.allocate(F32, [2 * QUERIES], "ceilings", "shared")
        self._largest = b.variable(Const(Type(F32), F32.lowest), "largest")
        #: Of this thread's own weights.
        self.total = b.variable(Const(Type(F32), 0), "total")

    def any_counts(self, block: Index) -> Expr | None:
        """False where the masks give all the queries minus infinity, whatever their products."""
        if not self._ceilings:
            return None
        b, zeros = self._frame.b, Const(Type(F32, OWN_KEYS), 0)
        scores = Lanes(b, OWN_KEYS, block * KEYS + self._key).map(self._score, zeros)
        largest = self._across_sharers("max", ex.reduce_lanes("max", scores))
        # Blocks take turns, since one that is skipped has no other barrier.
        first = block % 2 * QUERIES
        b.store(self._ceilings.pointer, first + self._row, largest, ex.less(self._key, 1))
        b.barrier()
        ceiling = ex.reduce_lanes("max", self._ceilings.load(first, lanes=QUERIES))
        return b.let(ex.apply("ne", ceiling, F32.lowest))

    def weigh(self, totals: Totals, first_key: Index) -> None:
        """Turns a block of scores into weights, and sets the factors."""
        b, function = self._frame.b, exponential(self._frame)
        starts = ((part * QUERIES + self._row) * self.stride for part in range(self._parts))
        products = reduce(ex.add, [ex.load(self.scores, at + self._key, OWN_KEYS) for at in starts])
        scores = Lanes(b, OWN_KEYS, first_key + self._key).map(self._score, products)
        own = ex.apply("max", self._largest, ex.reduce_lanes("max", scores))
        if totals.is_long:
            # Each factor but 1 rounds, so slowly rising scores must not bring one for every block.
            own = ex.select(ex.less(first_key, LONGEST_CHAIN), b.let(own), ex.apply("ceil", own))
        largest = self._across_sharers("max", own)
        # While every score is minus infinity, the weights must be 0 and not NaN.
        shift = b.let(ex.select(ex.apply("ne", largest, F32.lowest), largest, 0), "shift")
        weights = b.let(ex.apply(function, ex.sub(scores, shift)), "weights")
        factor = b.let(ex.apply(function, ex.sub(self._largest, shift)), "factor")
        totals.scale(self.total, factor)
        b.assign(self.total, ex.add(self.total, ex.reduce_lanes("add", weights)))
        b.assign(self._largest, largest)
        if self._op.zero_nan:
            # The total keeps a NaN of the scores, and what is mixed only one of the values.
            weights, factor = (ex.select(ex.apply("eq", x, x), x, 1) for x in (weights, factor))
        narrowed = ex.convert(weights, self.weights.pointer.type.dtype)
        b.store(self.weights.pointer, self.weights.position(self._row, self._key), narrowed)
        b.store(self.factors.pointer, self._row, factor, ex.less(self._key, 1))

    def finish(self) -> None:
        total = self._across_sharers("add", self.total)
        self._frame.b.store(self._totals.pointer, self._row, total, ex.less(self._key, 1))

    def normalized(self, row: Index, mixed: Expr) -> Expr:
        """A total of 0 means no keys, or no key that counts."""
        op, total = self._op, self._frame.b.let(self._totals.load(row), "total")
        factor, keys = ex.apply("div", 1, total), self._frame.node.inputs[2].shape[-2]
        counts = ex.less(0, keys)
        if op.zero_nan or op.zero_masked:
            counts = ex.apply("lt" if op.zero_nan else "ne", 0, total)
        return ex.mul(mixed, ex.select(counts, factor, 0))

    def _score(self, key: Index, product: Expr) -> Expr:
        q, _, v, *_ = self._frame.node.inputs
        exists = ex.less(key, v.shape[-2])
        guard = ex.both(ex.less(self._query[-1], q.shape[-2]), exists)
        score = masked(self._frame, (*self._query, key), ex.mul(product, self._op.scale), guard)
        return ex.select(exists, score, F32.lowest)

    def _across_sharers(self, operation: str, value: Expr) -> Expr:
        b = self._frame.b
        for distance in (1 << bit for bit in range(SHARERS.bit_length() - 1)):
            value = b.let(value)
            partner = self._lane + distance - self._lane // distance % 2 * 2 * distance
            value = ex.apply(operation, value, b.exchange(value, partner))
        return b.let(value)
