"""Operators that sort or search."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from treadle.frontends.torch.registry import (
    Result,
    as_value,
    aten,
    promoted,
    with_an_axis,
)
from treadle.graph import ops
from treadle.graph.formulas.indexing import gather_elements
from treadle.graph.nodes import Value
from treadle.graph.ops import Operand
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, product


@aten("topk")
def topk(
    result: Result, x: Value, k: Index, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Sequence[Value]:
    x = with_an_axis(ops.cast(x, DType.u8) if x.dtype is DType.bool_ else x)
    found = ops.top_k(x, ops.checked_shape([k])[0] if result.shape else 1, dim, largest=largest)
    return [ops.reshape(each, result.shape) for each in found]


@aten("sort.default", "sort.stable")
def sort(
    result: Result, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> Sequence[Value]:
    return topk(result, x, with_an_axis(x).shape[dim], dim, descending)


def _sorted_rows(x: Value, dim: int | None) -> Sequence[Value]:
    """A matrix whose rows are the axis, or else all of x, with NaN last; and the positions."""
    x = ops.reshape(x, [product(x.shape)]) if dim is None else with_an_axis(x)
    rows = ops.flatten(ops.move_axis(x, dim or 0, -1), -1)
    ops.require(1, "le", rows.shape[1], "the tensor ", x.shape, " is empty")
    return ops.top_k(rows, rows.shape[1], 1, largest=False)


def _at(result: Result, rows: Sequence[Value], rank: Value) -> list[Value]:
    """One element of each row."""
    count, length = rows[0].shape
    flat = ops.add(ops.mul(ops.iota(count, 0, 2), length), rank)
    taken = (ops.take(ops.reshape(each, [count * length]), flat, 0) for each in rows)
    return [ops.reshape(each, result.shape) for each in taken]


@aten("kthvalue")
def kth_value(
    result: Result, x: Value, k: Index, dim: int = -1, keepdim: bool = False
) -> list[Value]:
    rows = _sorted_rows(x, dim)
    for low, high in ((1, k), (k, rows[0].shape[1])):
        ops.require(low, "le", high, "k is ", k, ", which is out of range")
    return _at(result, rows, ops.scalar(k - 1))


def _median(
    skips_nan: bool, result: Result, x: Value, dim: int | None = None, keepdim: bool = False
) -> Value | list[Value]:
    """The lower of two middle elements."""
    rows = _sorted_rows(x, dim)
    length = rows[0].shape[1]
    numbers = ops.reduce(ops.cast(ops.equal(rows[0], rows[0]), DType.i64), "add", [1])
    if skips_nan:
        rank = ops.div(ops.sub(ops.where(ops.equal(numbers, 0), length, numbers), 1), 2)
    else:
        rank = ops.where(ops.less(numbers, length), numbers, (length - 1) // 2)
    found = _at(result, rows, rank)
    return found[0] if dim is None else found


aten("median")(functools.partial(_median, False))
aten("nanmedian")(functools.partial(_median, True))


@aten("mode")
def mode(result: Result, x: Value, dim: int = -1, keepdim: bool = False) -> list[Value]:
    """The least of the commonest values, and where it is last."""
    rows = _sorted_rows(x, dim)
    run = ops.sub(ops.iota(rows[0].shape[1]), bisect(rows[0], rows[0], right=False))
    return _at(result, rows, ops.position_of(run, "max", 1))


def bisect(table: Value, x: Value, *, right: bool) -> Value:
    """Where each element of the matrix x goes in its row of `table`, or in the only row."""
    count, length = table.shape
    flat, starts = ops.reshape(table, [count * length]), ops.mul(ops.iota(count, 0, 2), length)

    def halve(low: Value, high: Value) -> list[Value]:
        middle = ops.elementwise("shr", ops.add(low, high), 1)
        probe = ops.take(flat, ops.add(starts, ops.minimum(middle, length - 1)), 0)
        is_past = ops.elementwise("lt" if right else "le", x, probe)
        is_past = ops.either(is_past, ops.equal(low, high))
        return [ops.where(is_past, low, ops.add(middle, 1)), ops.where(is_past, middle, high)]

    def step(state: Sequence[Value]) -> list[Value]:
        left = ops.elementwise("shr", state[1], 1)
        return [ops.less(0, left), left, *halve(*state[2:])]

    ends = [ops.broadcast_to(ops.scalar(end), x.shape) for end in (0, length)]
    if not isinstance(length, int):
        return ops.loop([ops.less(0, ops.scalar(length)), ops.scalar(length), *ends], step)[2]
    for _ in range(length.bit_length()):
        ends = halve(*ends)
    return ends[0]


@aten("searchsorted")
def search_sorted(
    result: Result,
    table: Value,
    x: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    table = gather_elements(table, sorter, axis=-1) if sorter else table
    dtype = promoted(table, x)
    rows, x = ops.flatten(ops.cast(table, dtype), -1), as_value(x, dtype)
    x = ops.flatten(x, -1 if len(table.shape) > 1 else 0)
    return ops.reshape(bisect(rows, x, right=right or side == "right"), result.shape)


@aten("bucketize")
def bucketize(
    result: Result, x: Operand, boundaries: Value, out_int32: bool = False, right: bool = False
) -> Value:
    return search_sorted(result, boundaries, x, right=right)


@aten("repeat_interleave.Tensor")
def repeated_positions(result: Result, repeats: Value, output_size: Index | None = None) -> Value:
    repeats = ops.checked_within(repeats, 1 << 32, "the repeats")
    length = ops.read_count(ops.reduce_all(repeats, "add"), "the sum of the repeats")
    ends = ops.unsqueeze(ops.scan(repeats, "add", 0), [0])
    return ops.reshape(bisect(ends, ops.iota(length, 1, 2), right=True), [length])
