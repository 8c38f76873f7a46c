"""Fourier transforms, and the mel filter bank."""

from __future__ import annotations

from treadle.errors import ModelError
from treadle.frontends.onnx.arguments import constant_int, element_type
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.formulas import fourier
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, maximum, product
from treadle.ir.operations import FLOATS


def _dft(x: Value, length: Index | None, axis: int, inverse: int, onesided: int) -> Value:
    ops.common_dtype([x], FLOATS, "a Fourier transform")
    ops.check_rank(x, "the signal", 2)
    axis, last = ops.checked_axis(axis, len(x.shape)), len(x.shape) - 2
    if axis > last:
        raise ModelError("the last axis holds the parts of a number, and cannot be transformed")
    parts = x.shape[-1]
    ops.require((parts - 1) * (parts - 2), "eq", 0, "the signal ", x.shape, " must end in 1 or 2")
    if not isinstance(parts, int):
        x = ops.with_length(x, last + 1, 2, ops.scalar(0, x.dtype))
    is_half_spectrum, zero = inverse and onesided, ops.scalar(0, x.dtype)
    if length is None:
        length = 2 * x.shape[axis] - 2 if is_half_spectrum else x.shape[axis]
    ops.require(1, "le", length, "the length of the transform is ", length)
    x, sign = (
        ops.with_length(ops.move_axis(x, axis, last), last, length, zero),
        1 if inverse else -1,
    )
    if is_half_spectrum:
        x = ops.with_length(x, last + 1, 2, zero)
        half = fourier.Complex(ops.pick(x, -1, 0), ops.pick(x, -1, 1))
        y = ops.unsqueeze(fourier.real_transform(half, length, sign), [-1])
    else:
        real = ops.pick(x, -1, 0)
        signal = fourier.Complex(real, ops.pick(x, -1, 1)) if x.shape[-1] == 2 else real
        spectrum = fourier.transform(signal, sign, length // 2 + 1 if onesided else length)
        y = ops.stack([spectrum.real, spectrum.imaginary], -1)
    if inverse:
        y = ops.div(y, length)
    return ops.move_axis(y, last, axis)


@operator("DFT", since=17, in_f32=True)
def dft_by_attribute(
    x: Value, length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    return _dft(
        x, ops.read_count(length, "the length") if length else None, axis, inverse, onesided
    )


@operator("DFT", since=20, in_f32=True)
def dft(
    x: Value,
    length: Value | None = None,
    along: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    axis = constant_int(along, "the axis") if along else -2
    return dft_by_attribute(x, length, axis=axis, inverse=inverse, onesided=onesided)


@operator("STFT", since=17, in_f32=True)
def short_time_dft(
    x: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    # PyTorch's exporter leaves out the last axis of a real signal.
    x = ops.unsqueeze(x, [2]) if len(x.shape) == 2 else x
    ops.check_rank(x, "the signal", 3, 3)
    samples, step = x.shape[1], ops.read_count(frame_step, "frame_step")
    length = product(window.shape) if window else samples
    if frame_length:
        given = ops.read_count(frame_length, "frame_length")
        ops.require(
            given, "eq", length if window else given, "frame_length is not the window's length"
        )
        length = length if window else given
    ops.require(1, "le", step, "frame_step must be positive")
    ops.require(length, "le", samples, "a frame of ", length, " exceeds ", samples, " samples")
    starts = ops.mul(ops.iota(maximum(samples - length, 0) // maximum(step, 1) + 1, 0, 2), step)
    frames = ops.take(x, ops.add(starts, ops.iota(length)), 1)
    frames = ops.mul(frames, ops.reshape(window, (length, 1))) if window else frames
    return _dft(frames, None, 2, 0, onesided)


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    bands: Value,
    dft_length: Value,
    rate: Value,
    low: Value,
    high: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    count, length = ops.read_count(bands, "num_mel_bins"), ops.read_count(dft_length, "dft_length")
    rate, low, high = (ops.cast(ops.reshape(each, ()), DType.f64) for each in (rate, low, high))
    # The mel scale's constant factor cancels on the way there and back.
    low, high = (ops.elementwise("log1p", ops.div(each, 700)) for each in (low, high))
    spacing = ops.div(ops.sub(high, low), count + 2)
    mels = ops.add(ops.mul(ops.cast(ops.iota(count + 2), DType.f64), spacing), low)
    edges = ops.floor(ops.div(ops.mul(ops.elementwise("expm1", mels), 700 * (length + 1)), rate))
    left, centre, right = (ops.slice_axis(edges, 0, start, count) for start in range(3))
    bins = ops.cast(ops.iota(length // 2 + 1, 0, 2), DType.f64)
    foot = ops.where(ops.less(bins, centre), left, right)
    slope = ops.div(ops.sub(bins, foot), ops.sub(centre, foot))
    is_under = ops.both(ops.less(left, bins), ops.less(bins, right))
    weights = ops.where(ops.equal(bins, centre), 1, ops.where(is_under, slope, 0))
    return ops.cast(weights, element_type(output_datatype))
