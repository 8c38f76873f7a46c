"""The tensor dialect, and the reading of a tensor at indices that are tensors too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.errors import ModelError
from treadle.frontends.mlir.syntax import Operation, kept_axes, mixed
from treadle.frontends.mlir.tensors.importer import Item, Loop, Scope, dtype_of, imports, sizes_of
from treadle.graph import ops
from treadle.graph.builder import current
from treadle.graph.nodes import Value
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Shape


def _positions(scope: Scope, shape: Shape, indices: Sequence[Item]) -> Value:
    """Row-major, and checked."""
    pairs = zip((scope.where_taken(scope.tensor(x), 0) for x in indices), shape, strict=True)
    inside = [ops.checked_within(x, size - 1, "an index") for x, size in pairs]
    return ops.ravel(inside, shape) if inside else ops.scalar(0)


def element(scope: Scope, x: Value, indices: Sequence[Item]) -> Value:
    """A view, unless an index is computed or guarded, or two are the same loop."""
    loops = [each.axis for each in indices if isinstance(each, Loop)]
    if scope.taken or any(isinstance(x, Value) for x in indices) or len(set(loops)) < len(loops):
        flat = ops.reshape(x, (ix.product(x.shape),))
        return ops.take(flat, _positions(scope, x.shape, indices), 0)
    for axis, index in reversed(list(enumerate(indices))):
        size = x.shape[axis]
        if isinstance(index, Loop):
            count = scope.counts[index.axis]
            ops.require(count, "le", size, "a loop of ", count, " reads an axis of size ", size)
            x = ops.slice_axis(x, axis, 0, count)
        else:
            message = "the index ", (position := scope.size(index)), " is outside a size of ", size
            ops.require(0, "le", position, *message)
            ops.require(position + 1, "le", size, *message)
            x = ops.pick(x, axis, position)
    x = ops.transpose(x, sorted(range(len(loops)), key=loops.__getitem__))
    return ops.unsqueeze(x, [n for n in range(len(scope.counts)) if n not in loops]) if loops else x


@imports("tensor.extract")
def _extract(scope: Scope, op: Operation, x: Value, *indices: Item) -> Item:
    found = element(scope, x, indices)
    known = ops.known_indices(found) if found.dtype is DType.i64 and not found.shape else None
    return known[0] if known else found


def _shape(scope: Scope, op: Operation, open_: Sequence[Item]) -> Shape:
    sizes = map(scope.size, open_)
    return ops.checked_shape([next(sizes) if n is None else n for n in sizes_of(op.results[0])])


@imports("tensor.empty")
def _empty(scope: Scope, op: Operation, *sizes: Item) -> Value:
    return ops.full(_shape(scope, op, sizes), 0, dtype_of(op.results[0]))


@imports("tensor.splat")
def _splat(scope: Scope, op: Operation, value: Item, *sizes: Item) -> Value:
    return ops.broadcast_to(scope.tensor(value, dtype_of(op.results[0])), _shape(scope, op, sizes))


def _generated(scope: Scope, op: Operation, shape: Shape) -> Value:
    loops = [Loop(axis) for axis in range(len(shape))]
    body = Scope(scope, loops, shape)
    return body.tensor(body.run(op.body, loops)[0], dtype_of(op.results[0]))


@imports("tensor.generate")
def _generate(scope: Scope, op: Operation, *sizes: Item) -> Value:
    return ops.broadcast_to(_generated(scope, op, shape := _shape(scope, op, sizes)), shape)


@imports("tensor.from_elements")
def _from_elements(scope: Scope, op: Operation, *items: Any) -> Value:
    dtype, shape = dtype_of(op.results[0]), _shape(scope, op, ())
    if not any(isinstance(each, Value | Loop) for each in items):
        return ops.reshape(ops.sizes(items, (len(items),), dtype), shape)
    return ops.reshape(ops.stack([scope.tensor(each, dtype) for each in items], 0), shape)


@imports("tensor.cast")
def _cast(scope: Scope, op: Operation, x: Value) -> Value:
    return x


@imports("tensor.dim")
def _dim(scope: Scope, op: Operation, x: Value, axis: Item) -> Item:
    if not isinstance(axis, int) or not 0 <= axis < len(x.shape):
        raise ModelError("its axis is not a constant below the rank", "Give it one that is.")
    return x.shape[axis]


@imports("tensor.rank")
def _rank(scope: Scope, op: Operation, x: Value) -> Item:
    return len(x.shape)


@imports("tensor.collapse_shape")
def _collapse(scope: Scope, op: Operation, x: Value) -> Value:
    return ops.reshape(x, [ix.product(x.shape[n] for n in group) for group in op["reassociation"]])


@imports("tensor.expand_shape")
def _expand(scope: Scope, op: Operation, x: Value, *sizes: Item) -> Value:
    return ops.reshape(x, mixed(op["static_output_shape"], list(map(scope.size, sizes))))


@imports("tensor.reshape")
def _reshape(scope: Scope, op: Operation, x: Value, shape: Value) -> Value:
    return ops.reshape(x, ops.checked_shape(ops.read_sizes(shape, "the shape")))


@imports("tensor.concat")
def _concat(scope: Scope, op: Operation, *pieces: Value) -> Value:
    return ops.concat(pieces, op["dim"])


@imports("tensor.pad")
def _pad(scope: Scope, op: Operation, *operands: Item) -> Value:
    (x,), *open_ = op.segments(operands)
    given = [list(map(scope.size, each)) for each in open_]
    before, after = map(mixed, (op["static_low"], op["static_high"]), given)
    shape = tuple(map(ix.total, zip(before, x.shape, after, strict=True)))
    if not (fill := _generated(scope, op, shape)).shape:
        return ops.pad(x, before, after, fill)
    is_own = ops.pad(ops.full(x.shape, 1, DType.bool_), before, after, ops.scalar(0, DType.bool_))
    return ops.where(is_own, ops.pad(x, before, after, ops.scalar(0, x.dtype)), fill)


def _box(scope: Scope, op: Operation, whole: Value, open_: Sequence[Sequence[Item]]) -> list[Any]:
    """The start, size and step of each axis of a slice, which is checked to lie inside."""
    names = "static_offsets", "static_sizes", "static_strides"
    given = (
        mixed(op[x], list(map(scope.size, each))) for x, each in zip(names, open_, strict=True)
    )
    axes = list(zip(*given, strict=True))
    for axis, ((start, size, step), limit) in enumerate(zip(axes, whole.shape, strict=True)):
        message = f"the slice is outside axis {axis}, which has size ", limit
        ops.require(0, "le", size, "the slice has the size ", size)
        has_elements = 1 if current().proves(1, size) else ix.minimum(size, 1)
        for end in start, start + (size - 1) * step:
            ops.require(0, "le", end * has_elements, *message)
            ops.require((end + 1) * has_elements, "le", limit, *message)
    return axes


@imports("tensor.extract_slice")
def _extract_slice(scope: Scope, op: Operation, *operands: Item) -> Value:
    (x,), *open_ = op.segments(operands)
    for axis, (start, size, step) in enumerate(_box(scope, op, x, open_)):
        if isinstance(step, int) and step:
            x = ops.slice_axis(x, axis, start, size, step)
        else:
            x = ops.take(x, ops.add(ops.mul(ops.iota(size), step), start), axis)
    return ops.reshape(x, [x.shape[axis] for axis in kept_axes(op, sizes_of(op.results[0]))])


@imports("tensor.insert_slice")
def _insert_slice(scope: Scope, op: Operation, *operands: Item) -> Value:
    (part,), (whole,), *open_ = op.segments(operands)
    axes = _box(scope, op, whole, open_)
    part = ops.reshape(part, [size for _, size, _ in axes])
    if not axes or all(x == (0, size, 1) for x, size in zip(axes, whole.shape, strict=True)):
        return part
    coordinates = [
        ops.add(ops.mul(ops.iota(size, axis, len(axes)), step), start)
        for axis, (start, size, step) in enumerate(axes)
    ]
    return _with(whole, ops.broadcast_to(ops.ravel(coordinates, whole.shape), part.shape), part)


@imports("tensor.insert")
def _insert(scope: Scope, op: Operation, value: Item, whole: Value, *indices: Item) -> Value:
    return _with(whole, _positions(scope, whole.shape, indices), scope.tensor(value, whole.dtype))


def _with(whole: Value, positions: Value, part: Value) -> Value:
    count, column = ix.product(part.shape), ops.reshape(whole, (ix.product(whole.shape), 1))
    changed = ops.scatter(column, ops.reshape(positions, (count,)), ops.reshape(part, (count, 1)))
    return ops.reshape(changed, whole.shape)
