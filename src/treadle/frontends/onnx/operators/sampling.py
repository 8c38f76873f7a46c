"""Operators that read an image at positions that another tensor gives."""

import math
from collections.abc import Sequence
from typing import Any

from treadle.frontends.onnx.arguments import as_float, checked_lengths
from treadle.frontends.onnx.interpolation import Taps, blend, sample, taps_around, zero_outside
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.formulas.placement import biased, checked_taps, place, tap_positions
from treadle.graph.nodes import Value, Window
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, product
from treadle.ir.operations import FLOATS

_OLD_MODES = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}
#: With more, it is quicker to store each tap's position than to compute it for each channel.
_FEW_CHANNELS = 1, 2, 3


@operator("GridSample", since=20)
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    ops.check_choice("mode", mode, _OLD_MODES.values())
    ops.check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    ops.common_dtype([grid], FLOATS, "a grid")
    ops.check_rank(x, "the input", 3)
    ops.check_rank(grid, "the grid", len(x.shape), len(x.shape))
    batch, _, *space = x.shape
    grid = ops.with_shape(as_float(grid), (batch, *grid.shape[1:-1], len(space)), "the grid")
    points = []
    for axis, size in enumerate(space):
        shifted = ops.add(ops.pick(grid, -1, len(space) - 1 - axis), 1)
        at = ops.mul(shifted, size - 1) if align_corners else ops.sub(ops.mul(shifted, size), 1)
        points.append(ops.mul(at, 0.5))
    if mode == "linear" and padding_mode != "reflection" and x.shape[1] in _FEW_CHANNELS:
        return ops.cast(blend(as_float(x), points, padding_mode == "zeros"), x.dtype)
    axes = []
    for at, size in zip(points, space, strict=True):
        positions, weights = taps_around(at, mode)
        if padding_mode == "reflection":
            # The mirrors stand on the outer pixels, or half a pixel beyond them.
            period = 2 * size - 2 if align_corners else 2 * size
            phase = ops.elementwise("mod", positions, period)
            positions = ops.minimum(phase, ops.sub(period if align_corners else period - 1, phase))
        everywhere = Taps(positions, weights, ops.full((1,), True, DType.bool_))
        axes.append(
            zero_outside(positions, weights, size) if padding_mode == "zeros" else everywhere
        )
    y = sample(as_float(x), ops.iota(batch, 0, len(space) + 1), axes)
    return ops.cast(ops.move_axis(y, -1, 1), x.dtype)


@operator("GridSample", since=16, shares=grid_sample)
def grid_sample_of_images(x: Value, grid: Value, *, mode: str = "bilinear", **shared: Any) -> Value:
    ops.check_choice("mode", mode, _OLD_MODES)
    return grid_sample(x, grid, mode=_OLD_MODES[mode], **shared)


@operator("AffineGrid", since=20, in_f32=True)
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    shape = ops.checked_shape(ops.read_sizes(size, "size"))
    ops.check_choice("the length of size", len(shape), (4, 5))
    batch, _, *space = shape
    rank = len(space)
    theta = ops.with_shape(theta, (batch, rank, rank + 1), "theta")
    theta = ops.reshape(theta, (batch, *[1] * rank, rank, rank + 1))
    grid = ops.pick(theta, -1, rank)
    for axis, length in enumerate(space):
        doubled = ops.sub(ops.mul(ops.iota(length, axis, rank + 1), 2), length - 1)
        at = ops.div(ops.cast(doubled, theta.dtype), length - 1 if align_corners else length)
        at = ops.where(ops.less(1, ops.scalar(length)), at, -1) if align_corners else at
        grid = ops.add(grid, ops.mul(ops.pick(theta, -1, rank - 1 - axis), at))
    return grid


