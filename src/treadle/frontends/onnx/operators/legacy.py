"""The meanings that operators had before opset 7, in terms of their later ones."""

from collections.abc import Sequence
from typing import Any

from treadle.errors import ModelError
from treadle.frontends.onnx.arguments import constant_int, element_type
from treadle.frontends.onnx.operators import activations, arithmetic, linear, shapes, slicing
from treadle.frontends.onnx.registry import Results, find_operator, operator
from treadle.frontends.onnx.standard import TensorProto
from treadle.graph import ops
from treadle.graph.formulas.activations import prelu
from treadle.graph.formulas.normalization import batch_normalization
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType


def _aligned(b: Value, a: Value, axis: int) -> Value:
    """b broadcast to a, with its first axis at `axis`."""
    trailing = len(a.shape) - len(b.shape) - ops.checked_axis(axis, len(a.shape))
    return ops.broadcast_to(ops.reshape(b, (*b.shape, *[1] * trailing)), a.shape)


def _register_binary(name: str) -> None:
    later = find_operator(name, 7)

    @operator(name, since=1)
    def binary(a: Value, b: Value, *, axis: int | None = None, broadcast: int = 0) -> Results:
        assert later
        if not broadcast:
            b = ops.with_shape(b, a.shape, "without broadcast=1, B")
        b = ops.broadcast_to(b, a.shape) if axis is None or not broadcast else _aligned(b, a, axis)
        return later.build([a, b], {})


for _name in ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"):
    _register_binary(_name)


@operator("PRelu", since=1)
def prelu_by_channel(x: Value, slope: Value) -> Value:
    """A vector of slopes has one for each channel."""
    is_per_channel = len(slope.shape) == 1 and len(x.shape) > 1
    return prelu(x, _aligned(slope, x, 1) if is_per_channel else slope)


@operator("Selu", since=1, in_f32=True)
def selu(x: Value, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Value:
    return activations.selu(x, alpha=alpha, gamma=gamma)


@operator("Gemm", since=1, shares=linear.gemm)
def gemm(a: Value, b: Value, c: Value, *, broadcast: int = 0, **attributes: Any) -> Value:
    y = linear.gemm(a, b, c, **attributes)
    if not broadcast and attributes.get("beta") != 0:
        ops.with_shape(c, y.shape, "without broadcast=1, C")
    return y


@operator("BatchNormalization", since=1, in_f32=True)
def batch_normalization_in_test(
    x: Value,
    *parameters: Value,
    epsilon: float = 1e-5,
    is_test: int = 0,
    momentum: float = 0.9,
    spatial: int = 1,
) -> Value:
    """`momentum` concerns only training."""
    return batch_normalization(
        x, *parameters, epsilon=epsilon, spatial=spatial, training_mode=not is_test
    )


@operator("Dropout", since=1)
def dropout(x: Value, *, is_test: int = 0, ratio: float = 0.5) -> tuple[Value, Value]:
    if ratio and not is_test:
        raise ModelError("it is in training mode, and only inference is supported")
    return arithmetic.dropout_by_attribute(x)


@operator("Cast", since=1)
def cast(x: Value, *, to: str) -> Value:
    if to.upper() not in TensorProto.DataType.keys():  # noqa: SIM118  (it is not a dict)
        raise ModelError(f"{to!r} is not the name of an element type")
    return ops.cast(x, element_type(TensorProto.DataType.Value(to.upper())))


@operator("Concat", since=1)
def concat(*pieces: Value, axis: int = 1) -> Value:
    return ops.concat(pieces, axis)


@operator("Pad", since=1)
def pad(x: Value, *, paddings: Sequence[int], mode: str = "constant", value: float = 0.0) -> Value:
    return slicing.pad_by_attributes(x, pads=paddings, mode=mode, value=value)


@operator("Reshape", since=1)
def reshape(x: Value, *, shape: Sequence[int] = ()) -> Value:
    return shapes.reshape(x, ops.sizes(shape, (len(shape),)))


@operator("Split", since=1)
def split(
    x: Value,
    lengths: Value | None = None,
    *,
    axis: int = 0,
    split: Sequence[int] = (),
    outputs: int,
) -> list[Value]:
    """The lengths, like Tile's arguments below, have the type of the data."""
    sizes = ops.read_sizes(ops.cast(lengths, DType.i64), "split") if lengths else split
    return slicing.split_by_attribute(x, axis=axis, split=sizes, outputs=outputs)


@operator("Tile", since=1)
def tile(x: Value, tiles: Value, along: Value) -> Value:
    rank = len(x.shape)
    axis = ops.checked_axis(constant_int(ops.cast(along, DType.i64), "the axis"), rank)
    count = ops.read_count(ops.cast(tiles, DType.i64), "the number of copies")
    return shapes.tile(x, ops.sizes(ops.replaced([1] * rank, axis, count), (rank,)))
