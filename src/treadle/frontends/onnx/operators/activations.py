"""Activation functions."""

import numpy as np

from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.formulas import activations
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.operations import FLOATS

_F32_MAX = float(np.finfo(np.float32).max)

operator("LeakyRelu", since=1)(activations.leaky_relu)
operator("PRelu", since=7)(activations.prelu)
operator("Swish", since=24, in_f32=True)(activations.swish)
operator("Gelu", since=20)(activations.gelu)


@operator("Relu", since=1)
def relu(x: Value) -> Value:
    return ops.maximum(x, 0)


@operator("Clip", since=1)
def clip_by_attributes(x: Value, *, min: float = -_F32_MAX, max: float = _F32_MAX) -> Value:
    ops.common_dtype([x], FLOATS, "Clip")
    return ops.clip(x, min, max)


@operator("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = ops.maximum(x, ops.reshape(low, ())) if low else x
    return ops.minimum(x, ops.reshape(high, ())) if high else x


@operator("ThresholdedRelu", since=10)
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    ops.common_dtype([x], FLOATS, "ThresholdedRelu")
    return ops.where(ops.less(alpha, x), x, 0)


@operator("Elu", since=1, in_f32=True)
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(ops.less(x, 0), ops.mul(ops.elementwise("expm1", x), alpha), x)


@operator("Selu", since=6, in_f32=True)
def selu(
    x: Value, *, alpha: float = 1.67326319217681885, gamma: float = 1.05070102214813232
) -> Value:
    return ops.mul(elu(x, alpha=alpha), gamma)


@operator("Celu", since=12, in_f32=True)
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    ops.common_dtype([x], FLOATS, "Celu")
    below = ops.mul(ops.elementwise("expm1", ops.div(x, alpha)), alpha)
    return ops.where(ops.less(x, 0), below, x)


@operator("HardSigmoid", since=1, in_f32=True)
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    ops.common_dtype([x], FLOATS, "HardSigmoid")
    return ops.clip(ops.add(ops.mul(x, alpha), beta), 0, 1)


@operator("HardSwish", since=14, in_f32=True)
def hard_swish(x: Value) -> Value:
    return ops.mul(x, hard_sigmoid(x, alpha=1 / 6))


@operator("Softplus", since=1, in_f32=True)
def softplus(x: Value) -> Value:
    return ops.add(relu(x), ops.elementwise("log1p", ops.exp(ops.neg(ops.absolute(x)))))


@operator("Softsign", since=1, in_f32=True)
def softsign(x: Value) -> Value:
    return ops.div(x, ops.add(ops.absolute(x), 1))


@operator("Mish", since=18, in_f32=True)
def mish(x: Value) -> Value:
    return ops.mul(x, ops.elementwise("tanh", softplus(x)))


@operator("SwiGLU", since=28, in_f32=True)
def swiglu(gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return ops.mul(activations.swish(gate, alpha=alpha), ops.with_shape(x, gate.shape, "B"))


@operator("GeGLU", since=29, in_f32=True)
def geglu(gate: Value, x: Value, *, approximate: str = "none") -> Value:
    return ops.mul(
        activations.gelu(gate, approximate=approximate), ops.with_shape(x, gate.shape, "B")
    )


@operator("Shrink", since=9)
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    y = x if x.dtype.is_float else ops.cast(x, DType.f64)
    above = ops.where(ops.less(lambd, y), ops.sub(y, bias), 0)
    return ops.cast(ops.where(ops.less(y, -lambd), ops.add(y, bias), above), x.dtype)
