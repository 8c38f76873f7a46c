"""Bounds on the elements of an integer tensor, which make many index checks unnecessary."""

import functools
from typing import TypeAlias

from treadle.graph import nodes
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, is_nonnegative, maximum, minimum
from treadle.ir.sizes import bounded, is_meant_to_wrap

Bounds: TypeAlias = tuple[Index, Index]

#: Index computations are short. Looking no deeper keeps the cost of a question constant.
_DEPTH = 12


def bounds_of(value: Value) -> Bounds | None:
    """Inclusive bounds that hold for every element. They say nothing if there is no element."""
    return _bounds(value, _DEPTH, {})


def _bounds(value: Value, depth: int, seen: dict[Value, Bounds | None]) -> Bounds | None:
    if value not in seen:
        found = _derive(value, depth, seen) if depth and value.dtype.is_integer else None
        is_sound = found and not any(map(_may_have_wrapped, found))
        seen[value] = (bounded(found[0]), bounded(found[1])) if found and is_sound else None
    return seen[value]


def _may_have_wrapped(end: Index) -> bool:
    if isinstance(end, int):
        return not DType.i64.lowest <= end <= DType.i64.highest
    return is_meant_to_wrap(end)


def _derive(value: Value, depth: int, seen: dict[Value, Bounds | None]) -> Bounds | None:
    if value.node is None:
        return None
    inputs = value.node.inputs

    def of(operand: Value) -> Bounds | None:
        return _bounds(operand, depth - 1, seen)

    match value.node.op:
        case nodes.Constant(array) if array.size:
            return int(array.min()), int(array.max())
        case nodes.Sizes(values):
            return _hull([(each, each) for each in values])
        case nodes.Iota():
            return 0, value.shape[0] - 1
        case nodes.TruePositions():
            return 0, inputs[0].shape[0] - 1
        case nodes.Reshape() | nodes.Transpose() | nodes.Slice() | nodes.Broadcast():
            return of(inputs[0])
        case nodes.Gather():
            return of(inputs[0])
        case nodes.Concat():
            return _hull([of(operand) for operand in inputs])
        case nodes.Cast() if inputs[0].dtype is DType.bool_:
            return 0, 1
        case nodes.Cast() if value.dtype is DType.i64:
            return of(inputs[0])
        case nodes.Elementwise("select"):
            return _hull([of(inputs[1]), of(inputs[2])])
        case nodes.Elementwise("add" | "sub" | "mul" | "min" | "max" as function):
            left, right = of(inputs[0]), of(inputs[1])
            if left and right and value.dtype is DType.i64:
                return _combine(function, left, right)
    return None


def _combine(function: str, left: Bounds, right: Bounds) -> Bounds | None:
    (a, b), (c, d) = left, right
    match function:
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "min":
            return minimum(a, c), minimum(b, d)
        case "max":
            return maximum(a, c), maximum(b, d)
    return (a * c, b * d) if is_nonnegative(a) and is_nonnegative(c) else None


def _hull(parts: list[Bounds | None]) -> Bounds | None:
    known = [part for part in parts if part]
    if not known or len(known) < len(parts):
        return None
    lows, highs = zip(*known, strict=True)
    low = functools.reduce(lambda a, b: bounded(minimum(a, b)), lows)
    return low, functools.reduce(lambda a, b: bounded(maximum(a, b)), highs)
