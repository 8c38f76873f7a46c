"""Decision trees, walked without a branch.

Which way a row goes cannot be predicted, so a step is four loads and an add with carry. Each step
waits for the last, and the trees of a group fill each other's waits. A task takes its rows through
one group after another, so that a group's nodes are fetched once.
"""

from __future__ import annotations

from functools import partial, reduce

from treadle.graph.nodes import TREE_GROUP, Forest, Reducer, Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.ir.operations import identity
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import vector_tile

_THRESHOLD, _COLUMN, _CHILD, _LEAF = range(4)
#: Walks through a tree that make a task worth handing out.
_LEAST_WALKS = 2048
#: Of one task, so that they stay in the second-level cache.
_MOST_TOTALS = 1 << 15


def build(frame: Frame, op: Forest) -> None:
    b, (_, _, groups, leaves) = frame.b, frame.node.inputs
    (count, columns), width, lanes = (
        frame.result.shape,
        leaves.shape[1],
        frame.machine.lanes(DType.f64),
    )
    wanted = frame.pick("rows", 512, (64, 128, 256, 512, 1024))
    most = ix.minimum(wanted, ix.ceildiv(_MOST_TOTALS, columns))
    least = ix.ceildiv(_LEAST_WALKS, groups.shape[0] * TREE_GROUP)
    share = ix.minimum(ix.maximum(ix.ceildiv(count, frame.machine.threads), least), most)
    first = b.symbol(frame.split_into(ix.ceildiv(count, share)) * share, "first")
    rows = b.symbol(ix.minimum(count - first, share), "rows", 0, most)
    totals = frame.scratch("totals", (most, columns), DType.f64)

    def take_in(row: Index, start: Index, reached: list[Index], column: Index) -> None:
        part = _combined(frame, op.reducer, reached, column)
        at = row, start + column
        b.write(totals, at, ex.apply(op.reducer, totals.load(*at), part))

    with b.loop("row", rows) as row:
        nothing = identity(op.reducer, DType.f64)
        vector_tile(b, columns, lanes, lambda column: b.write(totals, (row, column), nothing))
    with b.loop("group", groups.shape[0]) as group:
        steps, start = (b.symbol(frame.read(groups, (group, n)), "group") for n in range(2))
        with b.loop("row", rows) as row:
            reached = _walk(frame, group, steps, first + row)
            vector_tile(b, width, lanes, partial(take_in, row, start, reached))
    with b.loop("row", rows) as row:
        vector_tile(b, columns, lanes, lambda n: frame.write((first + row, n), totals.load(row, n)))


def share_of_group(frame: Frame, reducer: Reducer, group: Index, row: Index, column: Index) -> Expr:
    """What a group gives to one element of the result, for a GPU's thread."""
    b, (_, _, groups, leaves) = frame.b, frame.node.inputs
    steps, start = (frame.read(groups, (group, n)) for n in range(2))
    if leaves.shape[1] == frame.result.shape[1]:
        return _combined(frame, reducer, _walk(frame, group, b.symbol(steps, "steps"), row), column)
    is_own = b.let(ex.apply("eq", start, column), "is_own")
    reached = _walk(frame, group, b.symbol(ex.select(is_own, steps, 0), "steps"), row)
    return ex.select(is_own, _combined(frame, reducer, reached, 0), identity(reducer, DType.f64))


def _walk(frame: Frame, group: Index, steps: Index, row: Index) -> list[Index]:
    """The row of `leaves` that each tree of the group ends at."""
    b, (keys, nodes, _, _) = frame.b, frame.node.inputs
    roots = [ix.unravel(tree, (TREE_GROUP // 2, 2)) for tree in range(TREE_GROUP)]
    pair = group * (TREE_GROUP // 2)
    places = [b.variable(ex.as_expr(8 * (pair + n) + side), "at") for n, side in roots]
    with b.loop("step", steps):
        for place in places:
            at = b.symbol(place, "at")
            key = frame.read(keys, (row, b.symbol(_field(frame, nodes, at, _COLUMN), "column")))
            threshold = ex.load(frame.buffer(nodes).pointer, at + 2 * _THRESHOLD)
            is_above = ex.convert(ex.apply("lt", threshold, key), DType.i64)
            b.assign(place, ex.add(_field(frame, nodes, at, _CHILD), is_above))
    return [b.symbol(_field(frame, nodes, b.symbol(x, "at"), _LEAF), "leaf") for x in places]


def _field(frame: Frame, nodes: Value, at: Index, field: int) -> Expr:
    return ex.convert(ex.load(frame.buffer(nodes).pointer, at + 2 * field), DType.i64)


def _combined(frame: Frame, reducer: Reducer, reached: list[Index], column: Index) -> Expr:
    leaves = frame.node.inputs[3]
    values = (ex.convert(frame.read(leaves, (leaf, column)), DType.f64) for leaf in reached)
    return reduce(partial(ex.apply, reducer), values)
