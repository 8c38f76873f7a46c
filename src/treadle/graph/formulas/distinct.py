"""The distinct rows of a matrix."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType


def first_differences(rows: Value, a: Value, b: Value) -> tuple[Value, Value]:
    """The first columns in which the rows at `a` are below, and above, those at `b`."""
    ours, theirs, width = ops.take(rows, a, 0), ops.take(rows, b, 0), rows.shape[1]
    below, above = (
        ops.squeeze(ops.reduce(ops.where(differs, ops.iota(width), width), "min", [1]), [1])
        for differs in (ops.is_below(ours, theirs), ops.is_below(theirs, ours))
    )
    return below, above


def lexical_order(rows: Value) -> Value:
    """Of equal rows, the earlier is first."""
    if rows.shape[1] == 1:
        numbers = ops.cast(rows, DType.u8) if rows.dtype is DType.bool_ else rows
        return ops.squeeze(ops.top_k(numbers, rows.shape[0], 0, largest=False)[1], [1])

    def precedes(a: Sequence[Value], b: Sequence[Value]) -> Value:
        below, above = first_differences(rows, a[0], b[0])
        return ops.where(ops.equal(below, above), ops.less(a[0], b[0]), ops.less(below, above))

    return ops.sort_by([ops.iota(rows.shape[0])], precedes)[0]


def predecessors(order: Value) -> Value:
    """The first is its own."""
    return ops.take(order, ops.maximum(ops.sub(ops.iota(order.shape[0]), 1), 0), 0)


def runs(order: Value, differs: Value) -> tuple[Value, Value, Value]:
    """The first row of each run, the run of each row, and the length of each run.

    `differs` says of each row in `order` whether it differs from the one before.
    """
    (length,) = order.shape
    is_new = ops.either(differs, ops.equal(ops.iota(length), 0))
    starts = ops.true_positions(is_new)
    ends = ops.pad(starts, [-1], [1], ops.scalar(length))
    groups = placed(order, ops.sub(ops.scan(ops.cast(is_new, DType.i64), "add", 0), 1))
    return ops.take(order, starts, 0), groups, ops.sub(ends, starts)


def placed(order: Value, values: Value) -> Value:
    """The vector that has `values` at the positions `order`."""
    blank = ops.full((*order.shape, 1), 0, DType.i64)
    return ops.squeeze(ops.scatter(blank, order, ops.unsqueeze(values, [1])), [1])
