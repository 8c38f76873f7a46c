"""Activation functions."""

from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.operations import FLOATS


def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return prelu(x, ops.scalar(alpha, ops.common_dtype([x], FLOATS, "LeakyRelu")))


def prelu(x: Value, slope: Value) -> Value:
    return ops.where(ops.less(x, 0), ops.mul(x, ops.broadcast_to(slope, x.shape)), x)


def swish(x: Value, *, alpha: float = 1.0) -> Value:
    ops.common_dtype([x], FLOATS, "Swish")
    return ops.mul(x, ops.elementwise("sigmoid", ops.mul(x, alpha)))


def gelu(x: Value, *, approximate: str = "none") -> Value:
    ops.check_choice("approximate", approximate, ("none", "tanh"))
    return ops.elementwise("gelu" if approximate == "none" else "gelu_tanh", x)
