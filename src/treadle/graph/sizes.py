"""Shape arithmetic: small integer tensors whose elements are known as index expressions.

Such a tensor is a constant, a `Sizes` node, or one of them cast to i32 or bool. A bool is the
index 0 or 1. A size that is cast to i32 may wrap, so what follows from it is computed as any
tensor is. Its `Entry` says what it is if nothing wraps, which an operator that needs a size checks.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from treadle.graph.builder import Entry, current
from treadle.graph.evaluator import compute
from treadle.graph.match import producer, static, unbroadcast
from treadle.graph.nodes import (
    Cast,
    Concat,
    Constant,
    Elementwise,
    Gather,
    Op,
    Reduce,
    Reshape,
    Sizes,
    Slice,
    Transpose,
    Value,
)
from treadle.ir import intervals
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, maximum, minimum, product, range_of, symbols_of, total
from treadle.ir.sizes import bounded, bounded_shape, is_meant_to_wrap

SIZE_DTYPES = (DType.i64, DType.i32, DType.bool_)
#: Enough for two entries for each axis of any tensor.
MAX_ELEMENTS = 128
#: An entry rests on at most this many casts. Past that, it is read when the model runs.
_MOST_NARROWED = 16


def indices_of(value: Value) -> list[Index] | None:
    """The value's elements in row-major order, if they are known."""
    entries = entries_of(value)
    if entries is None or any(entry.narrowed for entry in entries):
        return None
    return [entry.value for entry in entries]


def entries_of(value: Value) -> list[Entry] | None:
    shape = static(value.shape) if value.dtype in SIZE_DTYPES else None
    if shape is None or math.prod(shape) > MAX_ELEMENTS:
        return None
    source = unbroadcast(value)
    entries = current().entries.get(source) or _stated_entries(source)
    if entries is None or source is value:
        return entries
    return [entries[i] for i in np.broadcast_to(_positions(source), shape).flat]


def _stated_entries(value: Value) -> list[Entry] | None:
    op = producer(value)
    if isinstance(op, Constant):
        return [Entry(int(entry)) for entry in op.array.ravel().tolist()]
    if isinstance(op, Cast) and value.node:
        op = producer(value.node.inputs[0])
    if not isinstance(op, Sizes):
        return None
    return [_converted(Entry(each), value.dtype) for each in op.values]


def _converted(entry: Entry, dtype: DType) -> Entry:
    index, narrowed = entry
    if dtype is DType.bool_:
        is_bit = intervals.holds((0, 1), range_of(index))
        return Entry(index if is_bit else bounded(is_nonzero(index)), narrowed)
    within = intervals.INT32 if dtype is DType.i32 else intervals.INT64
    if isinstance(index, int):
        return Entry(intervals.wrapped(index, within), narrowed)
    index = bounded(index)
    if dtype is DType.i64 or index in narrowed or intervals.holds(within, range_of(index)):
        return Entry(index, narrowed)
    return Entry(index, (*narrowed, index))


def is_less(left: Index, right: Index) -> Index:
    """1 where `left < right`, and otherwise 0."""
    if current().proves(left + 1, right):
        return 1
    return 0 if current().proves(right, left) else minimum(maximum(right - left, 0), 1)


def is_nonzero(index: Index) -> Index:
    return is_less(index, 0) + is_less(0, index)


def _quotient(dividend: Index, divisor: Index) -> Index | None:
    # An index rounds down and `div` toward zero, so they agree only where nothing is negative.
    proves = current().proves
    agree = divisor != 0 and proves(0, dividend) and proves(0, divisor)
    return dividend // divisor if agree else None


def _remainder(dividend: Index, divisor: Index) -> Index | None:
    quotient = _quotient(dividend, divisor)
    return None if quotient is None else dividend - quotient * divisor


