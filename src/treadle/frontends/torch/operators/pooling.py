"""Pooling of images and volumes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from treadle.frontends.torch.operators.layers import for_each_axis
from treadle.frontends.torch.registry import Result, aten, require_all
from treadle.graph import ops
from treadle.graph.formulas import windows
from treadle.graph.formulas.placement import place
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, ceildiv, maximum, product


def _pooled(
    rank: int, x: Value, taps: Sequence[int], stride: Sequence[int], padding: Sequence[int] | int
) -> tuple[Value, dict[str, Any]]:
    """x with a batch axis, and the attributes of its window."""
    taps, stride, padding = (for_each_axis(each, rank) for each in (taps, stride or taps, padding))
    x = x if len(x.shape) == rank + 2 else ops.unsqueeze(x, [0])
    return x, {"kernel_shape": taps, "strides": stride, "pads": padding * 2}


def _max_pool(
    rank: int,
    result: Result,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    dilation: Sequence[int] | int = 1,
    ceil_mode: bool = False,
) -> list[Value]:
    x, window = _pooled(rank, x, kernel_size, stride, padding)
    window |= {"dilations": for_each_axis(dilation, rank), "ceil_mode": ceil_mode}
    peaks, *places = windows.max_pool(x, **window, outputs=1 + result.wants_more)
    places = [ops.elementwise("rem", each, product(x.shape[2:])) for each in places]
    return [ops.reshape(each, result.shape) for each in (peaks, *places)]


def _average_pool(
    rank: int,
    result: Result,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    x, window = _pooled(rank, ops.cast(x, result.wide), kernel_size, stride, padding)
    if divisor_override is None:
        window |= {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
        return ops.reshape(windows.average_pool(x, **window), result.shape)
    taps, strides, pads = window.values()
    placed = place(x, taps, strides, (), pads, "NOTSET", ceil_mode)
    sums = ops.pool(x, "add", placed.window, placed.space)
    return ops.reshape(ops.div(sums, divisor_override), result.shape)


def _regions(x: Value, axis: int, count: Index) -> tuple[Value, Value, Value]:
    """x with an axis as two, [regions, taps]; where the taps are; and which are not repeats."""
    size, starts = x.shape[axis], ops.iota(count, 0, 2)
    if size % count == 0:
        shape = (count, size // count)
        x = ops.reshape(x, (*x.shape[:axis], *shape, *x.shape[axis + 1 :]))
        return x, ops.reshape(ops.iota(size), shape), ops.full(shape, True, DType.bool_)
    ops.require(1, "le", size, "the input ", x.shape, " is empty")
    last = ops.div(ops.add(ops.mul(starts, size), size - 1), count)
    taps = ops.add(ops.div(ops.mul(starts, size), count), ops.iota(ceildiv(size, count) + 1))
    positions = ops.minimum(taps, last)
    return ops.take(x, positions, axis), positions, ops.less_equal(taps, last)


def _ahead_of(x: Value, axes: int) -> Value:
    return ops.reshape(x, x.shape + (1,) * axes)


def _adaptive_max_pool(rank: int, result: Result, x: Value, output_size: object) -> list[Value]:
    first, space, coordinates = len(x.shape) - rank, x.shape[-rank:], []
    for axis, count in enumerate(result.shape[first:]):
        x, positions, _ = _regions(x, first + 2 * axis, count)
        coordinates.append(_ahead_of(positions, 2 * (rank - 1 - axis)))
    return _peaks(result, x, ops.ravel(coordinates, space), space)


def _fractional_max_pool(
    rank: int, result: Result, x: Value, taps: Sequence[int], output_size: object, samples: Value
) -> list[Value]:
    """Each plane has a sample for each axis, which shifts its windows."""
    space, planes, coordinates = x.shape[-rank:], product(x.shape[:-rank]), []
    # A larger batch of samples is allowed. Those of an image are for its width first.
    samples = ops.slice_axis(ops.flatten(samples, -1), 0, 0, planes)
    require_all(
        ops.both(ops.less_equal(0, samples), ops.less(samples, 1)), "a sample is not in [0, 1)"
    )
    for axis, count in enumerate(result.shape[-rank:]):
        shift = ops.reshape(ops.pick(samples, 1, axis if rank == 3 else 1 - axis), (planes, 1, 1))
        windows, last = ops.iota(count, 0, 2), space[axis] - taps[axis]
        step = ops.div(ops.scalar(last, shift.dtype), maximum(count - 1, 1))
        starts, first = (
            ops.cast(ops.mul(each, step), DType.i64)
            for each in (ops.add(ops.cast(windows, shift.dtype), shift), shift)
        )
        starts = ops.where(ops.equal(windows, count - 1), last, ops.sub(starts, first))
        positions = ops.add(ops.clip(starts, 0, last), ops.iota(taps[axis]))
        positions = ops.unsqueeze(positions, range(1, 1 + 2 * axis))
        coordinates.append(_ahead_of(positions, 2 * (rank - 1 - axis)))
    flat = ops.ravel(coordinates, space)
    offsets = ops.mul(ops.iota(planes, 0, len(flat.shape)), product(space))
    x = ops.take(ops.reshape(x, [product(x.shape)]), ops.add(offsets, flat), 0)
    return _peaks(result, x, flat, space)


def _peaks(result: Result, x: Value, flat: Value, space: Shape) -> list[Value]:
    """x ends in [regions, taps] for each axis of `space`, and `flat` says where those taps are."""
    taps = range(len(x.shape) - 2 * len(space) + 1, len(x.shape), 2)
    peaks = ops.reduce(x, "max", taps)
    # The first peak counts, but the last NaN.
    found = ops.reduce(ops.where(ops.equal(x, peaks), flat, product(space)), "min", taps)
    missing = ops.reduce(ops.where(ops.is_nan(x), flat, 0), "max", taps)
    places = ops.where(ops.is_nan(peaks), missing, found)
    return [ops.reshape(each, result.shape) for each in (peaks, places)]


for _rank in (2, 3):
    aten(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    aten(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    aten(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_max_pool, _rank))
    aten(f"fractional_max_pool{_rank}d")(functools.partial(_fractional_max_pool, _rank))


@aten("_adaptive_avg_pool3d")
def adaptive_average_pool(result: Result, x: Value, output_size: object) -> Value:
    x = ops.cast(x, result.wide)
    for after in range(3):
        axis = len(x.shape) - 1 - after
        x, _, counts = _regions(x, axis, result.shape[axis])
        counts = _ahead_of(counts, after)
        sums = ops.reduce(ops.where(counts, x, 0), "add", [axis + 1])
        x = ops.div(sums, ops.reduce(ops.cast(counts, x.dtype), "add", [1]))
        x = ops.squeeze(x, [axis + 1])
    return x


@aten("_adaptive_avg_pool2d_backward")
def adaptive_average_pool_backward(result: Result, gradient: Value, x: Value) -> Value:
    """The regions that cover an element are those that pooling the other way would give it."""
    y = ops.cast(gradient, result.wide)
    for after in range(2):
        axis = len(y.shape) - 1 - after
        _, _, counts = _regions(x, axis, y.shape[axis])
        sizes = ops.squeeze(ops.reduce(ops.cast(counts, y.dtype), "add", [1]), [1])
        y, _, counts = _regions(ops.div(y, _ahead_of(sizes, after)), axis, x.shape[axis])
        y = ops.reduce(ops.where(_ahead_of(counts, after), y, 0), "add", [axis + 1])
        y = ops.squeeze(y, [axis + 1])
    return y
