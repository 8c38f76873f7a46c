"""The logarithm of softmax, batch normalization, and the scaling that follows a normalization."""

from treadle.errors import ModelError
from treadle.graph import ops
from treadle.graph.nodes import LogSoftmax, Value
from treadle.ir.operations import FLOATS


def log_softmax(x: Value, *, axis: int = -1) -> Value:
    ops.common_dtype([x], FLOATS, "softmax")
    if ops.checked_axis(axis, len(x.shape)) == len(x.shape) - 1:
        return ops.emit(LogSoftmax(), [x], x.dtype, x.shape)
    return log_softmax_by_reductions(x, axis)


def log_softmax_by_reductions(x: Value, axis: int = -1) -> Value:
    peak = ops.reduce(x, "max", [axis])
    shifted = ops.sub(x, peak)
    # The peak's own 1 stays out of the sum, where it would round away a small remainder.
    ties = ops.sub(ops.reduce(ops.cast(ops.equal(x, peak), x.dtype), "add", [axis]), 1)
    others = ops.reduce(ops.where(ops.equal(shifted, 0), 0, ops.exp(shifted)), "add", [axis])
    return ops.sub(shifted, ops.elementwise("log1p", ops.add(others, ties)))


def affine(x: Value, scale: Value, shift: Value | None) -> Value:
    x = ops.mul(x, ops.broadcast_to(scale, x.shape))
    return ops.add(x, ops.broadcast_to(shift, x.shape)) if shift else x


def per_channel(x: Value, parameter: Value) -> Value:
    ops.check_rank(parameter, "a parameter for each channel", 1, 1)
    return ops.reshape(parameter, (*parameter.shape, *[1] * (len(x.shape) - 2)))


def batch_normalization(
    x: Value,
    *parameters: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    """`momentum` concerns only training. Without `spatial`, each element has its parameters."""
    if training_mode:
        raise ModelError("it is in training mode, and only inference is supported")
    ops.common_dtype([x], FLOATS, "normalization")
    scale, shift, mean, variance = (
        ops.cast(per_channel(x, each) if spatial else each, x.dtype) for each in parameters
    )
    factor = ops.div(scale, ops.sqrt(ops.add(variance, epsilon)))
    return affine(x, factor, ops.sub(shift, ops.mul(mean, factor)))