def _align(
    x: Value,
    rois: Value,
    images: Value,
    shifted: bool,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    bins, ratio = (output_height, output_width), sampling_ratio
    ops.check_choice("mode", mode, ("avg", "max"))
    ops.check_extents("the output's size", bins)
    ops.check_extents("sampling_ratio", [ratio], 0)
    rois = _checked_regions(x, rois, 4)
    count = rois.shape[0]
    images = checked_lengths(images, count, x.shape[0] - 1, "batch_indices")
    corners = ops.reshape(ops.sub(ops.mul(rois, spatial_scale), 0.5 * shifted), (1, count, 1, 1, 4))
    axes, samples = [], []
    for axis, size in enumerate(x.shape[2:]):
        start = ops.pick(corners, -1, 1 - axis)
        extent = ops.sub(ops.pick(corners, -1, 3 - axis), start)
        pitch = ops.div(extent if shifted else ops.maximum(extent, 1), bins[axis])
        own = ops.full((1, 1, 1, 1), ratio, x.dtype) if ratio else ops.maximum(ops.ceil(pitch), 0)
        # Every region gets room for the most samples that any has.
        most = ops.reduce_all(ops.cast(own, DType.i64), "max")
        steps = ops.cast(ops.iota(ops.read_count(ops.maximum(most, 1), "samples"), 0, 4), x.dtype)
        first = ops.add(start, ops.mul(ops.cast(ops.iota(bins[axis], 2 + axis, 4), x.dtype), pitch))
        at = ops.add(first, ops.div(ops.mul(ops.add(steps, 0.5), pitch), ops.maximum(own, 1)))
        axes.append(_bin_taps(at, ops.less(steps, own), size))
        samples.append(own)
    y = sample(x, ops.reshape(images, (count, 1, 1)), axes, "add" if mode == "avg" else "max")
    total = ops.move_axis(ops.mul(*samples), 0, -1)
    y = ops.where(ops.less(0, total), ops.div(y, total) if mode == "avg" else y, 0)
    return ops.move_axis(y, -1, 1)


@operator("RoiAlign", since=10, in_f32=True, shares=_align)
def roi_align_unshifted(x: Value, rois: Value, images: Value, **shared: Any) -> Value:
    return _align(x, rois, images, False, **shared)


@operator("RoiAlign", since=16, in_f32=True, shares=_align)
def roi_align(
    x: Value,
    rois: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    **shared: Any,
) -> Value:
    transform = coordinate_transformation_mode
    ops.check_choice(
        "coordinate_transformation_mode", transform, ("half_pixel", "output_half_pixel")
    )
    return _align(x, rois, images, transform == "half_pixel", **shared)


def _checked_regions(x: Value, rois: Value, columns: int) -> Value:
    ops.common_dtype([x, rois], FLOATS, "pooling regions")
    ops.check_rank(x, "the input", 4, 4)
    ops.check_rank(rois, "the tensor of regions", 2, 2)
    return ops.with_shape(rois, (rois.shape[0], columns), "the tensor of regions")


def _bin_taps(at: Value, is_used: Value, size: Index) -> Taps:
    """The taps of all of a bin's samples. A sample over a pixel away from the image is zero."""
    positions, weights = taps_around(ops.clip(at, 0, size - 1), "linear")
    is_far = ops.either(ops.less(at, -1), ops.less(size, at))
    parts = positions, ops.where(is_far, 0, weights), is_used
    shape = (2 * at.shape[0], *at.shape[1:])
    return Taps(*(ops.reshape(ops.broadcast_to(each, weights.shape), shape) for each in parts))


@operator("MaxRoiPool", since=1, in_f32=True)
def max_roi_pool(
    x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Value:
    ops.check_length("pooled_shape", pooled_shape, 2)
    ops.check_extents("pooled_shape", pooled_shape)
    rois = _checked_regions(x, rois, 5)
    count = rois.shape[0]
    images = ops.cast(ops.pick(rois, 1, 0), DType.i64)
    images = checked_lengths(images, count, x.shape[0] - 1, "the regions' first column")
    scaled = ops.reshape(ops.mul(rois, spatial_scale), (1, count, 1, 1, 5))
    away_from_zero = ops.where(ops.less(scaled, 0), ops.sub(scaled, 0.5), ops.add(scaled, 0.5))
    corners = ops.elementwise("trunc", away_from_zero)
    axes, is_empty = [], ops.scalar(False, DType.bool_)
    for axis, (size, bins) in enumerate(zip(x.shape[2:], pooled_shape, strict=True)):
        start = ops.pick(corners, -1, 2 - axis)
        pitch = ops.div(
            ops.maximum(ops.add(ops.sub(ops.pick(corners, -1, 4 - axis), start), 1), 1), bins
        )
        numbers = ops.cast(ops.iota(bins, 2 + axis, 4), x.dtype)
        edges = ops.floor(ops.mul(numbers, pitch)), ops.ceil(ops.mul(ops.add(numbers, 1), pitch))
        low, high = (ops.clip(ops.cast(ops.add(e, start), DType.i64), 0, size) for e in edges)
        widest = ops.maximum(ops.reduce_all(ops.sub(high, low), "max"), 1)
        positions = ops.add(low, ops.iota(ops.read_count(widest, "a bin's size"), 0, 4))
        axes.append(Taps(positions, ops.full((1,), 1, x.dtype), ops.less(positions, high)))
        is_empty = ops.either(is_empty, ops.less_equal(high, low))
    y = sample(x, ops.reshape(images, (count, 1, 1)), axes, "max")
    return ops.move_axis(ops.where(ops.move_axis(is_empty, 0, -1), 0, y), -1, 1)


@operator("DeformConv", since=19, in_f32=True)
def deformable_conv(
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    """The taps are sampled into the channels of an image, for a convolution of one tap."""
    ops.common_dtype([x, weights, offsets], FLOATS, "DeformConv")
    weights, taps = checked_taps(x, weights, kernel_shape)
    placed = place(x, taps, strides, dilations, pads, "NOTSET")
    ops.check_extents("offset_group", [offset_group])
    (batch, channels, *space), rank, area = x.shape, len(taps), math.prod(taps)
    images, share = batch * offset_group, channels // offset_group
    offsets = ops.with_shape(offsets, (batch, offset_group * area * rank, *placed.space), "offset")
    offsets = ops.reshape(offsets, (images, *taps, rank, *placed.space))
    axes = []
    for axis, size in enumerate(space):
        others = [n for n in range(2 * rank) if n % rank != axis]
        regular = ops.cast(ops.unsqueeze(tap_positions(placed, axis), others), x.dtype)
        at = ops.add(regular, ops.pick(offsets, 1 + rank, axis))
        axes.append(zero_outside(*taps_around(at, "linear"), size))
    y = sample(ops.reshape(x, (images, share, *space)), ops.iota(images, 0, 1 + 2 * rank), axes)
    if mask:
        mask = ops.with_shape(mask, (batch, offset_group * area, *placed.space), "mask")
        y = ops.mul(y, ops.reshape(mask, (*y.shape[:-1], 1)))
    windows = product(placed.space)
    columns = ops.reshape(ops.move_axis(y, -1, 1), (batch, channels * area, windows))
    filters = ops.unsqueeze(ops.flatten(weights, 1), [2])
    y = ops.conv(columns, filters, Window((1,), (1,), (1,), (0,)), (windows,), group)
    return biased(ops.reshape(y, (*y.shape[:2], *placed.space)), bias)
