"""Sorting: of numbers as keys that hold their positions, and by any order as a network."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from treadle.graph.folding import emit, full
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
    slice_axis,
    unsqueeze,
    with_length,
)
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, at_most, ceildiv, minimum
from treadle.ir.operations import NUMBERS

#: Whether the items of one list of tensors come before those of another. There must be no ties.
Order: TypeAlias = Callable[[Sequence[Value], Sequence[Value]], Value]

#: In rows this short, comparing all pairs in one kernel costs less than sorting.
_SHORT_ROW = 32
#: From this length on, it pays to rule out most of a row before sorting the rest.
_LONG_ROW = 512
#: The length of a chunk where the sizes that would choose it are symbolic.
_USUAL_CHUNK = 32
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
    found = equal(x, reduce(x, reducer, [axis]))
    found = either(found, is_nan(x)) if x.dtype.is_float else found
    candidates = where(found, iota(size, axis, len(x.shape)), 0 if last else size - 1)
    return reduce(candidates, "max" if last else "min", [axis])


def top_k(x: Value, k: Index, axis: int, *, largest: bool) -> list[Value]:
    """The first k of a sorted axis, and their positions. Of equals, the earlier is first."""
    common_dtype([x], NUMBERS, "TopK")
    x = move_axis(x, axis, -1)
    require(k, "le", x.shape[-1], "k is ", k, ", but the axis has ", x.shape[-1], " elements")
    rows = flatten(x, -1)
    length = rows.shape[1]
    if at_most(length, _LONG_ROW) or at_most(length, 8 * k):
        positions = _first_positions(rows, None, k, largest)
    else:
        positions = _first_positions(*_candidates(rows, k, largest), k, largest)
    shape = (*x.shape[:-1], k)
    found = _take_in_rows(rows, positions), positions
    return [move_axis(reshape(each, shape), -1, axis) for each in found]


def sort_pairs(digits: Value, positions: Value) -> tuple[Value, Value]:
    """Sorts the rows of i64 matrices by digits in i32's range, and then by positions in u32's."""
    keys = elementwise("or", elementwise("shl", digits, _DIGIT_BITS), positions)
    return _halves(emit(Sort(), [keys], keys.dtype, keys.shape))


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


def _first_positions(rows: Value, among: Value | None, k: Index, largest: bool) -> Value:
    """Of the elements at the positions `among`, or of all."""
    keys = _take_in_rows(rows, among) if among else rows
    slots = broadcast_to(iota(keys.shape[1]), keys.shape)
    if at_most(keys.shape[1], _SHORT_ROW):
        return _first_by_rank(keys, among or slots, k, largest)
    length = rows.shape[1]
    require(length, "le", 1 << _DIGIT_BITS, "at most 2^32 elements can be sorted, not ", length)
    if keys.dtype.size < 8:
        return slice_axis(sort_pairs(_ordinals(keys, largest), among or slots)[1], 1, 0, k)
    # By the lower half of each number, and then stably by the upper.
    lower = sub(_halves(_ordinals(keys, largest))[1], 1 << _DIGIT_BITS - 1)
    order = sort_pairs(lower, among or slots)[1]
    upper = _halves(_ordinals(_take_in_rows(rows, order), largest))[0]
    return _take_in_rows(order, slice_axis(sort_pairs(upper, slots)[1], 1, 0, k))


def _first_by_rank(keys: Value, positions: Value, k: Index, largest: bool) -> Value:
    def precedes(a: Sequence[Value], b: Sequence[Value]) -> Value:
        low, high = (b[0], a[0]) if largest else (a[0], b[0])
        return either(is_below(low, high), both(invert(is_below(high, low)), less(a[1], b[1])))

    across, down = ([unsqueeze(each, [axis]) for each in (keys, positions)] for axis in (1, 2))
    ranks = reduce(cast(precedes(down, across), DType.i64), "add", [1])
    chosen = where(equal(ranks, iota(k, 1, 3)), across[1], 0)
    return reshape(reduce(chosen, "add", [2]), (keys.shape[0], k))


def _candidates(rows: Value, k: Index, largest: bool) -> tuple[Value, Value]:
    """The rows in whole chunks, and the positions in the k chunks that hold the k best."""
    (count, length), dtype = rows.shape, rows.dtype
    size = _USUAL_CHUNK
    if isinstance(length, int) and isinstance(k, int):
        size = math.isqrt(length // max(k, 1))
    chunks = ceildiv(length, size)
    worst = dtype.lowest if largest else math.nan if dtype.is_float else dtype.highest
    rows = with_length(rows, 1, chunks * size, full((), worst, dtype))
    best = reshape(_best(reshape(rows, (count, chunks, size)), largest), (count, chunks))
    kept = minimum(k, chunks)
    chosen = _first_positions(best, None, kept, largest)
    positions = reshape(add(mul(unsqueeze(chosen, [2]), size), iota(size)), (count, kept * size))
    return rows, positions


def _best(chunks: Value, largest: bool) -> Value:
    if largest or not chunks.dtype.is_float:
        return reduce(chunks, "max" if largest else "min", [2])
    least = reduce(where(is_nan(chunks), math.inf, chunks), "min", [2])
    return where(reduce(is_nan(chunks), "min", [2]), math.nan, least)


def _take_in_rows(rows: Value, positions: Value) -> Value:
    count, length = rows.shape
    return take(reshape(rows, [count * length]), add(mul(iota(count, 0, 2), length), positions), 0)
