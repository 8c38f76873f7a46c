"""Sorting: of numbers as keys that hold their positions, and by any order as a network."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from treadle.graph.folding import emit
from treadle.graph.nodes import Reducer, Sort, Value
from treadle.graph.ops.arithmetic import (
    add,
    both,
    cast,
    either,
    elementwise,
    equal,
    invert,
    is_nan,
    less,
    mul,
    neg,
    reinterpret,
    scalar,
    sub,
    where,
)
from treadle.graph.ops.checks import checked_axis, common_dtype, require
from treadle.graph.ops.control import loop
from treadle.graph.ops.indexing import iota, take
from treadle.graph.ops.reductions import reduce
from treadle.graph.ops.views import (
    broadcast_to,
    flatten,
    move_axis,
    reshape,
)
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, at_most
from treadle.ir.operations import NUMBERS

#: Whether the items of one list of tensors come before those of another. There must be no ties.
Order: TypeAlias = Callable[[Sequence[Value], Sequence[Value]], Value]

#: A key of `Sort` has a signed digit above a position, each of this many bits.
_DIGIT_BITS = 32


def is_below(a: Value, b: Value) -> Value:
    """As `less`, with NaN above every number."""
    return either(less(a, b), both(is_nan(b), equal(a, a))) if a.dtype.is_float else less(a, b)


def sort_by(items: Sequence[Value], precedes: Order) -> Sequence[Value]:
    """Sorts tensors of one shape together along their last axis, in O(n log^2 n).

    It is a bitonic network that mirrors the first pass of each merge, so that every exchange has
    the same direction. An item whose partner lies past the end then simply stays, and the length
    can be anything. One pass is compiled, and a loop runs it.
    """
    axis, length = len(items[0].shape) - 1, items[0].shape[-1]

    def exchange(state: Sequence[Value]) -> list[Value]:
        _, run, stride, *own = state
        here = iota(length)
        there = elementwise("xor", here, where(equal(stride, run), sub(mul(run, 2), 1), stride))
        there = where(less(there, length), there, here)
        other = [take(each, there, axis) for each in own]
        swaps = equal(precedes(other, own), less(here, there))
        is_merged = equal(stride, 1)
        run = where(is_merged, mul(run, 2), run)
        stride = where(is_merged, run, elementwise("shr", stride, 1))
        swapped = [where(swaps, theirs, ours) for theirs, ours in zip(other, own, strict=True)]
        return [less(run, length), run, stride, *swapped]

    return loop([less(1, scalar(length)), scalar(1), scalar(1), *items], exchange)[3:]


def position_of(x: Value, reducer: Reducer, axis: int, *, last: bool = False) -> Value:
    """Where the first, or the last, "max" or "min" of an axis is. The axis stays, with size 1."""
    axis = checked_axis(axis, len(x.shape))
    size = x.shape[axis]
    require(1, "le", size, f"axis {axis} of ", x.shape, " is empty")
    if x.dtype in NUMBERS and x.dtype.size < 8 and at_most(size, 1 << _DIGIT_BITS):
        return _position_by_keys(x, reducer == "max", axis, last)
    found = equal(x, reduce(x, reducer, [axis]))
    found = either(found, is_nan(x)) if x.dtype.is_float else found
    candidates = where(found, iota(size, axis, len(x.shape)), 0 if last else size - 1)
    return reduce(candidates, "max" if last else "min", [axis])


def _position_by_keys(x: Value, largest: bool, axis: int, last: bool) -> Value:
    """In one pass. A NaN wins either way."""
    if x.dtype.is_float and not largest:
        x, largest = neg(x), True

    def counted(positions: Value) -> Value:
        return sub(x.shape[axis] - 1, positions) if last else positions

    keys = _joined(_ordinals(x, largest), counted(iota(x.shape[axis], axis, len(x.shape))))
    return counted(_halves(reduce(keys, "min", [axis]))[1])


def top_k(x: Value, k: Index, axis: int, *, largest: bool) -> list[Value]:
    """The first k of a sorted axis, and their positions. Of equals, the earlier is first."""
    common_dtype([x], NUMBERS, "TopK")
    x = move_axis(x, axis, -1)
    require(k, "le", x.shape[-1], "k is ", k, ", but the axis has ", x.shape[-1], " elements")
    rows = flatten(x, -1)
    if x.dtype.size < 8:
        positions = _halves(_least(_keys(rows, largest), k))[1]
    else:
        positions = _first_of_wide(rows, k, largest)
    shape = (*x.shape[:-1], k)
    found = take_in_rows(rows, positions), positions
    return [move_axis(reshape(each, shape), -1, axis) for each in found]


def ranking(scores: Value, counts: Value, k: Index) -> tuple[Value, Value]:
    """In each row of f32 scores, the positions of the best k among those that count.

    The second result says which are real. The others, in a row that has too few, come last.
    """
    none = DType.i64.highest
    keys = _least(where(counts, _keys(scores, largest=True), none), k)
    return _halves(keys)[1], less(keys, none)


def sort_pairs(digits: Value, positions: Value) -> tuple[Value, Value]:
    """Sorts the rows of i64 matrices by digits in i32's range, and then by positions in u32's."""
    keys = _joined(digits, positions)
    return _halves(_least(keys, keys.shape[1]))


def take_in_rows(rows: Value, positions: Value) -> Value:
    count, length = rows.shape
    return take(reshape(rows, [count * length]), add(mul(iota(count, 0, 2), length), positions), 0)


def _least(keys: Value, k: Index) -> Value:
    return emit(Sort(), [keys], keys.dtype, (keys.shape[0], k))


def _keys(rows: Value, largest: bool) -> Value:
    return _joined(_ordinals(rows, largest), _positions(rows))


def _positions(rows: Value) -> Value:
    length = rows.shape[1]
    require(length, "le", 1 << _DIGIT_BITS, "at most 2^32 elements can be sorted, not ", length)
    return broadcast_to(iota(length), rows.shape)


def _joined(digits: Value, positions: Value) -> Value:
    return elementwise("or", elementwise("shl", digits, _DIGIT_BITS), positions)


def _halves(keys: Value) -> tuple[Value, Value]:
    return elementwise("shr", keys, _DIGIT_BITS), elementwise("and", keys, (1 << _DIGIT_BITS) - 1)


def _ordinals(x: Value, largest: bool) -> Value:
    """Signed integers in the order of the numbers. They fit i32 unless those have 64 bits."""
    signed = DType.i64 if x.dtype.size == 8 else DType.i32
    if x.dtype.is_float:
        bits = reinterpret(x if x.dtype.size == 8 else cast(x, DType.f32), signed)
        magnitude = elementwise("and", bits, signed.highest)
        x = where(is_nan(x), signed.highest, where(less(bits, 0), neg(magnitude), magnitude))
    elif x.dtype in (DType.u32, DType.u64):
        x = elementwise("xor", cast(x, signed), signed.lowest)
    return cast(invert(x) if largest else x, DType.i64)


def _first_of_wide(rows: Value, k: Index, largest: bool) -> Value:
    """Numbers of 64 bits leave no room in a key for their positions."""
    numbers, among = _ordinals(rows, largest), _positions(rows)
    if not at_most(rows.shape[1], 2 * k):
        # Those before the last that is wanted, and the earliest of those that equal it.
        last = reduce(_least(numbers, k), "max", [1])
        keys = _joined(cast(equal(numbers, last), DType.i64), among)
        among = _halves(_least(where(less(last, numbers), DType.i64.highest, keys), k))[1]
        numbers = _ordinals(take_in_rows(rows, among), largest)
    # By the lower half of each number, and then stably by the upper.
    order = sort_pairs(sub(_halves(numbers)[1], 1 << _DIGIT_BITS - 1), among)[1]
    upper = _halves(_ordinals(take_in_rows(rows, order), largest))[0]
    return take_in_rows(order, _halves(_least(_joined(upper, _positions(order)), k))[1])
