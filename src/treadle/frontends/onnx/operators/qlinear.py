"""The operators that ONNX Runtime's quantizer puts between those of the standard's QLinear form.

Each is an ordinary operator between a dequantization and a quantization. The onnx package has no
schemas for them, so these signatures are their schemas.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from treadle.errors import ModelError
from treadle.frontends.onnx.operators import normalization, windows
from treadle.frontends.onnx.operators.quantized import (
    dequantize,
    integer_matmul,
    quantize,
    quantized_conv,
)
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.formulas.activations import leaky_relu
from treadle.graph.formulas.windows import average_pool, conv
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import product


def _single(parameter: Value) -> Value:
    if product(parameter.shape) != 1:
        shape = ", ".join(map(str, parameter.shape))
        raise ModelError(f"a scale or a zero point must be one number, but has shape [{shape}]")
    return ops.reshape(parameter, ())


def _real(x: Value, scale: Value, zero: Value | None) -> Value:
    return dequantize(x, _single(scale), zero and _single(zero))


def _like(x: Value, real: Value, scale: Value, zero: Value | None) -> Value:
    """Without a zero point, the result has the dtype of `x`."""
    return quantize(real, _single(scale), _single(zero) if zero else ops.scalar(0, x.dtype))


def _binary(function: str) -> Callable[..., Value]:
    def build(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
    ) -> Value:
        real = ops.elementwise(function, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
        return _like(a, real, scale, zero)

    return build


operator("com.microsoft.QLinearAdd", since=1)(_binary("add"))
operator("com.microsoft.QLinearMul", since=1)(_binary("mul"))


@operator("com.microsoft.QLinearSigmoid", since=1)
def sigmoid(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None
) -> Value:
    return _like(x, ops.elementwise("sigmoid", _real(x, x_scale, x_zero)), scale, zero)


@operator("com.microsoft.QLinearLeakyRelu", since=1)
def quantized_leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _like(x, leaky_relu(_real(x, x_scale, x_zero), alpha=alpha), scale, zero)


@operator("com.microsoft.QLinearSoftmax", since=1)
def softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    meaning = normalization.softmax if opset >= 13 else normalization.softmax_over_flattened
    return _like(x, meaning(_real(x, x_scale, x_zero), axis=axis), scale, zero)


@operator("com.microsoft.QLinearWhere", since=1)
def where(
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    real = ops.where(condition, _real(x, x_scale, x_zero), _real(y, y_scale, y_zero))
    return _like(x, real, scale, zero)


@operator("com.microsoft.QLinearConcat", since=1)
def concat(scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    if not triples or len(triples) % 3:
        raise ModelError("each of its tensors must come with a scale and a zero point")
    pieces = (triples[first : first + 3] for first in range(0, len(triples), 3))
    return ops.concat([_like(each[0], _real(*each), scale, zero) for each in pieces], axis)


def _by_planes(apply: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    ops.check_rank(x, "the input", 3)
    if not channels_last:
        return apply(x)
    last = len(x.shape) - 1
    planes = apply(ops.transpose(x, (0, last, *range(1, last))))
    return ops.transpose(planes, (0, *range(2, last + 1), 1))


@operator("com.microsoft.QLinearGlobalAveragePool", since=1)
def global_average_pool(
    x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, channels_last: int = 0
) -> Value:
    real = _by_planes(windows.global_average_pool, _real(x, x_scale, x_zero), channels_last)
    return _like(x, real, scale, zero)


@operator("com.microsoft.QLinearAveragePool", since=1)
def quantized_average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    pool = partial(
        average_pool,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _like(x, _by_planes(pool, _real(x, x_scale, x_zero), channels_last), scale, zero)


@operator("com.microsoft.QLinearConv", since=1, shares=conv)
def conv_in_either_layout(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    channels_last: int = 0,
    **shared: Any,
) -> Value:
    rest = x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias
    return _by_planes(lambda planes: quantized_conv(planes, *rest, **shared), x, channels_last)


@operator("com.microsoft.QGemm", since=1)
def gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """The bias is in the units of the integer sums. Without a scale, the result is f32."""
    for matrix, name in ((a, "A"), (b, "B")):
        ops.check_rank(matrix, name, 2, 2)
    a, b = (ops.swap_axes(x, 0, 1) if swaps else x for x, swaps in ((a, transA), (b, transB)))
    sums = integer_matmul(a, b, _single(a_zero), b_zero)
    if bias:
        sums = ops.add(sums, ops.broadcast_to(bias, sums.shape))
    factor = ops.mul(ops.mul(_single(a_scale), b_scale), alpha)
    real = ops.mul(ops.cast(sums, DType.f32), ops.broadcast_to(factor, sums.shape))
    return _like(a, real, scale, zero) if scale else real
