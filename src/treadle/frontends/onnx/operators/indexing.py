"""Gathers, scatters, and selection by a mask."""

from treadle.errors import ModelError
from treadle.frontends.onnx.arguments import check_choice, checked_lengths
from treadle.frontends.onnx.registry import operator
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


@operator("Gather", since=1)
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.gather(x, indices, axis)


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


@operator("GatherElements", since=11)
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take(ops.reshape(x, [product(x.shape)]), _element_positions(x, indices, axis), 0)


@operator("GatherND", since=11)
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    rows, rank = _row_positions(x, indices, batch_dims)
    return ops.take(ops.reshape(x, (product(x.shape[:rank]), *x.shape[rank:])), rows, 0)


def _scatter(x: Value, rank: int, rows: Value, updates: Value, reduction: str) -> Value:
    """Updates x, seen as a matrix whose rows are its first `rank` axes."""
    check_choice("reduction", reduction, _REDUCERS)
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


@operator("Scatter", since=9)
@operator("ScatterElements", since=11)
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scatter(x, len(x.shape), _element_positions(x, indices, axis), updates, reduction)


@operator("ScatterND", since=11)
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    rows, rank = _row_positions(x, indices, 0)
    return _scatter(x, rank, rows, updates, reduction)


@operator("NonZero", since=9)
def nonzero(x: Value) -> Value:
    flat = ops.unsqueeze(ops.true_positions(ops.cast(x, DType.bool_)), [0])
    if not x.shape:
        return ops.slice_axis(flat, 0, 0, 0)
    coordinates = []
    for size in reversed(x.shape[1:]):
        coordinates.append(ops.elementwise("rem", flat, size))
        flat = ops.div(flat, size)
    return ops.concat([flat, *reversed(coordinates)], 0)


@operator("Compress", since=9)
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    ops.check_rank(condition, "the condition", 1, 1)
    if axis is None:
        x, axis = ops.reshape(x, [product(x.shape)]), 0
    return ops.gather(x, ops.true_positions(ops.cast(condition, DType.bool_)), axis)


@operator("Trilu", since=14)
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    ops.check_rank(x, "the input", 2)
    diagonal = ops.sub(ops.iota(x.shape[-1], 1, 2), ops.iota(x.shape[-2], 0, 2))
    edge = ops.reshape(k, ()) if k else ops.scalar(0)
    kept = ops.less_equal(edge, diagonal) if upper else ops.less_equal(diagonal, edge)
    return ops.where(kept, x, 0)


@operator("ReverseSequence", since=10)
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    ops.check_rank(x, "the input", 2)
    if {batch_axis, time_axis} != {0, 1}:
        raise ModelError(f"its axes are {batch_axis} and {time_axis}, but must be 0 and 1")
    lengths = checked_lengths(lengths, x.shape[batch_axis], x.shape[time_axis])
    ends, times = ops.unsqueeze(lengths, [time_axis]), ops.iota(x.shape[time_axis], time_axis, 2)
    sources = ops.where(ops.less(times, ends), ops.sub(ops.sub(ends, 1), times), times)
    coordinates = [sources, ops.iota(x.shape[batch_axis], batch_axis, 2)]
    rows = ops.ravel(coordinates[::-1] if time_axis else coordinates, x.shape[:2])
    return ops.take(ops.reshape(x, (product(x.shape[:2]), *x.shape[2:])), rows, 0)


@operator("TensorScatter", since=24)
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    """Each element of the result chooses its source, which needs no order among the writes."""
    check_choice("mode", mode, ("linear", "circular"))
    rank = len(cache.shape)
    axis = ops.checked_axis(axis, rank)
    if axis == 0:
        raise ModelError("axis 0 is the batch, and cannot be the axis of the sequence")
    ops.check_rank(update, "the update", rank, rank)
    batch, capacity, length = cache.shape[0], cache.shape[axis], update.shape[axis]
    update = ops.with_shape(update, ops.replaced(cache.shape, axis, length), "the update")
    ops.require(length, "le", capacity, "the update ", update.shape, " exceeds ", cache.shape)
    starts = ops.with_shape(starts or ops.full((batch,), 0, DType.i64), (batch,), "write_indices")
    if mode == "linear":
        starts = checked_lengths(starts, batch, capacity - length, "write_indices")
    offsets = ops.sub(ops.iota(capacity), ops.reshape(starts, (batch, *[1] * axis)))
    offsets = ops.elementwise("mod", offsets, capacity)
    # One more row behind each update gives the positions that keep their value something to read.
    padded = ops.with_length(update, axis, length + 1, ops.scalar(0, update.dtype))
    leading = [ops.iota(size, other, axis + 1) for other, size in enumerate(cache.shape[:axis])]
    rows = ops.ravel([*leading, ops.minimum(offsets, length)], padded.shape[: axis + 1])
    table = ops.reshape(padded, (product(padded.shape[: axis + 1]), *padded.shape[axis + 1 :]))
    is_new = ops.unsqueeze(ops.less(offsets, length), range(axis + 1, rank))
    return ops.where(is_new, ops.take(table, rows, 0), cache)
