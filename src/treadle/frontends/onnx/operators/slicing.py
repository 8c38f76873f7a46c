"""Operators that cut pieces from a tensor, or add a border to it."""

import itertools
from collections.abc import Sequence

from treadle.errors import ModelError
from treadle.frontends.onnx.arguments import constant_ints
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.builder import current
from treadle.graph.nodes import Value
from treadle.graph.sizes import is_less
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, ceildiv, maximum, minimum, total
from treadle.ir.sizes import bounded

_INT32_MAX = (1 << 31) - 1


def _position(bound: Index, size: Index) -> Index:
    """A bound of a slice, counted from the front. It may lie outside the axis."""
    # Exporters write the extremes of i32 and i64 for "as far as it goes".
    if isinstance(bound, int) and abs(bound) > ops.MAX_TENSOR_ELEMENTS:
        return size if bound > 0 else -1
    if isinstance(bound, int) and abs(bound) - _INT32_MAX in (0, 1) and not isinstance(size, int):
        message = f"the bound {bound} stands for the end of the axis, but its size is "
        ops.require(size + 1, "le", _INT32_MAX, message, size)
        return size if bound > 0 else -1
    return bound + is_less(bound, 0) * size


def _capped(index: Index, limit: Index) -> Index:
    return index if current().proves(index, limit) else minimum(index, limit)


def _slice(
    x: Value,
    starts: Sequence[Index],
    ends: Sequence[Index],
    axes: Sequence[int] | None,
    steps: Sequence[int] | None,
) -> Value:
    axes = ops.checked_axes(range(len(starts)) if axes is None else axes, len(x.shape))
    steps = [1] * len(starts) if steps is None else steps
    for name, items in (("ends", ends), ("axes", axes), ("steps", steps)):
        ops.check_length(name, items, len(starts))
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size = x.shape[axis]
        if step == 0:
            raise ModelError("a step is zero")
        # A bound is left outside the axis where that makes the slice empty: x[1:-1] then has the
        # size max(n - 2, 0), and a chain of slices does not double the expression at each step.
        start, end = maximum(_position(start, size), 0), _position(end, size)
        if step > 0:
            distance = _capped(end, size) - start
        else:
            start = _capped(start, size - 1)
            distance = start - maximum(end, -1)
        stride = min(abs(step), size if isinstance(size, int) else ops.MAX_TENSOR_ELEMENTS) or 1
        count = ceildiv(maximum(distance, 0), stride)
        if ops.is_from_data(count):
            count = ops.define_size(ops.scalar(count), "length", 0, size)
        x = ops.slice_axis(x, axis, start, count, stride if step > 0 else -stride)
    return x


