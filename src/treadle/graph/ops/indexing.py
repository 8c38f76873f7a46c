"""Operators that turn a tensor's elements into positions or sizes, and the checks they need."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.graph import match
from treadle.graph.bounds import bounds_of
from treadle.graph.builder import current
from treadle.graph.folding import emit
from treadle.graph.nodes import (
    Gather,
    Iota,
    ReadSize,
    Reducer,
    Reshape,
    Scatter,
    TruePositions,
    Value,
)
from treadle.graph.ops.arithmetic import (
    add,
    cast,
    clip,
    either,
    less,
    less_equal,
    maximum,
    mul,
    where,
)
from treadle.graph.ops.checks import (
    MAX_TENSOR_ELEMENTS,
    NotConstantError,
    checked_axis,
    checked_shape,
    common_dtype,
    known_indices,
    require,
)
from treadle.graph.ops.reductions import reduce_all
from treadle.graph.ops.views import reshape, slice_axis, unsqueeze, with_shape
from treadle.graph.sizes import MAX_ELEMENTS, entries_of, indices_of, origin_of
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol, product, range_of, symbols_of
from treadle.ir.operations import ANY, INTEGERS, OPERATIONS

_LOWEST = -(1 << 63)
_DEEPEST_BOUNDS = 4


def iota(size: Index, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, 2, ... along one axis of a tensor whose other axes have size 1."""
    vector = emit(Iota(), (), DType.i64, (size,))
    return unsqueeze(vector, [other for other in range(rank) if other != axis])


def define_size(x: Value, name: str, low: Index | None = None, high: Index | None = None) -> Symbol:
    """A symbol for an i64 scalar's value. The caller makes sure that it lies within the bounds."""
    builder = current()
    if x not in builder.symbols:
        if high is not None and _has_deep_bounds(high):
            high = range_of(high)[1]
        builder.symbols[x] = Symbol(f"{name}{len(builder.symbols)}", low, high)
        builder.append(ReadSize(builder.symbols[x]), [x])
    return builder.symbols[x]


def _has_deep_bounds(bound: Index) -> bool:
    """Whether a chain of symbols, each bounded by the last, should end here."""
    symbols = symbols_of(bound)
    for _ in range(_DEEPEST_BOUNDS):
        symbols = symbols_of(*(each.high for each in symbols if each.high is not None))
    return bool(symbols)


def read_size(x: Value, name: str, low: Index | None = None, high: Index | None = None) -> Index:
    """As `define_size`, unless the value is known already."""
    known = known_indices(x)
    return known[0] if known else define_size(x, name, low, high)


def read_sizes(x: Value, what: str) -> list[Index]:
    """The elements of a small integer tensor, read at run time where they are not known now."""
    common_dtype([x], INTEGERS, what)
    x = cast(x, DType.i64)
    if (known := known_indices(x)) is not None:
        return known
    count = product(x.shape)
    if not isinstance(count, int) or count > MAX_ELEMENTS:
        message = f"{what} must have a small, fixed length, not the shape {list(x.shape)}"
        raise NotConstantError(message, x)
    entries = (_element(*origin_of(x, position)) for position in range(count))
    # Whatever lies beyond any size acts alike, and clipping it keeps sums from overflowing.
    limit = 2 * MAX_TENSOR_ELEMENTS
    return [
        read_size(e if entries_of(e) else clip(e, -limit, limit), "size", -limit, limit)
        for e in entries
    ]


def _element(x: Value, position: int) -> Value:
    return reshape(slice_axis(reshape(x, [product(x.shape)]), 0, position, 1), ())


def read_count(x: Value, what: str) -> Index:
    """The one element of an integer tensor, which must not be negative."""
    return checked_shape(read_sizes(reshape(x, ()), what))[0]


def checked_indices(indices: Value, size: Index) -> Value:
    """i64 indices in [0, size), from indices that may count from the end or be out of range."""
    common_dtype([indices], INTEGERS, "indexing")
    indices = cast(indices, DType.i64)
    valid = " is out of range; the valid range is [", -size, ", ", size - 1, "]"
    bounds, proves = bounds_of(indices), current().proves
    if bounds and _reaches_its_bounds(indices):
        require(-size, "le", bounds[0], "index ", bounds[0], *valid)
        require(bounds[1] + 1, "le", size, "index ", bounds[1], *valid)
    elif not (bounds and proves(-size, bounds[0]) and proves(bounds[1] + 1, size)):
        outside = either(less(indices, -size), less_equal(size, indices))
        offenders = where(outside, maximum(indices, _LOWEST + 1), _LOWEST)
        worst = read_size(reduce_all(offenders, "max"), "index")
        require(worst, "eq", _LOWEST, "index ", worst, *valid)
    return where(less(indices, 0), add(indices, size), indices)


def _reaches_its_bounds(indices: Value) -> bool:
    (source,) = match.made_by(indices, Reshape) or (indices,)
    if isinstance(match.producer(source), Iota) or indices_of(indices) is not None:
        return True
    return match.constant(indices) is not None and match.static(indices.shape) is not None


def checked_within(x: Value, high: Index, what: str) -> Value:
    """An integer tensor as i64, made sure to have only elements from 0 to `high`."""
    common_dtype([x], INTEGERS, what)
    x = cast(x, DType.i64)
    outside = either(less(x, 0), less(high, x))
    found = read_size(cast(reduce_all(outside, "max"), DType.i64), "outside", 0, 1)
    require(found, "eq", 0, f"the elements of {what} must be from 0 to ", high)
    return x


def take(x: Value, indices: Value, axis: int, *, is_thorough: bool = False) -> Value:
    """As `numpy.take`. The caller makes sure that the i64 indices lie in [0, size)."""
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if product(indices.shape) == 1 and (known := indices_of(indices)):
        return reshape(slice_axis(x, axis, known[0], 1), shape)
    return emit(Gather(axis, is_thorough), [x, indices], x.dtype, shape)


def gather(x: Value, indices: Value, axis: int) -> Value:
    """As `numpy.take`, with a check of the indices."""
    axis = checked_axis(axis, len(x.shape))
    return take(x, checked_indices(indices, x.shape[axis]), axis)


def scatter(x: Value, rows: Value, updates: Value, reducer: Reducer | None = None) -> Value:
    """Updates rows of a matrix. The caller makes sure that the i64 `rows` are in range."""
    common_dtype([x, updates], OPERATIONS[reducer].dtypes if reducer else ANY, "a scatter")
    updates = with_shape(updates, (*rows.shape, x.shape[1]), "the tensor of updates")
    return emit(Scatter(reducer), [x, rows, updates], x.dtype, x.shape)


def true_positions(mask: Value) -> Value:
    """The row-major positions at which a bool tensor is true, as a vector."""
    size = product(mask.shape)
    mask = reshape(mask, [size])
    count = read_size(reduce_all(cast(mask, DType.i64), "add"), "count", 0, size)
    return emit(TruePositions(), [mask], DType.i64, (count,))


def ravel(coordinates: Sequence[Value], shape: Sequence[Index]) -> Value:
    """The row-major positions of coordinates that broadcast against each other."""
    flat = coordinates[0]
    for coordinate, size in zip(coordinates[1:], shape[1:], strict=True):
        flat = add(mul(flat, size), coordinate)
    return flat
