"""Resize and Upsample, one axis at a time.

Positions and weights are vectors along the axis, in f64, and fold to constants where they can.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.onnx.arguments import as_float
from treadle.frontends.onnx.interpolation import cubic_weight, linear_weight
from treadle.frontends.onnx.registry import operator
from treadle.frozen import frozen
from treadle.graph import match, ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, at_most, maximum, minimum, product
from treadle.ir.operations import FLOATS

_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
#: What opsets before 11 do: down when enlarging, and up when shrinking.
_BY_DIRECTION = "floor_or_ceil"
#: Sizes times a scale in this range stay exact as index arithmetic.
_MAX_SCALE = 1 << 12


@frozen
class _Axis:
    """The scale is kept as a fraction, so that a position that is exactly halfway is seen to be."""

    length: Index
    numerator: Value
    denominator: Value
    #: The start and the end of the region, as shares of the input.
    region: tuple[Value, Value] | None


@frozen
class _Method:
    mode: str
    transform: str = "asymmetric"
    rounding: str = _BY_DIRECTION
    cubic_coefficient: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0
    extrapolation: float = 0.0


def _real(number: Index | float) -> Value:
    return ops.scalar(number, DType.f64)


def _entries(x: Value, count: int, what: str) -> list[Value]:
    ops.common_dtype([x], FLOATS, what)
    x = ops.with_shape(ops.cast(x, DType.f64), (count,), what)
    return [ops.pick(x, 0, position) for position in range(count)]


def _whole(x: Value, what: str) -> Index:
    return ops.read_count(ops.cast(ops.floor(x), DType.i64), what)


def _by_scale(size: Index, scale: Value, region: tuple[Value, Value] | None) -> _Axis:
    is_positive = ops.both(ops.less(0, scale), ops.less(scale, math.inf))
    valid = ops.read_size(ops.cast(is_positive, DType.i64), "valid", 0, 1)
    ops.require(valid, "eq", 1, "a scale must be finite and greater than 0")
    factor = ops.mul(scale, ops.sub(region[1], region[0])) if region else scale
    known = match.uniform(factor)
    if not region and known and 1 / _MAX_SCALE <= known <= _MAX_SCALE:
        # The f32 nearest 0.35 is a little less, but 480 times it is meant to be 168.
        simple = Fraction(known).limit_denominator(_MAX_SCALE)
        ratio = simple if np.float32(simple) == known else Fraction(known)
        length = size * ratio.numerator // ratio.denominator
    else:
        # Rounded to f32 for the same reason, as in ONNX's shape inference.
        scaled = ops.mul(factor, size)
        length = _whole(scaled if region else ops.cast(scaled, DType.f32), "a scaled size")
    return _Axis(length, scale, _real(1), region)


def _by_sizes(
    sizes: Sequence[Index],
    wanted: Sequence[Index],
    regions: Sequence[tuple[Value, Value] | None],
    policy: str,
) -> list[_Axis]:
    scales = [(_real(new), _real(old)) for new, old in zip(wanted, sizes, strict=True)]
    if policy != "stretch":
        new, old = scales[0]
        for other_new, other_old in scales[1:]:
            ours, theirs = ops.mul(new, other_old), ops.mul(other_new, old)
            wins = ops.less(theirs, ours) if policy == "not_larger" else ops.less(ours, theirs)
            new, old = ops.where(wins, other_new, new), ops.where(wins, other_old, old)
        scales = [(new, old)] * len(sizes)
        wanted = [_whole(ops.add(ops.div(ops.mul(new, n), old), 0.5), "a size") for n in sizes]
    return [_Axis(n, *scale, roi) for n, scale, roi in zip(wanted, scales, regions, strict=True)]


def _source_positions(size: Index, axis: _Axis, transform: str) -> Value:
    """Where in the input each position of the output lies."""
    at, gaps = ops.cast(ops.iota(axis.length), DType.f64), maximum(axis.length - 1, 1)

    def unscaled(x: Value) -> Value:
        return ops.div(ops.mul(x, axis.denominator), axis.numerator)

    if axis.region:
        start, end = (ops.mul(each, size - 1) for each in axis.region)
        spread = ops.add(ops.div(ops.mul(at, ops.sub(end, start)), gaps), start)
        return ops.where(ops.less(1, _real(axis.length)), spread, ops.mul(ops.add(start, end), 0.5))
    match transform:
        case "align_corners":
            return ops.div(ops.mul(at, size - 1), gaps)
        case "asymmetric":
            return unscaled(at)
        case "tf_half_pixel_for_nn":
            return unscaled(ops.add(at, 0.5))
        case "half_pixel_symmetric":
            from_centre = unscaled(ops.sub(at, ops.mul(_real(axis.length - 1), 0.5)))
            return ops.add(from_centre, ops.mul(_real(size - 1), 0.5))
    centred = ops.sub(unscaled(ops.add(at, 0.5)), 0.5)
    if transform == "pytorch_half_pixel":
        return ops.where(ops.less(1, _real(axis.length)), centred, 0)
    return centred


def _nearest(positions: Value, axis: _Axis, rounding: str) -> Value:
    match rounding:
        case "round_prefer_floor":
            return ops.ceil(ops.sub(positions, 0.5))
        case "round_prefer_ceil":
            return ops.floor(ops.add(positions, 0.5))
        case "floor" | "ceil":
            return ops.elementwise(rounding, positions)
    shrinks = ops.less(axis.numerator, axis.denominator)
    return ops.where(shrinks, ops.ceil(positions), ops.floor(positions))


def _weighted_taps(positions: Value, size: Index, axis: _Axis, how: _Method) -> tuple[Value, Value]:
    """[taps, length]: the positions that each output reads, which may lie outside, and weights."""
    radius = 1 if how.mode == "linear" else 2
    reach: Index = radius
    narrowing = _real(1)
    if how.antialias:
        narrowing = ops.minimum(ops.div(axis.numerator, axis.denominator), 1)
        wide = ops.ceil(ops.div(ops.mul(axis.denominator, radius), axis.numerator))
        # An empty output has a scale of zero, and needs no taps.
        reach = _whole(
            ops.where(ops.less(0, _real(axis.length)), ops.maximum(wide, radius), 1), "taps"
        )
    offsets = ops.cast(ops.sub(ops.iota(2 * reach, 0, 2), reach - 1), DType.f64)
    taps = ops.add(ops.floor(positions), offsets)
    distances = ops.mul(ops.sub(taps, positions), narrowing)
    weights = (
        linear_weight(distances) if radius == 1 else cubic_weight(distances, how.cubic_coefficient)
    )
    if how.exclude_outside:
        weights = ops.where(ops.both(ops.less_equal(0, taps), ops.less(taps, size)), weights, 0)
    if how.exclude_outside or how.antialias:
        total = ops.reduce(weights, "add", [0])
        weights = ops.div(weights, ops.where(ops.equal(total, 0), 1, total))
    return taps, weights


def _resize_axis(x: Value, along: int, axis: _Axis, positions: Value, how: _Method) -> Value:
    size = x.shape[along]
    ops.require(minimum(axis.length, 1), "le", size, "an axis of ", x.shape, " is empty")

    def read(taps: Value) -> Value:
        return ops.take(x, ops.clip(ops.cast(taps, DType.i64), 0, size - 1), along)

    if how.mode == "nearest":
        return read(_nearest(positions, axis, how.rounding))
    taps, weights = _weighted_taps(positions, size, axis, how)
    weights = ops.reshape(
        ops.cast(weights, x.dtype), (*taps.shape, *[1] * (len(x.shape) - along - 1))
    )
    if taps.shape[0] == 2:
        # Without a reduction, the axes of a bilinear resize fuse into one pass.
        first, second = (
            ops.mul(read(ops.pick(taps, 0, t)), ops.pick(weights, 0, t)) for t in (0, 1)
        )
        return ops.add(first, second)
    return ops.squeeze(ops.reduce(ops.mul(read(taps), weights), "add", [along]), [along])


def _is_unchanged(size: Index, axis: _Axis, transform: str) -> bool:
    if axis.length != size or (axis.region and list(map(match.uniform, axis.region)) != [0, 1]):
        return False
    return axis.numerator is axis.denominator and transform != "tf_half_pixel_for_nn"


def _resample(x: Value, axes: dict[int, _Axis], how: _Method) -> Value:
    ops.check_choice("mode", how.mode, ("nearest", "linear", "cubic"))
    axes = {
        n: axis for n, axis in axes.items() if not _is_unchanged(x.shape[n], axis, how.transform)
    }
    ops.checked_shape([axes[n].length if n in axes else size for n, size in enumerate(x.shape)])
    rank = len(x.shape)
    y = x if how.mode == "nearest" or not axes else as_float(x)
    outside = ops.scalar(False, DType.bool_)
    # The last axis is slowest to resize, so its turn is when the tensor is smallest.
    shrinks = how.antialias or all(at_most(axes[n].length, x.shape[n]) for n in axes)
    for along in sorted(axes, reverse=not shrinks):
        size, axis = x.shape[along], axes[along]
        positions = _source_positions(size, axis, how.transform)
        y = _resize_axis(y, along, axis, positions, how)
        if axis.region:
            beyond = ops.either(ops.less(positions, 0), ops.less(size - 1, positions))
            outside = ops.either(
                outside, ops.reshape(beyond, (axis.length, *[1] * (rank - along - 1)))
            )
    y = ops.where(outside, ops.cast(_real(how.extrapolation), y.dtype), y)
    if y.dtype.is_float and not x.dtype.is_float:
        y = ops.elementwise("round", y)
    return ops.cast(y, x.dtype)


def _unless_empty(x: Value | None) -> Value | None:
    return x if x and product(x.shape) != 0 else None


@operator("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    transform, policy = coordinate_transformation_mode, keep_aspect_ratio_policy
    ops.check_choice("coordinate_transformation_mode", transform, _TRANSFORMS)
    ops.check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    ops.check_choice("nearest_mode", nearest_mode, _ROUNDINGS)
    ops.check_rank(x, "the input", 1)
    axes = ops.checked_axes(axes or range(len(x.shape)), len(x.shape))
    count, old = len(axes), [x.shape[axis] for axis in axes]
    roi, scales, sizes = map(_unless_empty, (roi, scales, sizes))
    regions: list[tuple[Value, Value] | None] = [None] * count
    if transform == "tf_crop_and_resize":
        if roi is None:
            raise ModelError("tf_crop_and_resize needs the input roi")
        bounds = _entries(roi, 2 * count, "roi")
        regions = list(zip(bounds[:count], bounds[count:], strict=True))
    if scales and not sizes:
        plans = list(map(_by_scale, old, _entries(scales, count, "scales"), regions))
    elif sizes and not scales:
        wanted = ops.checked_shape(ops.read_sizes(sizes, "sizes"))
        ops.check_length("sizes", wanted, count)
        plans = _by_sizes(old, wanted, regions, policy)
    else:
        raise ModelError("it needs either scales or sizes, and not both")
    how = _Method(
        mode,
        transform,
        nearest_mode,
        cubic_coeff_a,
        antialias,
        exclude_outside,
        extrapolation_value,
    )
    return _resample(x, dict(zip(axes, plans, strict=True)), how)


@operator("Resize", since=10)
@operator("Upsample", since=9)
def resize_from_the_corner(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    factors = _entries(scales, len(x.shape), "scales")
    axes = (_by_scale(size, scale, None) for size, scale in zip(x.shape, factors, strict=True))
    return _resample(x, dict(enumerate(axes)), _Method("linear" if mode == "bilinear" else mode))


@operator("Upsample", since=7)
def upsample_by_attribute(x: Value, *, scales: Sequence[float], mode: str = "nearest") -> Value:
    return resize_from_the_corner(x, ops.constant(np.array(scales, np.float32)), mode=mode)


@operator("Upsample", since=1)
def upsample_image(
    x: Value, *, height_scale: float, width_scale: float, mode: str = "nearest"
) -> Value:
    return upsample_by_attribute(x, scales=[1, 1, height_scale, width_scale], mode=mode)
