"""What ONNX Runtime's dynamic quantizer writes: integer products with float results.

The onnx package has no schemas for them, so these signatures are their schemas.
"""

from collections.abc import Sequence
from typing import Any

from treadle.errors import ModelError
from treadle.frontends.onnx.codes import Codes
from treadle.frontends.onnx.items import Small
from treadle.frontends.onnx.operators import heads, microsoft, recurrent
from treadle.frontends.onnx.operators.quantized import (
    dequantize,
    dequantize_any_type,
    integer_matmul,
    quantize_dynamically,
    quantize_to_any_type,
)
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType


@operator("com.microsoft.QuantizeLinear", since=1, small=True)
def quantize_in_any_opset(
    x: Value | Small | Codes,
    scale: Value | Small | Codes,
    zero: Value | Small | Codes | None = None,
    *,
    axis: int = 1,
) -> Value | Small:
    return quantize_to_any_type(x, scale, zero, axis=axis)


@operator("com.microsoft.DequantizeLinear", since=1, small=True)
def dequantize_in_any_opset(
    x: Value | Small | Codes,
    scale: Value | Small | Codes,
    zero: Value | Small | Codes | None = None,
    *,
    axis: int = 1,
) -> Value:
    return dequantize_any_type(x, scale, zero, axis=axis)


@operator("com.microsoft.MatMulIntegerToFloat", since=1)
def scaled_matmul(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = ops.cast(integer_matmul(a, b, a_zero, b_zero), DType.f32)
    factor = ops.mul(ops.cast(a_scale, DType.f32), ops.cast(b_scale, DType.f32))
    y = ops.mul(sums, ops.broadcast_to(factor, sums.shape))
    y = ops.add(y, ops.broadcast_to(ops.cast(bias, DType.f32), y.shape)) if bias else y
    return ops.cast(y, a_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul", since=1)
def dynamic_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero = quantize_dynamically(a)
    return scaled_matmul(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("com.microsoft.DynamicQuantizeLSTM", since=1, shares=recurrent.run_layer)
def dynamic_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    hidden: Value | None,
    memory: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    input_forget: int = 0,
    **shared: Any,
) -> Sequence[Value]:
    """The weights are transposed. The input has one scale, and the state has one at each step."""
    operands = (w, w_scale, w_zero), (r, r_scale, r_zero)
    for matrices, *parameters in operands:
        ops.check_rank(matrices, "a tensor of weights", 3, 3)
        for each in parameters:
            ops.check_rank(each, "a scale or a zero point", 1, 2)
            ops.with_shape(each, matrices.shape[::2][: len(each.shape)], "a scale or a zero point")

    def multiply(rows: Value, side: int, way: int) -> Value:
        return dynamic_matmul(rows, *(ops.pick(each, 0, way) for each in operands[side]))

    # Only their shapes are used.
    w, r = (ops.full(ops.swap_axes(each, 1, 2).shape, 0, x.dtype) for each in (w, r))
    inputs, cell = (x, w, r, bias, lengths), recurrent.lstm_cell(w, peepholes, input_forget)
    usual, initial = recurrent.LSTM_ACTIVATIONS, [hidden, memory]
    return recurrent.run_layer(cell, 4, usual, inputs, initial, multiply, **shared)


@operator("com.microsoft.QAttention", since=1, shares=heads.self_attention)
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    **shared: Any,
) -> Sequence[Value]:
    ops.check_rank(weights, "the tensor of weights", 2, 2)
    projected = scaled_matmul(x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    return heads.self_attention(projected, mask, past, None, **shared)


@operator("com.microsoft.QEmbedLayerNormalization", since=1)
def quantized_embedding(
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    gain: Value,
    shift: Value,
    mask: Value | None,
    token_scale: Value,
    position_scale: Value,
    segment_scale: Value | None,
    gain_scale: Value,
    shift_scale: Value,
    token_zero: Value,
    position_zero: Value,
    segment_zero: Value | None,
    gain_zero: Value,
    shift_zero: Value,
    *,
    epsilon: float = microsoft.EPSILON,
) -> Sequence[Value]:
    def real(codes: Value, scale: Value | None, zero: Value | None) -> Value:
        if scale is None:
            raise ModelError("it has segment_embedding, but no scale for it")
        return dequantize(codes, ops.reshape(scale, ()), zero and ops.reshape(zero, ()))

    return microsoft.embed_layer_normalization(
        tokens,
        segments,
        real(token_table, token_scale, token_zero),
        real(position_table, position_scale, position_zero),
        segment_table and real(segment_table, segment_scale, segment_zero),
        real(gain, gain_scale, gain_zero),
        real(shift, shift_scale, shift_zero),
        mask,
        epsilon=epsilon,
    )[:2]