_ARITHMETIC: dict[str, Callable[..., Index | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda a: maximum(a, -a),
    "div": _quotient,
    "floordiv": _quotient,
    "rem": _remainder,
    "mod": _remainder,
    "min": minimum,
    "max": maximum,
    "eq": lambda a, b: 1 - is_nonzero(a - b),
    "ne": lambda a, b: is_nonzero(a - b),
    "lt": is_less,
    "le": lambda a, b: 1 - is_less(b, a),
    "select": lambda condition, a, b: b + condition * (a - b),
}
_LOGIC: dict[str, Callable[..., Index | None]] = {
    "and": minimum,
    "or": maximum,
    "xor": lambda a, b: is_nonzero(a - b),
    "not": lambda a: 1 - a,
}


def fold_sizes(
    op: Op, inputs: Sequence[Value], dtype: DType, shape: tuple[int, ...]
) -> list[Entry] | None:
    """The elements of the operator's output, if they follow from those of its inputs."""
    if dtype not in SIZE_DTYPES or math.prod(shape) > MAX_ELEMENTS:
        return None
    known = []
    for value in inputs:
        if (entries := entries_of(value)) is None:
            return None
        known.append(entries)
    match op:
        case Cast() | Reshape():
            return [_converted(entry, dtype) for entry in known[0]]
        case Elementwise(name):
            function = _ARITHMETIC.get(name) or (_LOGIC.get(name) if dtype is DType.bool_ else None)
            return _computed(function, zip(*known, strict=True), dtype) if function else None
        case Reduce("add") if math.prod(shape) == 1:
            return _computed(lambda *terms: total(terms), known, dtype)
        case Reduce("mul") if math.prod(shape) == 1:
            return _computed(lambda *factors: product(bounded_shape(factors)), known, dtype)
        case Gather() if (chosen := indices_of(inputs[1])) is not None and not symbols_of(*chosen):
            arrays = [_positions(inputs[0]), np.array(chosen, np.int64).reshape(_shape(inputs[1]))]
        case _ if _only_moves(op):
            arrays = _joint_positions(inputs)
        case _:
            return None
    # An operator that only moves elements is run on their positions.
    table = [entry for entries in known for entry in entries]
    return [table[i] for i in compute(op, arrays, DType.i64, shape, {}).flat]


def origin_of(value: Value, position: int) -> tuple[Value, int]:
    """The tensor that an element was moved here from, and its row-major position there.

    It may be known there, though some of its neighbours here are not.
    """
    while value.node and _only_moves(op := value.node.op):
        inputs = value.node.inputs
        shapes = [static(each.shape) for each in inputs]
        if any(shape is None or math.prod(shape) > MAX_ELEMENTS for shape in shapes):
            break
        moved = compute(op, _joint_positions(inputs), DType.i64, _shape(value), {})
        position = int(moved.flat[position])
        for value in inputs:
            if position < (count := math.prod(_shape(value))):
                break
            position -= count
    return value, position


def _only_moves(op: Op) -> bool:
    is_fixed_slice = isinstance(op, Slice) and not symbols_of(*op.starts)
    return is_fixed_slice or isinstance(op, Reshape | Transpose | Concat)


def _joint_positions(values: Sequence[Value]) -> list[Array]:
    """The places of their elements in one list of them all."""
    positions = list(map(_positions, values))
    offsets = np.cumsum([0, *(each.size for each in positions[:-1])])
    return [each + offset for each, offset in zip(positions, offsets, strict=True)]


def _computed(
    function: Callable[..., Index | None], operands: Iterable[Sequence[Entry]], dtype: DType
) -> list[Entry] | None:
    """An index cannot wrap, so the host checks that these do not overflow."""
    results = []
    for entries in operands:
        index = function(*[entry.value for entry in entries])
        narrowed = tuple(dict.fromkeys(each for entry in entries for each in entry.narrowed))
        if index is None or len(narrowed) > _MOST_NARROWED or is_meant_to_wrap(index):
            return None
        results.append(_converted(Entry(index, narrowed), dtype))
    return results


def _shape(value: Value) -> tuple[int, ...]:
    shape = static(value.shape)
    assert shape is not None
    return shape


def _positions(value: Value) -> Array:
    return np.arange(math.prod(_shape(value))).reshape(_shape(value))