@operator("Slice", since=1)
def slice_by_attributes(
    x: Value, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Value:
    return _slice(x, starts, ends, axes, None)


@operator("Slice", since=10)
def slice_by_inputs(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    return _slice(
        x,
        ops.read_sizes(starts, "starts"),
        ops.read_sizes(ends, "ends"),
        constant_ints(axes, "the list of axes") if axes else None,
        constant_ints(steps, "the list of steps") if steps else None,
    )


def _pieces(x: Value, axis: int, lengths: Sequence[Index], outputs: int) -> list[Value]:
    ops.check_length("split", lengths, outputs)
    lengths = [ops.checked_shape([length])[0] for length in lengths]
    message = "cannot split ", x.shape[axis], " elements into ", tuple(lengths)
    ops.require(total(lengths), "eq", x.shape[axis], *message)
    starts = itertools.accumulate([0, *lengths], lambda a, b: bounded(a + b))
    return [ops.slice_axis(x, axis, at, size) for size, at in zip(lengths, starts, strict=False)]


@operator("Split", since=2)
def split_by_attribute(
    x: Value, *, axis: int = 0, split: Sequence[Index] = (), outputs: int
) -> list[Value]:
    axis = ops.checked_axis(axis, len(x.shape))
    return _pieces(x, axis, split or [x.shape[axis] // outputs for _ in range(outputs)], outputs)


@operator("Split", since=13)
def split_by_input(
    x: Value,
    split: Value | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
) -> list[Value]:
    if num_outputs is None:
        lengths = ops.read_sizes(split, "split") if split else []
        return split_by_attribute(x, axis=axis, split=lengths, outputs=outputs)
    if split or num_outputs != outputs or not outputs:
        raise ModelError(
            f"num_outputs is {num_outputs}, so it needs that many outputs and no split"
        )
    axis = ops.checked_axis(axis, len(x.shape))
    size = x.shape[axis]
    most = ceildiv(size, outputs)
    return _pieces(x, axis, [*[most] * (outputs - 1), size - most * (outputs - 1)], outputs)


def _pad(x: Value, pads: Sequence[Index], axes: Sequence[int], mode: str, fill: Value) -> Value:
    ops.check_choice("mode", mode, ("constant", "edge", "reflect", "wrap"))
    ops.check_length("pads", pads, 2 * len(axes))
    before: list[Index] = [0] * len(x.shape)
    after = list(before)
    for position, axis in enumerate(ops.checked_axes(axes, len(x.shape))):
        before[axis], after[axis] = pads[position], pads[position + len(axes)]
    if mode == "constant":
        return ops.pad(x, before, after, fill)
    # What negative amounts cut off is gone before the border is made from the rest.
    x = ops.pad(
        x, [minimum(each, 0) for each in before], [minimum(each, 0) for each in after], fill
    )
    before, after = ([maximum(each, 0) for each in side] for side in (before, after))
    shape = ops.checked_shape([total(sizes) for sizes in zip(before, x.shape, after, strict=True)])
    for axis, size in enumerate(x.shape):
        if shape[axis] != size:
            ops.require(minimum(shape[axis], 1), "le", size, f"axis {axis} has nothing to repeat")
            positions = ops.sub(ops.iota(shape[axis]), before[axis])
            x = _bordered(x, _folded_inside(positions, size, mode), before[axis], axis)
    return x


def _bordered(x: Value, positions: Value, before: Index, axis: int) -> Value:
    """Along the last axis only the borders are gathered, as that goes an element at a time."""
    if axis < len(x.shape) - 1:
        return ops.take(x, positions, axis)
    end = before + x.shape[axis]
    spans = (0, before), (end, positions.shape[0] - end)
    first, last = (ops.take(x, ops.slice_axis(positions, 0, *span), axis) for span in spans)
    return ops.concat([first, x, last], axis)


def _folded_inside(positions: Value, size: Index, mode: str) -> Value:
    if mode == "edge":
        return ops.clip(positions, 0, size - 1)
    if mode == "wrap":
        return ops.elementwise("mod", positions, size)
    period = 2 * size - 2
    phase = ops.elementwise("mod", positions, period)
    return ops.minimum(phase, ops.sub(period, phase))


@operator("Pad", since=2)
def pad_by_attributes(
    x: Value, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Value:
    fill = ops.cast(ops.scalar(value, DType.f32), x.dtype)
    return _pad(x, pads, range(len(x.shape)), mode, fill)


@operator("Pad", since=11)
def pad(
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    listed = constant_ints(axes, "the list of axes") if axes else range(len(x.shape))
    return _pad(x, ops.read_sizes(pads, "pads"), listed, mode, fill or ops.scalar(0, x.dtype))


@operator("CenterCropPad", since=18)
def center_crop_pad(x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    axes = ops.checked_axes(range(len(x.shape)) if axes is None else axes, len(x.shape))
    target = ops.read_sizes(shape, "the shape")
    ops.check_length("the shape", target, len(axes))
    growth = [size - x.shape[axis] for size, axis in zip(target, axes, strict=True)]
    before = [maximum(each, 0) // 2 - maximum(-each, 0) // 2 for each in growth]
    after = [whole - part for whole, part in zip(growth, before, strict=True)]
    return _pad(x, before + after, axes, "constant", ops.scalar(0, x.dtype))
