"""Convolution and pooling."""

from collections.abc import Sequence

from treadle.graph import ops
from treadle.graph.formulas.placement import Placement, biased, checked_taps, place, tap_positions
from treadle.graph.nodes import Value
from treadle.ir.index import Index, product
from treadle.ir.operations import FLOATS


def conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    weights, taps = checked_taps(x, weights, kernel_shape)
    placed = place(x, taps, strides, dilations, pads, auto_pad)
    return biased(ops.conv(x, weights, placed.window, placed.space, group), bias)


def max_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
    outputs: int,
) -> Sequence[Value]:
    ops.check_choice("storage_order", storage_order, (0, 1))
    placed = place(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    peaks = ops.pool(x, "max", placed.window, placed.space)
    return [peaks] if outputs == 1 else [peaks, _peak_indices(x, peaks, placed, storage_order)]


def _peak_indices(x: Value, peaks: Value, placed: Placement, column_major: int) -> Value:
    """The position in the flattened x of each window's first peak."""
    batch, channels, *space = x.shape
    rank, area = len(space), product(space)
    # Each spatial axis becomes two: the taps, and the windows.
    tap_axes, coordinates, taps = range(2, 2 + 2 * rank, 2), [], x
    for axis, size in enumerate(space):
        ops.require(1, "le", size, "the input ", x.shape, " is empty")
        positions = tap_positions(placed, axis)
        # A tap in the padding stands in for one that is inside, and so changes nothing.
        step = placed.window.dilations[axis]
        first = ops.elementwise("mod", positions, step)
        last = ops.sub(size - 1, ops.elementwise("mod", ops.sub(size - 1, positions), step))
        positions = ops.maximum(ops.clip(positions, first, last), 0)
        taps = ops.take(taps, positions, tap_axes[axis])
        coordinates.append(ops.reshape(positions, (*positions.shape, *[1, 1] * (rank - axis - 1))))
    is_peak = ops.either(ops.equal(taps, ops.unsqueeze(peaks, tap_axes)), ops.is_nan(taps))
    candidates = ops.where(is_peak, ops.ravel(coordinates, space), area - 1)
    flat = ops.squeeze(ops.reduce(candidates, "min", tap_axes), tap_axes)
    if column_major:
        backward = [
            ops.elementwise("rem", ops.div(flat, product(space[axis + 1 :])), space[axis])
            for axis in reversed(range(rank))
        ]
        flat = ops.ravel(backward, space[::-1])
    planes = ops.reshape(ops.iota(batch * channels), (batch, channels, *[1] * rank))
    return ops.add(ops.mul(planes, area), flat)


def average_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    ops.common_dtype([x], FLOATS, "AveragePool")
    placed = place(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    counts = ops.scalar(1)
    for axis, size in enumerate(x.shape[2:]):
        before, after = placed.window.before[axis], placed.after[axis]
        low, high = (-before, size + after) if count_include_pad else (0, size)
        is_whole = not ceil_mode and (count_include_pad or before == after == 0)
        taps = kernel_shape[axis] if is_whole else _taps_between(placed, axis, low, high)
        counts = ops.mul(counts, taps)
    return ops.div(ops.pool(x, "add", placed.window, placed.space), ops.cast(counts, x.dtype))


def _taps_between(placed: Placement, axis: int, low: Index, high: Index) -> Value:
    """How many taps of each window along one axis have a position in [low, high)."""
    window, count = placed.window, placed.space[axis]
    taps, stride, dilation = window.taps[axis], window.strides[axis], window.dilations[axis]
    first = ops.sub(ops.mul(ops.iota(count, axis, len(placed.space)), stride), window.before[axis])

    def taps_below(limit: Index) -> Value:
        return ops.clip(ops.div(ops.sub(limit + dilation - 1, first), dilation), 0, taps)

    return ops.sub(taps_below(high), taps_below(low))
