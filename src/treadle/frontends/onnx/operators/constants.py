"""Operators that make a tensor from a few numbers."""

from collections.abc import Sequence

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.onnx.arguments import element_type
from treadle.frontends.onnx.items import Item
from treadle.frontends.onnx.registry import operator
from treadle.graph import match, ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, ceildiv, maximum, product
from treadle.ir.operations import NUMBERS


@operator("Constant", since=1, strings=True)
def constant(
    *,
    value: Item | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_string: Item | None = None,
    value_strings: Item | None = None,
) -> Item:
    given = [each for each in (value, value_string, value_strings) if each]
    for numbers, dtype in (
        (value_int, DType.i64),
        (value_ints, DType.i64),
        (value_float, DType.f32),
        (value_floats, DType.f32),
    ):
        if numbers is not None:
            given.append(ops.constant(np.array(numbers, dtype.numpy)))
    if len(given) != 1:
        raise ModelError(f"it must have exactly one value, not {len(given)}")
    return given[0]


@operator("ConstantOfShape", since=9)
def constant_of_shape(shape: Value, *, value: Value | None = None) -> Value:
    fill = ops.reshape(value, ()) if value else ops.scalar(0, DType.f32)
    return ops.broadcast_to(fill, ops.checked_shape(ops.read_sizes(shape, "the shape")))


@operator("Shape", since=1)
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    sizes = x.shape[start:end]
    return ops.sizes(sizes, (len(sizes),))


@operator("Size", since=1)
def size_of(x: Value) -> Value:
    return ops.scalar(product(x.shape))


@operator("Range", since=11, in_f32=True)
def number_range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype = ops.common_dtype([start, limit, delta], NUMBERS, "Range")
    if element_type(stash_type) is not DType.f32:
        raise ModelError("the only stash_type that is supported is FLOAT")
    start, limit, delta = (ops.reshape(each, ()) for each in (start, limit, delta))
    count = _range_length(start, limit, delta)
    (length,) = ops.checked_shape([maximum(count, 0)])
    return ops.add(ops.mul(ops.cast(ops.iota(length), dtype), delta), start)


def _range_length(start: Value, limit: Value, delta: Value) -> Index:
    (stalls,) = ops.read_sizes(ops.cast(ops.equal(delta, 0), DType.i64), "delta")
    ops.require(stalls, "eq", 0, "delta is zero")
    if start.dtype.is_float:
        span = ops.cast(ops.sub(limit, start), DType.f64)
        steps = ops.elementwise("ceil", ops.div(span, ops.cast(delta, DType.f64)))
        return ops.read_sizes(ops.cast(steps, DType.i64), "the length")[0]
    start, limit, delta = (ops.cast(each, DType.i64) for each in (start, limit, delta))
    step = match.uniform(delta)
    if isinstance(step, int):
        (distance,) = ops.read_sizes(ops.sub(limit, start), "the length")
        return ceildiv(distance if step > 0 else -distance, abs(step))
    back = ops.elementwise("floordiv", ops.sub(start, limit), delta)
    return ops.read_sizes(ops.neg(back), "the length")[0]


@operator("EyeLike", since=9)
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    ops.check_rank(x, "the input", 2, 2)
    diagonal = ops.equal(ops.sub(ops.iota(x.shape[1], 1, 2), ops.iota(x.shape[0], 0, 2)), k)
    return ops.cast(diagonal, x.dtype if dtype is None else element_type(dtype))


@operator("OneHot", since=9)
def one_hot_of_nonnegative(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    """Before opset 11, a negative index is out of range, and gives a row that is all off."""
    rank = len(indices.shape) + 1
    axis = ops.checked_axis(axis, rank)
    classes = ops.read_sizes(ops.cast(ops.reshape(depth, ()), DType.i64), "the depth")
    positions = ops.iota(ops.checked_shape(classes)[0], axis, rank)
    hot = ops.equal(ops.unsqueeze(ops.cast(indices, DType.i64), [axis]), positions)
    values = ops.reshape(values, [2])
    return ops.where(hot, ops.slice_axis(values, 0, 1, 1), ops.slice_axis(values, 0, 0, 1))


@operator("OneHot", since=11)
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    indices, depth = ops.cast(indices, DType.i64), ops.cast(ops.reshape(depth, ()), DType.i64)
    indices = ops.where(ops.less(indices, 0), ops.add(indices, depth), indices)
    return one_hot_of_nonnegative(indices, depth, values, axis=axis)
