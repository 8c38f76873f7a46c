"""Gathers, scatters, and selection by a mask."""

from treadle.errors import ModelError
from treadle.frontends.onnx.arguments import checked_lengths
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.formulas import indexing
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import product

operator("GatherElements", since=11)(indexing.gather_elements)
operator("GatherND", since=11)(indexing.gather_nd)
operator("Scatter", since=9)(indexing.scatter_elements)
operator("ScatterElements", since=11)(indexing.scatter_elements)
operator("ScatterND", since=11)(indexing.scatter_nd)


@operator("Gather", since=1)
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.gather(x, indices, axis)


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
    ops.check_choice("mode", mode, ("linear", "circular"))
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
    places = ops.add(ops.iota(length), ops.reshape(starts, (batch, *[1] * axis)))
    leading = [ops.iota(size, other, axis + 1) for other, size in enumerate(cache.shape[:axis])]
    rows = ops.ravel([*leading, ops.elementwise("mod", places, capacity)], cache.shape[: axis + 1])
    table, updates = (ops.flatten(x, axis + 1) for x in (cache, update))
    return ops.reshape(
        ops.scatter(table, ops.reshape(rows, updates.shape[:1]), updates), cache.shape
    )
