"""Operators that only rearrange elements."""

import functools
import math
from collections.abc import Sequence
from typing import TypeVar

from treadle.errors import ModelError
from treadle.graph.builder import current
from treadle.graph.folding import emit
from treadle.graph.nodes import Broadcast, Concat, Pad, Reshape, Slice, Transpose, Value
from treadle.graph.ops.checks import (
    check_elements,
    checked_axes,
    checked_axis,
    checked_shape,
    common_dtype,
    require,
)
from treadle.ir.index import (
    Derived,
    Index,
    Shape,
    Symbol,
    cost_of,
    maximum,
    minimum,
    product,
    substitute,
    symbols_of,
    terms_of,
    total,
)
from treadle.ir.operations import ANY
from treadle.ir.sizes import Named, bounded_shape, named

T = TypeVar("T")

#: A wider concatenation is a tree, whose parts share their kernels and are written in place.
MOST_PIECES = 32
_MOST_STRETCHED = 4


def replaced(items: Sequence[T], axis: int, item: T) -> tuple[T, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def reshape(x: Value, shape: Sequence[Index]) -> Value:
    shape = tuple(shape)
    require(product(x.shape), "eq", product(shape), "cannot reshape ", x.shape, " to ", shape)
    return emit(Reshape(), [x], x.dtype, shape)


def flatten(x: Value, axis: int) -> Value:
    """A matrix whose columns are the axes from `axis` on."""
    if axis != len(x.shape):
        axis = checked_axis(axis, len(x.shape))
    return emit(Reshape(), [x], x.dtype, (product(x.shape[:axis]), product(x.shape[axis:])))


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    rank = len(x.shape) + len(axes)
    axes, sizes = checked_axes(axes, rank), iter(x.shape)
    shape = tuple(1 if axis in axes else next(sizes) for axis in range(rank))
    return emit(Reshape(), [x], x.dtype, shape)


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    axes = checked_axes(axes, len(x.shape))
    for axis in axes:
        require(x.shape[axis], "eq", 1, f"axis {axis} of ", x.shape, " does not have size 1")
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return emit(Reshape(), [x], x.dtype, shape)


def transpose(x: Value, order: Sequence[int]) -> Value:
    if sorted(order) != list(range(len(x.shape))):
        raise ModelError(f"{list(order)} is not an order of the axes of {list(x.shape)}")
    return emit(Transpose(tuple(order)), [x], x.dtype, tuple(x.shape[axis] for axis in order))


def swap_axes(x: Value, first: int, second: int) -> Value:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    return transpose(x, order)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(len(x.shape)))
    moved = order.pop(checked_axis(source, len(order)))
    order.insert(checked_axis(destination, len(x.shape)), moved)
    return transpose(x, order)


def slice_axis(x: Value, axis: int, start: Index, size: Index, step: int = 1) -> Value:
    """`size` elements from `start` on. The caller makes sure that they all lie in x."""
    rank = len(x.shape)
    op = Slice(replaced([0] * rank, axis, start), replaced([1] * rank, axis, step))
    return emit(op, [x], x.dtype, replaced(x.shape, axis, size))


def pick(x: Value, axis: int, position: Index) -> Value:
    """x at one position of an axis, without that axis. The caller makes sure that it lies in x."""
    axis = checked_axis(axis, len(x.shape))
    return squeeze(slice_axis(x, axis, position, 1), [axis])


def flip(x: Value, axis: int) -> Value:
    return slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def with_shape(x: Value, shape: Shape, what: str) -> Value:
    """x, checked to have this shape, and with its sizes spelled that way."""
    if x.shape == (shape := bounded_shape(shape)):
        return x
    if len(x.shape) != len(shape):
        raise ModelError(f"{what} has the shape {list(x.shape)}, but {list(shape)} is needed")
    for found, size in zip(x.shape, shape, strict=True):
        require(found, "eq", size, f"{what} has the shape ", x.shape, ", but ", shape, " is needed")
    return _respelled(x, shape)


def _respelled(x: Value, shape: Shape) -> Value:
    return emit(Slice((0,) * len(shape), (1,) * len(shape)), [x], x.dtype, shape)


def plainest(*sizes: Index) -> Index:
    """Of sizes that are equal at run time, the one with the simplest expression."""
    return min(sizes, key=lambda size: (cost_of(size), not isinstance(size, Symbol)))


def _may_stretch(size: Index, other: Index) -> bool:
    """Whether `size` may be 1 at a time when `other` is not."""
    if isinstance(size, int):
        return size == 1
    if isinstance(size, Symbol) and substitute(other, {size: 1}) == 1:
        return False
    least = _defined(size)
    if isinstance(least, Derived) and least.kind == "min" and other in (least.left, least.right):
        return not current().proves(2, least.left + least.right - other)
    if math.gcd(*(factor for _, factor in terms_of(size))) > 1:
        return False
    proves = current().proves
    return not proves(2, size) and not (proves(size, other) and proves(other, size))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that NumPy's rules give. `broadcast_to` checks that each shape fits it."""
    shapes = tuple(map(bounded_shape, shapes))
    result = max(shapes, key=len)
    for shape in shapes:
        if shape != result:
            result = tuple(map(_broadcast_size, result, _ranked(shape, len(result))))
    return result


