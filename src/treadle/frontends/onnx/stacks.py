"""Sequences whose length or order only a run can tell."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

from treadle.errors import ModelError
from treadle.frontends.onnx.items import Stack
from treadle.graph import match, ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, ceildiv, maximum


def of_rows(data: Value) -> Stack:
    length, *shape = data.shape
    shapes = ops.broadcast_to(ops.sizes(shape, (1, len(shape))), (length, len(shape)))
    return Stack(data, shapes, frozenset())


def of_tensors(tensors: Sequence[Value]) -> Stack:
    """There must be at least one."""
    return joined([of_rows(ops.unsqueeze(x, [0])) for x in tensors])


def of_padded(data: Value, shapes: Value, ragged: frozenset[int]) -> Stack:
    """From a caller, whose shapes are made sure to fit the data."""
    even = of_rows(data)
    if not ragged:
        return even
    is_outside = ops.either(ops.less(shapes, 0), ops.less(even.shapes, shapes))
    found = ops.read_size(ops.cast(ops.reduce_all(is_outside, "max"), shapes.dtype), "out", 0, 1)
    ops.require(found, "eq", 0, "the shapes of a sequence's tensors exceed their data")
    return Stack(data, shapes, ragged)


def split(x: Value, axis: int, each: int) -> Stack:
    """Pieces of that length, but for the last."""
    size, count = x.shape[axis], ceildiv(x.shape[axis], each)
    whole = ops.with_length(x, axis, count * each, ops.scalar(0, x.dtype))
    whole = ops.reshape(whole, (*x.shape[:axis], count, each, *x.shape[axis + 1 :]))
    data = ops.move_axis(whole, axis, 0)
    if each == 1:
        return of_rows(data)
    return _ragged(data, axis, ops.minimum(ops.sub(size, ops.mul(ops.iota(count), each)), each))


def cut(x: Value, axis: int, lengths: Value) -> Stack:
    """Pieces of these lengths, however many there are."""
    ops.check_rank(lengths, "split", 1, 1)
    size, lengths = x.shape[axis], ops.cast(lengths, DType.i64)
    total = ops.read_size(ops.reduce_all(ops.clip(lengths, 0, size + 1), "add"), "total", 0)
    ops.require(total, "eq", size, "the pieces do not add up to a length of ", size)
    if match.uniform(lengths) == 1:
        return split(x, axis, 1)
    least = ops.read_size(ops.minimum(ops.reduce_all(lengths, "min"), 0), "least")
    ops.require(0, "le", least, "a piece has a length of ", least)
    most = ops.read_size(ops.maximum(ops.reduce_all(lengths, "max"), 0), "most", 0, size)
    starts = ops.unsqueeze(ops.sub(ops.scan(lengths, "add", 0), lengths), [1])
    places = ops.minimum(ops.add(starts, ops.iota(most)), size - 1)
    return _ragged(ops.move_axis(ops.take(x, places, axis), axis, 0), axis, lengths)


def _ragged(data: Value, axis: int, lengths: Value) -> Stack:
    is_axis = ops.equal(ops.iota(len(data.shape) - 1), axis)
    shapes = ops.where(is_axis, ops.unsqueeze(lengths, [1]), of_rows(data).shapes)
    return Stack(data, shapes, frozenset([axis]))


def joined(stacks: Sequence[Stack]) -> Stack:
    if len({len(each.data.shape) for each in stacks}) > 1:
        raise ModelError("the tensors of a sequence that changes in a run must have one rank")
    sizes = list(zip(*(each.data.shape[1:] for each in stacks), strict=True))
    uneven = frozenset(axis for axis, found in enumerate(sizes) if len({*found}) > 1)
    most = [functools.reduce(maximum, found) for found in sizes]
    return Stack(
        ops.concat([_filled(each.data, most) for each in stacks], 0),
        ops.concat([each.shapes for each in stacks], 0),
        uneven.union(*(each.ragged for each in stacks)),
    )


def _filled(data: Value, sizes: Sequence[Index]) -> Value:
    after = [0, *(size - own for size, own in zip(sizes, data.shape[1:], strict=True))]
    return ops.pad(data, [0] * len(after), after, ops.scalar(0, data.dtype))


def chosen(stack: Stack, positions: Value) -> Stack:
    """The caller makes sure that the positions are valid."""
    data, shapes = (ops.take(x, positions, 0) for x in (stack.data, stack.shapes))
    return replace(stack, data=data, shapes=shapes)


def tensor_at(stack: Stack, position: Value) -> Value:
    """The caller makes sure that the position is valid."""
    x, shape = (ops.take(each, position, 0) for each in (stack.data, stack.shapes))
    for axis in sorted(stack.ragged):
        size = ops.read_size(ops.pick(shape, 0, axis), "size", 0, x.shape[axis])
        x = ops.slice_axis(x, axis, 0, size)
    return x


def concatenated(stack: Stack, axis: int, is_new: bool) -> Value:
    length, *shape = stack.data.shape
    ops.require(1, "le", length, "the sequence is empty")
    axis = ops.checked_axis(axis, len(shape) + is_new)
    data = ops.move_axis(_trimmed(stack, stack.ragged - (set() if is_new else {axis})), 0, axis)
    if is_new:
        return data
    size = data.shape[axis + 1]
    data = ops.reshape(data, (*data.shape[:axis], length * size, *data.shape[axis + 2 :]))
    if axis not in stack.ragged:
        return data
    is_real = ops.less(ops.iota(size), ops.slice_axis(stack.shapes, 1, axis, 1))
    return ops.take(data, ops.true_positions(is_real), axis)


def _trimmed(stack: Stack, axes: Collection[int]) -> Value:
    """The data with no filling along these axes, in which the tensors are made sure to agree."""
    data = stack.data
    for axis in sorted(axes):
        sizes, room = ops.pick(stack.shapes, 1, axis), data.shape[axis + 1]
        least = ops.read_size(ops.reduce_all(sizes, "min"), "least", 0, room)
        most = ops.read_size(ops.reduce_all(sizes, "max"), "most", 0, room)
        message = f"axis {axis} of the sequence's tensors has sizes from ", least, " to ", most
        ops.require(least, "eq", most, *message)
        data = ops.slice_axis(data, axis + 1, 0, most)
    return data
