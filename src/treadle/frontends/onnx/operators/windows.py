"""Convolution and pooling."""

from collections.abc import Sequence

from treadle.errors import ModelError
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.formulas import windows
from treadle.graph.formulas.placement import place
from treadle.graph.nodes import Value

operator("Conv", since=1)(windows.conv)
operator("MaxPool", since=1)(windows.max_pool)
operator("AveragePool", since=1, in_f32=True)(windows.average_pool)


def _powers(x: Value, p: float) -> Value:
    if not p > 0:
        raise ModelError(f"p is {p}, but must be positive")
    return ops.square(x) if p == 2 else ops.elementwise("pow", ops.absolute(x), p)


def _root(x: Value, p: float) -> Value:
    return ops.sqrt(x) if p == 2 else ops.elementwise("pow", x, 1 / p)


@operator("LpPool", since=1, in_f32=True)
def lp_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: float = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    placed = place(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _root(ops.pool(_powers(x, p), "add", placed.window, placed.space), p)


@operator("GlobalAveragePool", since=1, in_f32=True)
def global_average_pool(x: Value) -> Value:
    return ops.mean(x, range(2, len(x.shape)))


@operator("GlobalMaxPool", since=1)
def global_max_pool(x: Value) -> Value:
    return ops.reduce(x, "max", range(2, len(x.shape)))


@operator("GlobalLpPool", since=1, in_f32=True)
def global_lp_pool(x: Value, *, p: float = 2) -> Value:
    return _root(ops.reduce(_powers(x, p), "add", range(2, len(x.shape))), p)
