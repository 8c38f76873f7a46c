"""Checks on operands: a `ModelError` now if one cannot hold, a `Require` if only a run can tell."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, TypeAlias

from treadle.errors import ModelError
from treadle.graph.builder import current
from treadle.graph.nodes import Require, Value
from treadle.graph.sizes import entries_of
from treadle.ir.dtypes import DType
from treadle.ir.index import MOST_ELEMENTS, Index, Shape, is_nonnegative, maximum
from treadle.ir.intervals import INT32
from treadle.ir.sizes import bounded_shape, roots_of, spelled

#: Text, a size, or a shape.
MessagePart: TypeAlias = "str | Index | Shape"

#: No tensor has more elements, so that sizes and byte offsets cannot overflow.
MAX_TENSOR_ELEMENTS = MOST_ELEMENTS
#: A larger window, stride or block could overflow the arithmetic of positions.
_MAX_EXTENT = 1 << 24


class NotConstantError(ModelError):
    """A tensor that decides a rank or an axis is known only at run time."""

    def __init__(self, message: str, value: Value) -> None:
        super().__init__(message)
        self.value = value


class SizeError(ModelError):
    """A check of sizes fails for every input that the graph takes."""


def require(
    left: Index, relation: Literal["eq", "le"], right: Index, *message: MessagePart
) -> None:
    """Makes sure that `left == right` or `left <= right`, for all the nodes that follow."""
    builder = current()
    claims = [(left, right), (right, left)] if relation == "eq" else [(left, right)]
    if left == right or all(builder.proves(*claim) for claim in claims):
        return
    parts = tuple(_flatten(message))
    if any(is_nonnegative(low - high - 1) for low, high in claims):
        raise SizeError("".join(part if isinstance(part, str) else spelled(part) for part in parts))
    where = (f"node '{builder.sources[0]}': ",) if builder.sources else ()
    builder.append(Require(left, relation, right, (*where, *parts)), ())
    for claim in claims:
        builder.assume(*claim)


def _flatten(message: Sequence[MessagePart]) -> Iterator[str | Index]:
    for part in message:
        if isinstance(part, tuple):
            yield "["
            for axis, size in enumerate(part):
                yield from (", ", size) if axis else (size,)
            yield "]"
        else:
            yield part


def known_indices(x: Value) -> list[Index] | None:
    """The elements of a small tensor that decides a size, if they are known.

    Any size that was cast to i32 on the way is checked to fit.
    """
    if (entries := entries_of(x)) is None:
        return None
    for size in dict.fromkeys(size for entry in entries for size in entry.narrowed):
        message = "the size ", size, " does not fit in the int32 that the model keeps it in"
        require(INT32[0], "le", size, *message)
        require(size, "le", INT32[1], *message)
    return [entry.value for entry in entries]


def is_from_data(*indices: Index) -> bool:
    """Whether any of these depends on a tensor's elements, and so may be any number at all."""
    return any(not symbol.is_nonnegative for symbol in roots_of(*indices))


def checked_shape(sizes: Sequence[Index]) -> Shape:
    """A shape that a model has computed, made sure to be one that a tensor can have."""
    shape = bounded_shape(sizes)
    bounded = not is_from_data(*shape)
    elements: Index = 1
    for size in shape:
        require(0, "le", size, "the shape ", shape, " has a negative size")
        if isinstance(size, int) or not bounded:
            limit = MAX_TENSOR_ELEMENTS // elements
            require(size, "le", limit, "the shape ", shape, " has more than 2^48 elements")
            elements *= maximum(size, 1)
    # Index arithmetic knows nothing of checks, so the sign has to show in the expression.
    return bounded_shape(maximum(size, 0) if is_from_data(size) else size for size in shape)


def check_elements(shape: Shape) -> Shape:
    """Refuses a shape whose fixed sizes alone are too large."""
    if math.prod(size for size in shape if isinstance(size, int)) > MAX_TENSOR_ELEMENTS:
        raise SizeError(f"the shape {list(shape)} has more than 2^48 elements")
    return shape


def checked_axis(axis: int, rank: int) -> int:
    """The axis, counted from the front."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def checked_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    result = tuple(checked_axis(axis, rank) for axis in axes)
    if len(set(result)) < len(result):
        raise ModelError(f"the axes {list(axes)} name an axis twice")
    return result


def check_rank(x: Value, what: str, low: int, high: int | None = None) -> None:
    """Checks that the rank is at least `low`, and at most `high` if that is given."""
    rank = len(x.shape)
    if rank < low or (high is not None and rank > high):
        wanted = f"at least {low}" if high is None else low if low == high else f"{low} to {high}"
        raise ModelError(f"{what} must have rank {wanted}, but its shape is {list(x.shape)}")


def common_dtype(values: Sequence[Value], allowed: frozenset[DType], what: str) -> DType:
    dtype = values[0].dtype
    for value in values:
        if value.dtype is not dtype:
            raise ModelError(f"the operands of {what} differ in type: {dtype} and {value.dtype}")
    if dtype not in allowed:
        raise ModelError(f"{what} is not defined for {dtype}")
    return dtype


def check_choice(name: str, value: str | int, choices: Collection[str | int]) -> None:
    if value not in choices:
        raise ModelError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")


def check_length(name: str, items: Collection[object], length: int) -> None:
    if len(items) != length:
        raise ModelError(f"{name} must have {length} entries, not {len(items)}")


def check_extents(name: str, extents: Sequence[int], least: int = 1) -> None:
    if not all(least <= extent <= _MAX_EXTENT for extent in extents):
        raise ModelError(f"{name} is {list(extents)}, but must be from {least} to 2^24")
