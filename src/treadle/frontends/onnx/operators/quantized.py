"""Linear quantization.

Quantizing and dequantizing are plain elementwise chains. An integer product or convolution is an
ordinary one on i32 operands of the form `Cast(x) - zero_point`.
"""

from collections.abc import Sequence
from typing import Any

from treadle.errors import ModelError
from treadle.frontends.onnx import small
from treadle.frontends.onnx.arguments import as_float, element_type
from treadle.frontends.onnx.codes import Codes
from treadle.frontends.onnx.items import Small
from treadle.frontends.onnx.registry import operator
from treadle.frontends.onnx.standard import TensorProto
from treadle.frontends.onnx.weights import (
    SCALE_DTYPES,
    array_of,
    check_shape,
    codes_of,
    dequantized,
    named,
)
from treadle.graph import match, ops
from treadle.graph.formulas.placement import biased
from treadle.graph.formulas.windows import conv
from treadle.graph.nodes import Gather, Value
from treadle.ir.dtypes import DType
from treadle.ir.index import ceildiv, product
from treadle.ir.operations import FLOATS, INTEGERS


def _along(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point for all of x, for each position of an axis, or for each block."""
    if not block_size and product(parameter.shape) == 1:
        return ops.reshape(parameter, ())
    axis = ops.checked_axis(axis, len(x.shape))
    size = x.shape[axis]
    if not block_size:
        ops.check_rank(parameter, "without block_size, a scale or a zero point", 1, 1)
        trailing = [1] * (len(x.shape) - axis - 1)
        return ops.reshape(ops.broadcast_to(parameter, (size,)), (size, *trailing))
    ops.check_extents("block_size", [block_size])
    shape = ops.replaced(x.shape, axis, ceildiv(size, block_size))
    blocks = ops.with_shape(parameter, shape, "a scale or a zero point")
    return ops.take(blocks, ops.div(ops.iota(size), block_size), axis)


def _centred(x: Value, zero_point: Value | None) -> Value:
    ops.common_dtype([x, zero_point or x], INTEGERS, "a quantized tensor and its zero point")
    wide = ops.cast(x, DType.i32)
    return ops.sub(wide, ops.cast(zero_point, DType.i32)) if zero_point else wide


def _rounded(steps: Value, zero_point: Value) -> Value:
    """The cast saturates."""
    ops.common_dtype([zero_point], INTEGERS, "quantization")
    whole = ops.elementwise("round", as_float(steps))
    return ops.cast(ops.add(whole, ops.cast(zero_point, whole.dtype)), zero_point.dtype)


def _steps(x: Value, scale: Value, axis: int, block_size: int, precision: int) -> Value:
    working = element_type(precision) if precision else scale.dtype
    working = working if working.is_float else DType.f64
    return ops.div(ops.cast(x, working), _along(ops.cast(scale, working), x, axis, block_size))


def quantize(x: Value, scale: Value, zero_point: Value) -> Value:
    """With one scale and one zero point."""
    return _rounded(_steps(x, scale, 0, 0, 0), zero_point)


@operator("QuantizeLinear", since=10, small=True)
def quantize_to_any_type(
    x: Value | Small | Codes,
    scale: Value | Small | Codes,
    zero_point: Value | Small | Codes | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value | Small:
    code = small.type_of(zero_point) if zero_point else output_dtype or TensorProto.UINT8
    if output_dtype not in (0, code):
        raise ModelError("output_dtype is not the type of the zero point")
    steps = _steps(small.decoded(x), small.decoded(scale), axis, block_size, precision)
    zero = zero_point and _along(small.decoded(zero_point), steps, axis, block_size)
    if code in small.FLOATS:
        steps = ops.cast(steps, DType.f32)
        return small.encoded(ops.add(steps, zero) if zero else steps, code, bool(saturate))
    if code not in small.INTEGERS:
        return _rounded(steps, zero or ops.scalar(0, element_type(code)))
    bits, is_signed = small.INTEGERS[code]
    least = -is_signed << bits - 1
    whole = _rounded(steps, zero or ops.scalar(0, DType.i8))
    return small.encoded(ops.clip(whole, least, least + (1 << bits) - 1), code)


@operator("DequantizeLinear", since=10, small=True)
def dequantize_any_type(
    x: Value | Small | Codes,
    scale: Value | Small | Codes,
    zero_point: Value | Small | Codes | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    factor = small.decoded(scale)
    zero = small.decoded(zero_point) if isinstance(zero_point, Small) else zero_point
    if small.type_of(x) not in small.FLOATS:
        x = small.decoded(x) if isinstance(x, Small) else x
        return dequantize(
            x, factor, zero, axis=axis, block_size=block_size, output_dtype=output_dtype
        )
    y = small.decoded(x)
    y = ops.sub(y, _along(small.decoded(zero), y, axis, block_size)) if zero else y
    y = ops.mul(y, _along(ops.cast(factor, DType.f32), y, axis, block_size))
    return ops.cast(y, element_type(output_dtype) if output_dtype else factor.dtype)


def dequantize(
    x: Value | Codes,
    scale: Value,
    zero_point: Value | Codes | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    ops.common_dtype([scale], FLOATS, "a scale")
    y = _packed(x, scale, zero_point, axis, block_size) or _packed_rows(x, scale, zero_point)
    if y is None:
        x = small.decoded(x)
        zero = _along(small.decoded(zero_point), x, axis, block_size) if zero_point else None
        steps = _centred(x, zero)
        factor = _along(as_float(scale), x, axis, block_size)
        y = ops.mul(ops.cast(steps, factor.dtype), factor)
    return ops.cast(y, element_type(output_dtype) if output_dtype else scale.dtype)


def _packed(
    x: Value | Codes, scale: Value, zero_point: Value | Codes | None, axis: int, block_size: int
) -> Value | None:
    """Constant weights, dequantized to f32 as they are read."""
    codes, scales = codes_of(x), array_of(scale)
    zeros = codes_of(zero_point) if zero_point else None
    if not codes or scales is None or scale.dtype not in SCALE_DTYPES or (zero_point and not zeros):
        return None
    if zeros and (zeros.bits, zeros.is_signed) != (codes.bits, codes.is_signed):
        raise ModelError(f"{named(zeros, 'its zero point')} must have the type of '{codes.name}'")
    for parameter, role in ((scale, "its scale"), (zeros, "its zero point")):
        if parameter and (block_size or product(parameter.shape) != 1):
            axis, reason = ops.checked_axis(axis, len(codes.shape)), f"'{codes.name}'"
            shape: tuple[int, ...] = (codes.shape[axis],)
            if block_size:
                ops.check_extents(f"the block size of {reason}", [block_size])
                shape = *codes.shape[:axis], -(-shape[0] // block_size), *codes.shape[axis + 1 :]
                reason += f" in blocks of {block_size}"
            check_shape(parameter, role, shape, f"axis {axis} of {reason}")
    return dequantized(codes, scales, zeros, axis, block_size)


def _packed_rows(x: Value | Codes, scale: Value, zero_point: Value | Codes | None) -> Value | None:
    """Rows gathered from a table, which can then share its bytes with an output layer."""
    if not isinstance(x, Value) or match.producer(x) != Gather(0):
        return None
    (table, rows), parameters = match.made_by(x, Gather), filter(None, (scale, zero_point))
    is_uniform = all(each.shape in ((), (1,)) for each in parameters)
    whole = _packed(table, scale, zero_point, 0, 0) if is_uniform else None
    return whole and ops.take(whole, rows, 0)


def _centred_weights(w: Value, zero_point: Value | None, axis: int) -> Value | None:
    """As `_centred`, with no wide copy of constant weights."""
    if len(w.shape) < 2 or (zero_point and zero_point.shape not in ((), (1,), (w.shape[axis],))):
        return None
    weights = _packed(w, ops.scalar(1, DType.f32), zero_point, axis, 0)
    return weights and ops.cast(weights, DType.i32)


@operator("DynamicQuantizeLinear", since=11)
def quantize_dynamically(x: Value) -> Sequence[Value]:
    ops.common_dtype([x], FLOATS, "DynamicQuantizeLinear")
    low = ops.minimum(ops.reduce_all(x, "min"), 0)
    span = ops.sub(ops.maximum(ops.reduce_all(x, "max"), 0), low)
    scale = ops.where(ops.equal(span, 0), 1, ops.div(span, 255))
    zero_point = _rounded(ops.div(ops.neg(low), scale), ops.scalar(0, DType.u8))
    return _rounded(ops.div(x, scale), zero_point), scale, zero_point


def _by_row(parameter: Value) -> Value:
    """A vector has an entry for each row of the left matrix."""
    if product(parameter.shape) == 1:
        return ops.reshape(parameter, ())
    return ops.unsqueeze(parameter, [1]) if len(parameter.shape) == 1 else parameter


def _by_column(parameter: Value) -> Value:
    return ops.reshape(parameter, ()) if product(parameter.shape) == 1 else parameter


@operator("MatMulInteger", since=10)
def integer_matmul(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    left = _centred(a, a_zero and ops.broadcast_to(_by_row(a_zero), a.shape))
    right = _centred_weights(b, b_zero, -1) or _centred(
        b, b_zero and ops.broadcast_to(_by_column(b_zero), b.shape)
    )
    return ops.matmul(left, right)


def _requantized(sums: Value, left: Value, right: Value, scale: Value, zero_point: Value) -> Value:
    factor = ops.div(ops.mul(as_float(left), as_float(right)), as_float(scale))
    return _rounded(ops.mul(ops.cast(sums, factor.dtype), factor), zero_point)


@operator("QLinearMatMul", since=10)
def quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero_point: Value,
) -> Value:
    sums = integer_matmul(a, b, a_zero, b_zero)
    return _requantized(sums, _by_row(a_scale), *map(_by_column, (b_scale, scale, zero_point)))


@operator("ConvInteger", since=10, shares=conv)
def integer_conv(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **shared: Any
) -> Value:
    x, w = (
        _centred(x, x_zero and ops.reshape(x_zero, ())),
        _centred_weights(w, w_zero, 0) or _centred(w, w_zero and _along(w_zero, w, 0)),
    )
    return conv(x, w, **shared)


@operator("QLinearConv", since=10, shares=conv)
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero_point: Value,
    bias: Value | None = None,
    **shared: Any,
) -> Value:
    sums = biased(integer_conv(x, w, x_zero, w_zero, **shared), bias)
    x_scale, scale, zero_point = (ops.reshape(each, ()) for each in (x_scale, scale, zero_point))
    return _requantized(sums, x_scale, _along(w_scale, sums, 1), scale, zero_point)