def _broadcast_size(a: Index, b: Index) -> Index:
    if a in (1, b) or b == 1:
        return b if a == 1 else a
    match _may_stretch(a, b), _may_stretch(b, a):
        case True, True:
            return _stretched(a, b)
        case False, False:
            return plainest(a, b)
        case stretches, _:
            return b if stretches else a


def _stretched(a: Index, b: Index) -> Index:
    """The larger size, or 0 if either is 0. Stretching the same sizes again adds nothing to it."""
    first, second = _stretched_from(a), _stretched_from(b)
    if {*first} >= {*second} or {*second} >= {*first}:
        return a if len(first) >= len(second) else b
    sizes = list(dict.fromkeys(first + second))
    sizes = sizes if len(sizes) <= _MOST_STRETCHED else [a, b]
    is_filled = minimum(functools.reduce(minimum, sizes), 1)
    stretched = named(functools.reduce(maximum, sizes) * is_filled)
    current().stretched.setdefault(stretched, sizes)
    return stretched


def _stretched_from(size: Index) -> list[Index]:
    return current().stretched.get(size, [size])


def _defined(size: Index) -> Index:
    return size.definition if isinstance(size, Named) else size


def _ranked(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def broadcast_to(x: Value, shape: Shape) -> Value:
    if x.shape == (shape := bounded_shape(shape)):
        return x
    if len(x.shape) > len(shape):
        raise ModelError(f"cannot broadcast {list(x.shape)} to {list(shape)}")
    message = "cannot broadcast ", x.shape, " to ", shape
    if len(x.shape) < len(shape):
        x = emit(Reshape(), [x], x.dtype, _ranked(x.shape, len(shape)))
    for axis, (size, wanted) in enumerate(zip(x.shape, shape, strict=True)):
        if size in (1, wanted):
            continue
        if wanted != 1 and _may_stretch(size, wanted):
            require(minimum(maximum(size - 1, 1 - size), 1) * (size - wanted), "eq", 0, *message)
        else:
            require(size, "eq", wanted, *message)
            x = _respelled(x, replaced(x.shape, axis, wanted))
    return emit(Broadcast(), [x], x.dtype, shape)


def concat(pieces: Sequence[Value], axis: int) -> Value:
    dtype, rank = common_dtype(pieces, ANY, "a concatenation"), len(pieces[0].shape)
    axis = checked_axis(axis, rank)
    if any(len(piece.shape) != rank for piece in pieces):
        raise ModelError(f"cannot concatenate the shapes {[list(p.shape) for p in pieces]}")
    shape = [plainest(*sizes) for sizes in zip(*(piece.shape for piece in pieces), strict=True)]
    pieces = [
        with_shape(piece, replaced(shape, axis, piece.shape[axis]), f"piece {position}")
        for position, piece in enumerate(pieces)
    ]

    def joined(group: Sequence[Value]) -> Value:
        length = total(piece.shape[axis] for piece in group)
        return emit(Concat(axis), group, dtype, check_elements(replaced(shape, axis, length)))

    while len(pieces) > MOST_PIECES:
        pieces = [joined(pieces[n : n + MOST_PIECES]) for n in range(0, len(pieces), MOST_PIECES)]
    return joined(pieces)


def stack(pieces: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(piece, [axis]) for piece in pieces], axis)


def pad(x: Value, before: Sequence[Index], after: Sequence[Index], fill: Value) -> Value:
    """Surrounds x with a scalar. A negative amount cuts elements off."""
    common_dtype([x, fill], ANY, "padding")
    shape = checked_shape([total(sizes) for sizes in zip(before, x.shape, after, strict=True)])
    if not symbols_of(*before) and all(map(_lies_inside, before, shape, x.shape)):
        starts = tuple(-amount for amount in before)
        return emit(Slice(starts, (1,) * len(shape)), [x], x.dtype, shape)
    return emit(Pad(tuple(before)), [x, reshape(fill, ())], x.dtype, shape)


def with_length(x: Value, axis: int, length: Index, fill: Value) -> Value:
    """x cut off, or filled up with a scalar, at the end of one axis."""
    none: list[Index] = [0] * len(x.shape)
    return pad(x, none, replaced(none, axis, length - x.shape[axis]), fill)


def _lies_inside(before: Index, size: Index, whole: Index) -> bool:
    return current().proves(before, 0) and current().proves(size - before, whole)
