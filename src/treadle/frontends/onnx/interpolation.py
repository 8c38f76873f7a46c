"""Reading images between their pixels."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from treadle.frozen import frozen
from treadle.graph import ops
from treadle.graph.nodes import Reducer, Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, at_most, minimum, product

#: Beyond any image, and far from overflowing when an offset is added.
_FAR = 1 << 50
#: With more channels, a vector takes a pixel. With fewer, it takes one channel of many samples.
_FEW_CHANNELS = 7


def linear_weight(distance: Value) -> Value:
    return ops.maximum(ops.sub(1, ops.absolute(distance)), 0)


def cubic_weight(distance: Value, a: float) -> Value:
    """Keys' kernel, whose slope at a distance of 1 is `a`."""
    d = ops.absolute(distance)
    near = ops.add(ops.mul(ops.sub(ops.mul(d, a + 2), a + 3), ops.square(d)), 1)
    far = ops.mul(ops.mul(ops.sub(d, 1), ops.square(ops.sub(d, 2))), a)
    return ops.where(ops.less_equal(d, 1), near, ops.where(ops.less_equal(2, d), 0, far))


@frozen
class Taps:
    """What some samples read along one axis. Each tensor broadcasts to [taps, *samples]."""

    positions: Value
    weights: Value
    #: Where this is false, the tap is left out.
    counts: Value


def taps_around(at: Value, mode: str) -> tuple[Value, Value]:
    """The i64 positions that "nearest", "linear" or "cubic" interpolation reads, and weights."""
    at = ops.unsqueeze(at, [0])
    if mode == "nearest":
        return _position(ops.elementwise("round", at)), ops.full(at.shape, 1, at.dtype)
    reach = 1 if mode == "linear" else 2
    offsets = ops.sub(ops.iota(2 * reach, 0, len(at.shape)), reach - 1)
    distances = ops.sub(ops.cast(offsets, at.dtype), ops.sub(at, ops.floor(at)))
    weights = linear_weight(distances) if mode == "linear" else cubic_weight(distances, -0.75)
    return ops.add(_position(ops.floor(at)), offsets), weights


def _position(whole: Value) -> Value:
    return ops.clip(ops.cast(whole, DType.i64), -_FAR, _FAR)


def zero_outside(positions: Value, weights: Value, size: Index) -> Taps:
    return Taps(
        positions, weights, ops.both(ops.less_equal(0, positions), ops.less(positions, size))
    )


def blend(x: Value, points: Sequence[Value], zeros: bool) -> Value:
    """[images, channels, *samples]: a few channels of x, read linearly at [images, *samples].

    Outside, x is zero or else its nearest pixel. With no axis of taps, nothing is broadcast, and
    so the positions and the weights are computed where they are used.
    """
    count, channels, *space = x.shape
    assert isinstance(channels, int)
    _require_pixels(x)
    images = ops.iota(count, 0, len(points[0].shape))

    def read(place: Value, axis: int) -> Value:
        if axis == len(space):
            return ops.take(ops.reshape(x, [product(x.shape)]), place, 0)
        at, size = points[axis], space[axis]
        share, lower = ops.sub(at, ops.floor(at)), _position(ops.floor(at))
        terms = []
        for position, weight in (lower, ops.sub(1, share)), (ops.add(lower, 1), share):
            inside = ops.clip(position, 0, size - 1)
            term = read(ops.add(ops.mul(place, size), inside), axis + 1)
            term = ops.mul(term, ops.cast(weight, x.dtype))
            terms.append(ops.where(ops.equal(inside, position), term, 0) if zeros else term)
        return ops.add(*terms)

    planes = (read(ops.add(ops.mul(images, channels), n), 0) for n in range(channels))
    return ops.concat([ops.unsqueeze(plane, [1]) for plane in planes], 1)


def _require_pixels(x: Value) -> None:
    count, channels, *space = x.shape
    for size in space:
        ops.require(minimum(count * channels, 1), "le", size, "the image ", x.shape, " is empty")


def sample(x: Value, images: Value, axes: Sequence[Taps], reducer: Reducer = "add") -> Value:
    """[*samples, channels] from x [images, channels, *space]: the weighted taps, reduced.

    `images` is each sample's image. A tap outside the image reads the nearest pixel inside.
    """
    count, channels, *space = x.shape
    _require_pixels(x)
    rank, samples = len(space), len(images.shape)

    def spread(tensor: Value, axis: int) -> Value:
        taps, *rest = (1,) * (1 + samples - len(tensor.shape)) + tensor.shape
        return ops.reshape(tensor, (*ops.replaced([1] * rank, axis, taps), *rest))

    coordinates = [spread(ops.clip(a.positions, 0, space[n] - 1), n) for n, a in enumerate(axes)]
    places, pixels = ops.ravel([images, *coordinates], (count, *space)), count * product(space)
    weights = functools.reduce(ops.mul, (spread(a.weights, n) for n, a in enumerate(axes)))
    counts = functools.reduce(ops.both, (spread(a.counts, n) for n, a in enumerate(axes)))
    if at_most(channels, _FEW_CHANNELS):
        planes = ops.reshape(ops.swap_axes(x, 0, 1), (channels, pixels))
        values, along = ops.take(planes, places, 1, is_thorough=True), 0
    else:
        rows = ops.reshape(ops.move_axis(x, 1, -1), (pixels, channels))
        values, along = ops.take(rows, places, 0, is_thorough=True), -1
    values = ops.mul(values, ops.unsqueeze(ops.cast(weights, x.dtype), [along]))
    left_out = 0 if reducer == "add" else x.dtype.lowest
    values = ops.where(ops.unsqueeze(counts, [along]), values, left_out)
    taps = range(along + 1, along + 1 + rank)
    return ops.move_axis(ops.squeeze(ops.reduce(values, reducer, taps), taps), along, -1)
