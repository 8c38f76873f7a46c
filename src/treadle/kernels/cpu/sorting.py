"""Merge sort in vectors, of only those keys that may still be among the first.

A row streams past a limit, and the keys below it are held. When they are twice as many as are
wanted they are sorted, and the last that is wanted becomes the limit. So k of n cost O(n log k)
at worst, and little more than reading them if their order is random.
"""

from __future__ import annotations

from functools import cache

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Expr, Function, Var
from treadle.kernels import nests
from treadle.kernels.frame import Frame
from treadle.kernels.sorting import takes_left
from treadle.loops.vectorize import Lanes, vector_for, vector_loop

_LAST = DType.i64.highest


def build(frame: Frame) -> None:
    b, (x,), wanted = frame.b, frame.node.inputs, frame.result.shape[1]
    # Two registers hide some of each other's latency.
    rows, length, lanes = *x.shape, 2 * frame.machine.lanes(DType.i64)
    room = wanted + ix.maximum(wanted, lanes // 2)
    capacity = ix.round_up(ix.minimum(room, length), lanes) + 2 * lanes

    def sort_row(at: Shape) -> None:
        held = _Held(frame, capacity, lanes)
        limit = b.variable(ex.as_expr(_LAST), "limit")

        def offer(vector: Lanes) -> None:
            keys = ex.select(vector.mask, vector.map(lambda i: frame.read(x, (*at, i))), _LAST)
            keys = b.let(keys, "keys")
            with b.if_(ex.reduce_lanes("max", ex.apply("lt", keys, limit))):
                held.add(keys, limit)
                if not ix.at_most(length, room):
                    with b.if_(ex.apply("le", room, held.count)):
                        held.sort()
                        b.assign(held.count, wanted)
                        b.assign(limit, held.keys.load(held.half(), wanted - 1))

        def write(i: Index) -> None:
            is_held = ex.less(i, count)
            frame.write((*at, i), ex.select(is_held, held.keys.load(half, i, mask=is_held), _LAST))

        vector_loop(b, length, lanes, offer)
        held.sort()
        half, count = held.half(), b.symbol(held.count, "count")
        vector_for(b, wanted, lanes, write)

    nests.run(frame, [nests.Nest((rows,), length, sort_row)])


class _Held:
    """Keys in one of two halves of the scratch memory."""

    def __init__(self, frame: Frame, capacity: Index, lanes: int) -> None:
        self._frame, self._b, self._lanes = frame, frame.b, lanes
        self.keys = frame.scratch("keys", (2, capacity), DType.i64)
        self._offered = frame.scratch("offered", (lanes,), DType.i64)
        self.count = frame.b.variable(ex.as_expr(0), "count")
        self._half = frame.b.variable(ex.as_expr(0), "half")

    def half(self) -> Index:
        return self._b.symbol(self._half, "half", 0, 1)

    def add(self, keys: Expr, limit: Expr) -> None:
        """Those below the limit."""
        b, half = self._b, self.half()
        with b.if_(ex.reduce_lanes("min", ex.apply("lt", keys, limit))):
            b.write(self.keys, (half, b.symbol(self.count, "end")), keys)
            b.assign(self.count, ex.add(self.count, self._lanes))
        with b.else_():
            b.write(self._offered, (0,), keys)
            for lane in range(self._lanes):
                key = b.let(self._offered.load(lane), "key")
                b.write(self.keys, (half, b.symbol(self.count, "end")), key)
                is_kept = ex.convert(ex.apply("lt", key, limit), DType.i64)
                b.assign(self.count, ex.add(self.count, is_kept))

    def sort(self) -> None:
        """Keys are often in order already, as the upper halves of small 64-bit numbers are."""
        b, lanes, half = self._b, self._lanes, self.half()
        count = b.symbol(self.count, "count")
        b.write(self.keys, (half, count), ex.splat(ex.as_expr(_LAST), lanes))
        checked, falls = b.variable(ex.as_expr(0), "checked"), b.variable(ex.FALSE, "falls")
        with b.while_(ex.apply("and", ex.apply("lt", checked, count), ex.apply("not", falls))):
            first = b.symbol(checked, "first")
            later, earlier = (self.keys.load(half, first + n, lanes=lanes) for n in (1, 0))
            b.assign(falls, ex.reduce_lanes("max", ex.apply("lt", later, earlier)))
            b.assign(checked, first + lanes)
        with b.if_(falls):
            self._merge_runs(half, ix.ceildiv(count, lanes))

    def _merge_runs(self, half: Index, vectors: Index) -> None:
        """They double in length, from one half to the other."""
        b, lanes, keys = self._b, self._lanes, self.keys
        b.call(self._frame.callee(_sort_vectors(lanes)), keys.address(half, 0), vectors)
        sorted_length = b.variable(ex.as_expr(1), "run")
        with b.while_(ex.apply("lt", sorted_length, vectors)):
            run, old = b.symbol(sorted_length, "run", 1), self.half()
            with b.loop("pair", ix.ceildiv(vectors, 2 * run)) as pair:
                start = b.symbol(2 * run * pair, "start")
                places = (keys.address(side, start * lanes) for side in (old, 1 - old))
                ends = (ix.minimum(n * run, vectors - start) for n in (1, 2))
                b.call(self._frame.callee(_merge(lanes)), *places, *ends)
            b.assign(sorted_length, 2 * run)
            b.assign(self._half, 1 - old)


def _exchanged(b: Builder, keys: Expr, flipped: int) -> Expr:
    """Each lane meets the one whose number differs in these bits, and the lower gets the lesser."""
    lanes = range(keys.type.lanes)
    partners = b.let(ex.shuffle(keys, keys, tuple(lane ^ flipped for lane in lanes)))
    chosen = tuple(lane + len(lanes) * (lane ^ flipped < lane) for lane in lanes)
    return b.let(
        ex.shuffle(ex.apply("min", keys, partners), ex.apply("max", keys, partners), chosen)
    )


def _cleaned(b: Builder, keys: Expr, run: int) -> Expr:
    """Sorts runs that each rise and then fall, as a bitonic network does."""
    while run := run // 2:
        keys = _exchanged(b, keys, run)
    return keys


@cache
def _sort_vectors(lanes: int) -> Function:
    """Sorts each of so many vectors by itself."""
    b, pointer, count = Builder("sort"), Var(ir.pointer_to(DType.i64), "keys"), Symbol("count")
    with b.loop("vector", count) as vector:
        keys = b.let(ex.load(pointer, vector * lanes, lanes))
        for run in (1 << level for level in range(lanes.bit_length() - 1)):
            keys = _cleaned(b, _exchanged(b, keys, 2 * run - 1), run)
        b.store(pointer, vector * lanes, keys)
    return Function(f"sort_vectors_{lanes}", (pointer, count), b.finish())


@cache
def _merge(lanes: int) -> Function:
    """Merges the sorted vectors before `middle`, of which there is one at least, with the rest.

    Each step takes the vector with the lesser first key, and keeps back the greater half of what
    it then has.
    """
    source, target = (Var(ir.pointer_to(DType.i64), name) for name in ("source", "target"))
    b, middle, end = Builder("merge"), Symbol("middle", 1), Symbol("end", 1)
    left, right = (b.variable(ex.as_expr(start), "next") for start in (1, middle))
    kept = b.variable(ex.load(source, 0, lanes), "kept")
    with b.loop("vector", end - 1) as vector:
        first, second = (
            ex.load(source, b.symbol(ex.apply("min", each, end - 1), "head") * lanes)
            for each in (left, right)
        )
        is_left = takes_left(b, (left, middle, first), (right, end, second))
        keys = b.let(
            ex.load(source, b.symbol(ex.select(is_left, left, right), "at") * lanes, lanes)
        )
        falling = b.let(ex.shuffle(keys, keys, tuple(reversed(range(lanes)))))
        low, high = (b.let(ex.apply(each, kept, falling)) for each in ("min", "max"))
        b.store(target, vector * lanes, _cleaned(b, low, lanes))
        b.assign(kept, _cleaned(b, high, lanes))
        b.assign(left, ex.add(left, ex.convert(is_left, DType.i64)))
        b.assign(right, ex.add(right, ex.convert(ex.apply("not", is_left), DType.i64)))
    b.store(target, (end - 1) * lanes, kept)
    return Function(f"merge_{lanes}", (source, target, middle, end), b.finish())
