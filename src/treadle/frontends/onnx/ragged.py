"""Sequences whose tensors differ in size. They lie end to end, so each takes only its own room."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from treadle.frontends.onnx.items import Ragged, Stack
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, product


def of(sequence: Stack | Ragged) -> Ragged:
    if isinstance(sequence, Ragged):
        return sequence
    length, *shape = sequence.data.shape
    starts = ops.mul(ops.iota(length, 0, 2), product(shape))
    table = ops.concat([starts, repeated(shape, length)], 1)
    return Ragged(_flat(sequence.data), table, tuple(shape))


def repeated(shape: Sequence[Index], count: Index) -> Value:
    return ops.broadcast_to(ops.sizes(shape, (1, len(shape))), (count, len(shape)))


def of_padded(data: Value, shapes: Value, axes: frozenset[int]) -> Ragged:
    """From a caller's tensors, which are filled up along these axes and made sure to fit."""
    length, *room = data.shape
    is_outside = ops.either(ops.less(shapes, 0), ops.less(repeated(room, length), shapes))
    found = ops.read_size(ops.cast(ops.reduce_all(is_outside, "max"), shapes.dtype), "out", 0, 1)
    ops.require(found, "eq", 0, "the shapes of a sequence's tensors exceed their data")
    sizes = tuple(None if axis in axes else size for axis, size in enumerate(room))
    is_ragged = ops.constant(np.array([size is None for size in sizes]))
    shapes = ops.where(is_ragged, shapes, repeated(room, length))
    outer = room[: max(axes) + 1]
    rows = ops.reshape(data, (length * product(outer), product(room[len(outer) :])))
    kept = ops.take(rows, ops.true_positions(_is_inside(shapes, outer)), 0)
    return Ragged(_flat(kept), _table(shapes), sizes)


def padded(sequence: Ragged) -> tuple[Value, Value]:
    """For a caller: the tensors, each filled up to the largest sizes, and their shapes."""
    shapes = _shapes(sequence)
    room = [
        _largest(ops.pick(shapes, 1, axis)) if size is None else size
        for axis, size in enumerate(sequence.sizes)
    ]
    rank = len(room) + 1

    def column(number: int) -> Value:
        return ops.unsqueeze(ops.pick(sequence.table, 1, number), range(1, rank))

    place = ops.scalar(0)
    for axis, size in enumerate(room, 1):
        place = ops.add(ops.mul(place, column(axis)), ops.iota(size, axis, rank))
    (total,), zero = sequence.elements.shape, ops.scalar(0, sequence.dtype)
    places = ops.where(_is_inside(shapes, room), ops.add(column(0), place), total)
    return ops.take(ops.pad(sequence.elements, [0], [1], zero), places, 0), shapes


def cut(x: Value, axis: int, lengths: Value) -> Ragged:
    """The caller makes sure that the lengths add up to the axis, and that none is negative."""
    shape, size = x.shape, x.shape[axis]
    is_axis = ops.equal(ops.iota(len(shape)), axis)
    shapes = ops.where(is_axis, ops.unsqueeze(lengths, [1]), repeated(shape, lengths.shape[0]))
    if (outer := product(shape[:axis])) != 1:
        rows = ops.reshape(x, (outer * size, product(shape[axis + 1 :])))
        first, length = (ops.unsqueeze(each, [1]) for each in _spans(lengths, size))
        place = ops.add(ops.mul(ops.sub(ops.iota(size, 0, 2), first), outer), ops.iota(outer))
        line, within = (ops.elementwise(f, place, length) for f in ("floordiv", "rem"))
        x = ops.take(rows, ops.add(ops.mul(line, size), ops.add(first, within)), 0)
    return Ragged(_flat(x), _table(shapes), (*shape[:axis], None, *shape[axis + 1 :]))


def joined(sequences: Sequence[Ragged]) -> Ragged:
    tables = []
    total: Index = 0
    for each in sequences:
        shift = ops.sizes([total, *[0] * len(each.sizes)], (1, len(each.sizes) + 1))
        tables.append(each.table if total == 0 else ops.add(each.table, shift))
        total += each.elements.shape[0]
    columns = zip(*(each.sizes for each in sequences), strict=True)
    sizes = tuple(found[0] if len({*found}) == 1 else None for found in columns)
    return Ragged(ops.concat([x.elements for x in sequences], 0), ops.concat(tables, 0), sizes)


