"""Products and convolutions that ONNX Runtime's optimizer has joined with what follows them.

The onnx package has no schemas for them, so these signatures are their schemas.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from treadle.frontends.onnx.operators import activations as functions
from treadle.frontends.onnx.operators import linear
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.formulas.activations import leaky_relu, swish
from treadle.graph.formulas.windows import conv
from treadle.graph.nodes import Value


@operator("ScaledTanh", since=1, in_f32=True)
def scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    """The standard has dropped this one and the next, and ONNX Runtime keeps them."""
    return ops.mul(ops.elementwise("tanh", ops.mul(x, beta)), alpha)


@operator("ParametricSoftplus", since=1, in_f32=True)
def parametric_softplus(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return ops.mul(functions.softplus(ops.mul(x, beta)), alpha)


#: Each function, and its parameters in the order in which FusedConv lists them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Clip": (functions.clip_by_attributes, ("min", "max")),
    "Elu": (functions.elu, ("alpha",)),
    "HardSigmoid": (functions.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (functions.hard_swish, ()),
    "LeakyRelu": (leaky_relu, ("alpha",)),
    "ParametricSoftplus": (parametric_softplus, ("alpha", "beta")),
    "Relu": (functions.relu, ()),
    "ScaledTanh": (scaled_tanh, ("alpha", "beta")),
    "Selu": (functions.selu, ("alpha", "gamma")),
    "Sigmoid": (partial(ops.elementwise, "sigmoid"), ()),
    "Silu": (swish, ()),
    "Softplus": (functions.softplus, ()),
    "Softsign": (functions.softsign, ()),
    "Tanh": (partial(ops.elementwise, "tanh"), ()),
    "ThresholdedRelu": (functions.thresholded_relu, ("alpha",)),
}


@operator("com.microsoft.FusedConv", since=1, shares=conv)
def fused_conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **shared: Any,
) -> Value:
    ops.check_choice("activation", activation, _ACTIVATIONS)
    function, names = _ACTIVATIONS[activation]
    if names:
        ops.check_length("activation_params", activation_params, len(names))
    y = conv(x, weights, bias, **shared)
    y = ops.add(y, ops.with_shape(residual, y.shape, "Z")) if residual else y
    return function(y, **dict(zip(names, activation_params, strict=False)))


@operator("com.microsoft.FusedGemm", since=1, shares=linear.gemm)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **shared: Any,
) -> Value:
    ops.check_choice("activation", activation, [name for name in _ACTIVATIONS if name != "Clip"])
    function, names = _ACTIVATIONS[activation]
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: given[name] for name in names if given[name] is not None}
    return function(linear.gemm(a, b, c, **shared), **parameters)


@operator("com.microsoft.TransposeMatMul", since=1)
@operator("com.microsoft.FusedMatMul", since=1)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, batch_follows: int, transposed: int) -> Value:
        x = ops.move_axis(x, 0, -2) if batch_follows else x
        return ops.swap_axes(x, -1, -2) if transposed and len(x.shape) > 1 else x

    y = ops.matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return ops.mul(y, alpha)
