"""Merge sort of i64 rows, an element at a time, and how to sort less where few are wanted."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

from treadle.graph import match, ops
from treadle.graph import nodes as g
from treadle.graph.nodes import Graph, Node, Value
from treadle.graph.rewrite import rewrite
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.frame import Frame

#: From this length on, it pays to rule out most of a row before sorting the rest.
_LONG_ROW = 512
#: The length of a chunk where the sizes that would choose it are symbolic.
_USUAL_CHUNK = 32
#: More steps than there are from a number to its key.
_DEEPEST_KEY = 16


def sort_whole_rows(graph: Graph) -> Graph:
    """For kernels that sort all that they are given. The least k are in the k least chunks."""
    return rewrite(graph, _among_chunks)


def _among_chunks(node: Node) -> Value | None:
    if node.op != g.Sort() or node.inputs[0].shape == node.outputs[0].shape:
        return None
    (keys,), (rows, k) = node.inputs, node.outputs[0].shape
    length = keys.shape[1]
    if ix.at_most(length, _LONG_ROW) or ix.at_most(length, 8 * k):
        return _least(keys, k)
    size = (
        math.isqrt(length // k) if isinstance(length, int) and isinstance(k, int) else _USUAL_CHUNK
    )
    count = ix.ceildiv(length, size)
    padded = ops.with_length(keys, 1, count * size, ops.scalar(DType.i64.highest))
    bests = ops.reshape(
        ops.reduce(ops.reshape(padded, (rows, count, size)), "min", [2]), (rows, count)
    )
    kept = ix.minimum(k, count)
    chunks = ops.unsqueeze(_places(bests, kept), [2])
    among = ops.reshape(ops.add(ops.mul(chunks, size), ops.iota(size)), (rows, kept * size))
    again = _made_again(keys, ops.minimum(among, length - 1))
    return _least(ops.where(ops.less(among, length), again, DType.i64.highest), k)


def _made_again(keys: Value, among: Value) -> Value:
    """The keys at some places of each row, from what they are made of, so that none is stored."""

    @cache
    def taken(x: Value, depth: int) -> Value:
        if (number := match.uniform(x)) is not None:
            return ops.full(among.shape, number, x.dtype)
        if depth and x.node and isinstance(x.node.op, g.Elementwise | g.Cast | g.Reinterpret):
            operands = [taken(each, depth - 1) for each in x.node.inputs]
            return ops.emit(x.node.op, operands, x.dtype, among.shape)
        return ops.take_in_rows(x, among)

    return taken(keys, _DEEPEST_KEY)


def _places(keys: Value, k: Index) -> Value:
    """Where the least k of each row are. There may be ties."""
    count = keys.shape[1]
    last = ops.reduce(_least(keys, k), "max", [1])
    # 0 before the last, 1 at it and 2 beyond. As a sum it is stored, and the sort reads only that.
    beyond, reaches = (ops.unsqueeze(f(last, keys), [0]) for f in (ops.less, ops.less_equal))
    tests = ops.where(ops.equal(ops.iota(2, 0, 3), 0), beyond, reaches)
    lateness = ops.squeeze(ops.reduce(ops.cast(tests, DType.i64), "add", [0]), [0])
    places = _least(ops.add(ops.mul(lateness, count), ops.iota(count)), k)
    return ops.where(ops.less(places, count), places, ops.sub(places, count))


def _least(keys: Value, k: Index) -> Value:
    return ops.slice_axis(ops.emit(g.Sort(), [keys], keys.dtype, keys.shape), 1, 0, k)


def takes_left(b: Builder, left: tuple[Expr, Index, Expr], right: tuple[Expr, Index, Expr]) -> Expr:
    """Which run a merge goes on with. Each is its next position, its end and the key there."""
    is_less = ex.apply("and", ex.apply("lt", *left[:2]), ex.apply("le", left[2], right[2]))
    return b.let(ex.apply("or", is_less, ex.apply("le", right[1], right[0])), "is_left")


def merge(
    b: Builder,
    load: Callable[[Index], Expr],
    store: Callable[[Index, Expr], object],
    runs: tuple[tuple[Index, Index], tuple[Index, Index]],
    results: tuple[Index, Index],
) -> None:
    """Merges what is left of two sorted runs, with no branch. Each range is a start and a stop."""
    left, right = (b.variable(ex.as_expr(start), "next") for start, _ in runs)
    (_, middle), (_, end) = runs
    with b.loop("position", results[1], results[0]) as position:
        first = b.let(load(b.symbol(ex.apply("min", left, middle - 1), "left")))
        second = b.let(load(b.symbol(ex.apply("min", right, end - 1), "right")))
        is_left = takes_left(b, (left, middle, first), (right, end, second))
        store(position, ex.select(is_left, first, second))
        b.assign(left, ex.select(is_left, ex.add(left, 1), left))
        b.assign(right, ex.select(is_left, right, ex.add(right, 1)))


def sort_rows(frame: Frame) -> None:
    """Runs double in length, from one half of the scratch memory to the other."""
    b, (x,) = frame.b, frame.node.inputs
    row, length = frame.split_into(x.shape[0]), x.shape[1]
    halves = frame.scratch("halves", (2, length), DType.i64)
    with b.loop("position", length) as position:
        b.write(halves, (0, position), frame.read(x, (row, position)))
    sorted_length, half = b.variable(ex.as_expr(1), "run"), b.variable(ex.as_expr(0), "half")
    with b.while_(ex.apply("lt", sorted_length, length)):
        run, old = b.symbol(sorted_length, "run", 1), b.symbol(half, "old", 0, 1)
        with b.loop("pair", ix.ceildiv(length, 2 * run)) as pair:
            start = b.symbol(2 * run * pair, "start")
            middle, end = (b.symbol(ix.minimum(start + n * run, length), "end") for n in (1, 2))
            merge(
                b,
                lambda at: halves.load(old, at),
                lambda at, element: b.write(halves, (1 - old, at), element),
                ((start, middle), (middle, end)),
                (start, end),
            )
        b.assign(sorted_length, 2 * run)
        b.assign(half, 1 - old)
    last = b.symbol(half, "last", 0, 1)
    with b.loop("position", frame.result.shape[1]) as position:
        frame.write((row, position), halves.load(last, position))
