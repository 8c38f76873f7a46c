"""Softmax and the normalizations."""

from collections.abc import Callable, Sequence
from functools import partial

from treadle.frontends.onnx.arguments import element_type
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.formulas import normalization
from treadle.graph.formulas.normalization import affine, per_channel
from treadle.graph.nodes import Value, Window
from treadle.ir.dtypes import DType
from treadle.ir.index import product
from treadle.ir.operations import FLOATS

operator("LogSoftmax", since=13, in_f32=True)(normalization.log_softmax)
operator("BatchNormalization", since=7, in_f32=True)(normalization.batch_normalization)


@operator("Softmax", since=13)
def softmax(x: Value, *, axis: int = -1) -> Value:
    return ops.softmax(x, axis)


@operator("Hardmax", since=13)
def hardmax(x: Value, *, axis: int = -1) -> Value:
    axis = ops.checked_axis(axis, len(x.shape))
    positions = ops.iota(x.shape[axis], axis, len(x.shape))
    return ops.cast(ops.equal(positions, ops.position_of(x, "max", axis)), x.dtype)


def _over_flattened(function: Callable[[Value], Value], x: Value, *, axis: int = 1) -> Value:
    """Before opset 13, every axis from `axis` on counts as one."""
    axis = ops.checked_axis(axis, len(x.shape))
    rows = ops.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    return ops.reshape(function(rows), x.shape)


softmax_over_flattened = operator("Softmax", since=1)(partial(_over_flattened, softmax))
operator("LogSoftmax", since=1, in_f32=True)(partial(_over_flattened, normalization.log_softmax))
operator("Hardmax", since=1)(partial(_over_flattened, hardmax))


def _stashed(x: Value, stash_type: int) -> Value:
    """x in a type for its statistics that is at least as precise as the one asked for."""
    ops.common_dtype([x], FLOATS, "normalization")
    return ops.cast(x, DType.f64 if DType.f64 in (x.dtype, element_type(stash_type)) else DType.f32)


@operator("LayerNormalization", since=1)
def layer_normalization(
    x: Value,
    scale: Value,
    shift: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Sequence[Value]:
    """ONNX Runtime has it in every opset, and the standard from 17."""
    wide = _stashed(x, stash_type)
    y = affine(ops.cast(ops.normalize(wide, axis, epsilon, centered=True), x.dtype), scale, shift)
    return [y] if outputs == 1 else [y, *statistics(x, axis, epsilon, stash_type, centered=True)]


def statistics(x: Value, axis: int, epsilon: float, stash_type: int, centered: bool) -> list[Value]:
    """The mean that a normalization subtracts, and the factor that it then applies."""
    wide, axes = _stashed(x, stash_type), range(axis % len(x.shape), len(x.shape))
    mean = ops.mean(wide, axes)
    mean = mean if centered else ops.full(mean.shape, 0, mean.dtype)
    deviation = ops.sqrt(ops.add(ops.mean(ops.square(ops.sub(wide, mean)), axes), epsilon))
    return [ops.cast(each, element_type(stash_type)) for each in (mean, ops.div(1, deviation))]


@operator("RMSNormalization", since=23)
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    y = ops.normalize(_stashed(x, stash_type), axis, epsilon, centered=False)
    return affine(ops.cast(y, scale.dtype), scale, None)


@operator("InstanceNormalization", since=1, in_f32=True)
def instance_normalization(x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5) -> Value:
    ops.check_rank(x, "the input", 3)
    y = ops.normalize(x, 2, epsilon, centered=True)
    return affine(y, per_channel(x, scale), per_channel(x, shift))


def _normalized_groups(x: Value, groups: int, epsilon: float) -> Value:
    ops.check_rank(x, "the input", 2)
    ops.check_extents("num_groups", [groups])
    channels = x.shape[1]
    ops.require(channels % groups, "eq", 0, channels, f" channels do not make {groups} groups")
    rows = ops.reshape(x, (x.shape[0], groups, channels // groups * product(x.shape[2:])))
    return ops.normalize(rows, 2, epsilon, centered=True)


@operator("GroupNormalization", since=18, in_f32=True)
def group_normalization_scaled_by_group(
    x: Value, scale: Value, shift: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    y = _normalized_groups(x, num_groups, epsilon)
    return ops.reshape(affine(y, per_channel(y, scale), per_channel(y, shift)), x.shape)


@operator("GroupNormalization", since=21, in_f32=True)
def group_normalization(
    x: Value,
    scale: Value,
    shift: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    y = ops.cast(_normalized_groups(_stashed(x, stash_type), num_groups, epsilon), x.dtype)
    return affine(ops.reshape(y, x.shape), per_channel(x, scale), per_channel(x, shift))


@operator("MeanVarianceNormalization", since=9, in_f32=True)
def mean_variance_normalization(
    x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    axes = axes or range(len(x.shape))
    y = ops.sub(x, ops.mean(x, axes))
    return ops.div(y, ops.add(ops.sqrt(ops.mean(ops.square(y), axes)), epsilon))


@operator("LpNormalization", since=1, in_f32=True)
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    ops.check_choice("p", p, (1, 2))
    total = ops.reduce(ops.absolute(x) if p == 1 else ops.square(x), "add", [axis])
    return ops.where(ops.equal(total, 0), 0, ops.div(x, total if p == 1 else ops.sqrt(total)))


@operator("LRN", since=1, in_f32=True)
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    ops.common_dtype([x], FLOATS, "LRN")
    ops.check_rank(x, "the input", 2)
    ops.check_extents("size", [size])
    # The channels become the rows of a one-channel image, so that a pooling window sums them.
    space = x.shape[1], product(x.shape[2:])
    squares = ops.reshape(ops.square(x), (x.shape[0], 1, *space))
    window = Window((size, 1), (1, 1), (1, 1), ((size - 1) // 2, 0))
    sums = ops.reshape(ops.pool(squares, "add", window, space), x.shape)
    return ops.div(x, ops.elementwise("pow", ops.add(ops.mul(sums, alpha / size), bias), beta))
