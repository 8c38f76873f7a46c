"""Gathers and scatters of single elements and of rows."""

from treadle.errors import ModelError
from treadle.graph import ops
from treadle.graph.nodes import Reducer, Value
from treadle.ir.dtypes import DType
from treadle.ir.index import product
from treadle.ir.operations import NUMBERS

_REDUCERS: dict[str, Reducer | None] = {
    "none": None,
    "add": "add",
    "mul": "mul",
    "min": "min",
    "max": "max",
    "mean": "add",
}


def _element_positions(x: Value, indices: Value, axis: int) -> Value:
    """Positions in the flattened x: along `axis` as `indices` says, elsewhere where they are."""
    rank = len(x.shape)
    axis = ops.checked_axis(axis, rank)
    ops.check_rank(indices, "the tensor of indices", rank, rank)
    coordinates = []
    for other, (count, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other == axis:
            coordinates.append(ops.checked_indices(indices, size))
        else:
            ops.require(count, "le", size, "the indices ", indices.shape, " exceed ", x.shape)
            coordinates.append(ops.iota(count, other, rank))
    return ops.ravel(coordinates, x.shape)


def _row_positions(x: Value, indices: Value, batch_rank: int) -> tuple[Value, int]:
    """The positions that tuples of indices have in the leading axes of x, and how many axes."""
    ops.check_rank(indices, "the tensor of indices", batch_rank + 1)
    *outer, length = indices.shape
    if not isinstance(length, int) or not 0 <= batch_rank <= len(x.shape) - length:
        raise ModelError(f"indices of the shape {list(indices.shape)} do not fit {list(x.shape)}")
    outer[:batch_rank] = x.shape[:batch_rank]
    indices = ops.with_shape(indices, (*outer, length), "the tensor of indices")
    coordinates = [ops.iota(outer[axis], axis, len(outer)) for axis in range(batch_rank)]
    for position in range(length):
        column = ops.reshape(ops.slice_axis(indices, len(outer), position, 1), outer)
        coordinates.append(ops.checked_indices(column, x.shape[batch_rank + position]))
    rank = len(coordinates)
    flat = ops.ravel(coordinates, x.shape[:rank]) if rank else ops.scalar(0)
    return ops.broadcast_to(flat, tuple(outer)), rank


def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take(ops.reshape(x, [product(x.shape)]), _element_positions(x, indices, axis), 0)


def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    rows, rank = _row_positions(x, indices, batch_dims)
    return ops.take(ops.reshape(x, (product(x.shape[:rank]), *x.shape[rank:])), rows, 0)


def _scatter(x: Value, rank: int, rows: Value, updates: Value, reduction: str) -> Value:
    """Updates x, seen as a matrix whose rows are its first `rank` axes."""
    ops.check_choice("reduction", reduction, _REDUCERS)
    updates = ops.with_shape(updates, (*rows.shape, *x.shape[rank:]), "the tensor of updates")
    table, updates = ops.flatten(x, rank), ops.flatten(updates, len(rows.shape))
    rows = ops.reshape(rows, updates.shape[:1])
    reducer = _REDUCERS[reduction]
    if x.dtype is DType.bool_ and reducer in ("add", "mul"):
        reducer = "max" if reducer == "add" else "min"
    if reduction == "mean":
        return ops.reshape(_scatter_mean(table, rows, updates), x.shape)
    return ops.reshape(ops.scatter(table, rows, updates, reducer), x.shape)


def _scatter_mean(table: Value, rows: Value, updates: Value) -> Value:
    dtype = ops.common_dtype([table, updates], NUMBERS, "a mean")
    wide = DType.f64 if dtype.is_float else DType.u64 if dtype is DType.u64 else DType.i64

    def total(own: Value, added: Value) -> Value:
        return ops.scatter(ops.cast(own, wide), rows, ops.cast(added, wide), "add")

    counts = total(*(ops.full((each.shape[0], 1), 1, wide) for each in (table, updates)))
    if dtype.is_float or dtype.size < 8:
        quotient = "div" if dtype.is_float else "floordiv"
        return ops.cast(ops.elementwise(quotient, total(table, updates), counts), dtype)
    # Nothing is wider, so the quotients and the remainders are added up apart.
    whole, rests = (
        total(
            ops.elementwise(f, table, counts),
            ops.elementwise(f, updates, ops.take(counts, rows, 0)),
        )
        for f in ("floordiv", "mod")
    )
    return ops.add(whole, ops.div(rests, counts))


def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scatter(x, len(x.shape), _element_positions(x, indices, axis), updates, reduction)


def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    rows, rank = _row_positions(x, indices, 0)
    return _scatter(x, rank, rows, updates, reduction)
