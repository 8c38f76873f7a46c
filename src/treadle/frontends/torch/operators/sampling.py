"""Resizing with antialiasing, and sampling of volumes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

from treadle.errors import ModelError
from treadle.frontends.torch.registry import Result, aten
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.graph.sizes import is_less
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, ceildiv, maximum, product


def _triangle(distance: Value) -> Value:
    return ops.maximum(ops.sub(1, distance), 0)


def _cubic(distance: Value) -> Value:
    """Keys' filter with a = -1/2, as in Pillow."""
    near = ops.add(ops.mul(ops.sub(ops.mul(distance, 1.5), 2.5), ops.square(distance)), 1)
    beyond = ops.minimum(ops.sub(distance, 2), 0)
    far = ops.mul(ops.mul(ops.square(beyond), ops.sub(distance, 1)), -0.5)
    return ops.where(ops.less(distance, 1), near, far)


def _resize(
    weight: Callable[[Value], Value],
    radius: int,
    result: Result,
    x: Value,
    output_size: object,
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Value:
    """The filter widens by as much as the image shrinks."""
    if not result.dtype.is_float or isinstance(scales_h, Value) or isinstance(scales_w, Value):
        raise ModelError("only floats and fixed scales are supported")
    x = ops.cast(x, dtype := result.wide)
    for axis, scale in ((3, scales_w), (2, scales_h)):
        if (size := x.shape[axis]) == (count := result.shape[axis]):
            continue
        most: Index
        if scale and not align_corners:
            step, most = ops.scalar(1 / scale, dtype), math.ceil(1 / scale)
        else:
            span = (size - 1) * is_less(1, count) if align_corners else size
            steps = maximum(count - int(align_corners), 1)
            step, most = ops.div(ops.scalar(span, dtype), steps), ceildiv(size, steps)
        width = ops.maximum(step, 1)
        centres = ops.mul(ops.add(ops.cast(ops.iota(count, 0, 2), dtype), 0.5), step)
        first, end = (
            ops.cast(ops.add(ops.add(centres, ops.mul(width, side)), 0.5), DType.i64)
            for side in (-radius, radius)
        )
        taps = ops.add(ops.maximum(first, 0), ops.iota(2 * radius * most + 1))
        is_used = ops.less(taps, ops.minimum(end, size))
        offsets = ops.add(ops.sub(ops.cast(taps, dtype), centres), 0.5)
        shares = ops.where(is_used, weight(ops.absolute(ops.div(offsets, width))), 0)
        total = ops.reduce(shares, "add", [1])
        shares = ops.div(shares, ops.where(ops.equal(total, 0), 1, total))
        after = range(2, 5 - axis)
        terms = ops.mul(
            ops.take(x, ops.minimum(taps, size - 1), axis), ops.unsqueeze(shares, after)
        )
        terms = ops.where(ops.unsqueeze(is_used, after), terms, 0)
        x = ops.squeeze(ops.reduce(terms, "add", [axis + 1]), [axis + 1])
    return x


aten("_upsample_bilinear2d_aa.default")(functools.partial(_resize, _triangle, 1))
aten("_upsample_bicubic2d_aa.default")(functools.partial(_resize, _cubic, 2))


#: The modes of `grid_sample`, and its kinds of padding.
_NEAREST = 1
_ZEROS, _REFLECTION = 0, 2


def _coordinate(at: Value, size: Index, padding: int, align_corners: bool) -> Value:
    """From [-1, 1] to the positions of voxels."""
    span = ops.scalar(size - int(align_corners), at.dtype)
    at = ops.mul(ops.mul(ops.add(at, 1), 0.5), span)
    if padding == _REFLECTION:
        phase = ops.elementwise("rem", ops.absolute(at), ops.mul(span, 2))
        at = ops.where(ops.equal(span, 0), 0, ops.minimum(phase, ops.sub(ops.mul(span, 2), phase)))
    at = at if align_corners else ops.sub(at, 0.5)
    return at if padding == _ZEROS else ops.clip(at, 0, size - 1)


@aten("grid_sampler_3d")
def sample_volume(
    result: Result, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Value:
    (batch, channels, *space), grid = x.shape, ops.cast(grid, result.wide)
    ops.require(1, "le", product(space), "the input ", x.shape, " is empty")
    table = ops.reshape(ops.move_axis(x, 1, -1), (batch * product(space), channels))
    axes = []
    for axis, size in enumerate(space):
        at = _coordinate(ops.pick(grid, -1, 2 - axis), size, padding, align_corners)
        if mode == _NEAREST:
            axes.append([(ops.elementwise("round", at), ops.scalar(1, at.dtype))])
        else:
            share = ops.sub(at, below := ops.floor(at))
            axes.append([(below, ops.sub(1, share)), (ops.add(below, 1), share)])
    total = ops.scalar(0, result.wide)
    for corner in itertools.product(*axes):
        weight, is_inside = ops.scalar(1, total.dtype), ops.scalar(True, DType.bool_)
        row = ops.iota(batch, 0, 4)
        for (at, share), size in zip(corner, space, strict=True):
            position = ops.clip(ops.cast(at, DType.i64), 0, size - 1)
            is_inside = ops.both(is_inside, ops.equal(ops.cast(position, at.dtype), at))
            row, weight = ops.add(ops.mul(row, size), position), ops.mul(weight, share)
        term = ops.mul(ops.cast(ops.take(table, row, 0), total.dtype), ops.unsqueeze(weight, [-1]))
        total = ops.add(total, ops.where(ops.unsqueeze(is_inside, [-1]), term, 0))
    return ops.move_axis(total, -1, 1)