def chosen(sequence: Ragged, positions: Value) -> Ragged:
    """The caller makes sure that the positions are valid, and that none comes twice."""
    old = replace(sequence, table=ops.take(sequence.table, positions, 0))
    table, counts = _table(_shapes(old)), _counts(_shapes(old))
    total = ops.read_size(ops.reduce_all(counts, "add"), "total", 0, sequence.elements.shape[0])
    shifts = ops.sub(ops.pick(old.table, 1, 0), ops.pick(table, 1, 0))
    places = ops.add(ops.iota(total), ops.take(shifts, _owners(counts, total), 0))
    return Ragged(ops.take(sequence.elements, places, 0), table, sequence.sizes)


def tensor_at(sequence: Ragged, position: Value) -> Value:
    """The caller makes sure that the position is valid."""
    row = ops.take(sequence.table, position, 0)
    start = ops.read_size(ops.pick(row, 0, 0), "start", 0, sequence.elements.shape[0])
    shape = [
        _read(ops.pick(row, 0, number), "size") if size is None else size
        for number, size in enumerate(sequence.sizes, 1)
    ]
    return ops.reshape(ops.slice_axis(sequence.elements, 0, start, product(shape)), shape)


def stacked(sequence: Ragged) -> Stack:
    """Its tensors, of which there must be one, are made sure to have the same shape."""
    shape = [_common_size(sequence, axis) for axis in range(len(sequence.sizes))]
    return Stack(ops.reshape(sequence.elements, (sequence.length, *shape)))


def concatenated(sequence: Ragged, axis: int) -> Value:
    """Its tensors, of which there must be one, are made sure to agree in their other sizes."""
    lengths = ops.pick(_shapes(sequence), 1, axis)
    size = _read(ops.reduce_all(lengths, "add"), "total")
    shape = [size if n == axis else _common_size(sequence, n) for n in range(len(sequence.sizes))]
    if (outer := product(shape[:axis])) == 1:
        return ops.reshape(sequence.elements, shape)
    rows = ops.reshape(sequence.elements, (outer * size, product(shape[axis + 1 :])))
    first, length = _spans(lengths, size)
    places = ops.add(ops.mul(first, outer - 1), ops.iota(size))
    places = ops.add(ops.mul(ops.iota(outer, 0, 2), length), places)
    return ops.reshape(ops.take(rows, places, 0), shape)


def _common_size(sequence: Ragged, axis: int) -> Index:
    if (known := sequence.sizes[axis]) is not None:
        return known
    sizes = ops.pick(_shapes(sequence), 1, axis)
    least, most = _read(ops.reduce_all(sizes, "min"), "least"), _largest(sizes)
    message = f"axis {axis} of the sequence's tensors has sizes from ", least, " to ", most
    ops.require(least, "eq", most, *message)
    return most


def _spans(lengths: Value, total: Index) -> tuple[Value, Value]:
    """Of runs that lie end to end: the start and the length of the one at each place."""
    owners = _owners(lengths, total)
    return ops.take(_starts(lengths), owners, 0), ops.take(lengths, owners, 0)


def _owners(lengths: Value, total: Index) -> Value:
    """Of runs that lie end to end and fill `total` places: the number of the one at each."""
    ends, ones = ops.scan(lengths, "add", 0), ops.full((*lengths.shape, 1), 1, DType.i64)
    marks = ops.scatter(ops.full((total + 1, 1), 0, DType.i64), ends, ones, "add")
    return ops.scan(ops.reshape(ops.slice_axis(marks, 0, 0, total), [total]), "add", 0)


def _is_inside(shapes: Value, room: Sequence[Index]) -> Value:
    """bool [length, *room], for the first axes of tensors that are filled up to those sizes."""
    rank, inside = len(room) + 1, ops.scalar(True, DType.bool_)
    for axis, size in enumerate(room, 1):
        own = ops.unsqueeze(ops.pick(shapes, 1, axis - 1), range(1, rank))
        inside = ops.both(inside, ops.less(ops.iota(size, axis, rank), own))
    return inside


def _table(shapes: Value) -> Value:
    return ops.concat([ops.unsqueeze(_starts(_counts(shapes)), [1]), shapes], 1)


def _shapes(sequence: Ragged) -> Value:
    return ops.slice_axis(sequence.table, 1, 1, len(sequence.sizes))


def _counts(shapes: Value) -> Value:
    return ops.reshape(ops.reduce(shapes, "mul", [1]), shapes.shape[:1])


def _starts(lengths: Value) -> Value:
    return ops.sub(ops.scan(lengths, "add", 0), lengths)


def _largest(sizes: Value) -> Index:
    return _read(ops.maximum(ops.reduce_all(sizes, "max"), 0), "most")


def _read(size: Value, name: str) -> Index:
    return ops.read_size(size, name, 0)


def _flat(x: Value) -> Value:
    return ops.reshape(x, [product(x.shape)])
