"""Products, convolution and normalization."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.frontends.torch.registry import Result, aten, with_an_axis
from treadle.graph import match, ops
from treadle.graph.formulas import normalization, transposed, windows
from treadle.graph.nodes import Reshape, Value
from treadle.ir.index import Shape, maximum


def _unflattened(a: Value) -> Value:
    """A linear layer flattens its input's rows, and then its result's back. This cancels both."""
    (source,) = match.made_by(a, Reshape) or (a,)
    return source if len(source.shape) > 2 and source.shape[-1] == a.shape[-1] else a


@aten("bmm")
def bmm(result: Result, a: Value, b: Value) -> Value:
    return ops.matmul(a, b)


@aten("mm")
def mm(result: Result, a: Value, b: Value) -> Value:
    return ops.reshape(ops.matmul(_unflattened(a), b), result.shape)


@aten("addmm")
def addmm(
    result: Result, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1
) -> Value:
    y = ops.matmul(_unflattened(a) if len(bias.shape) < 2 else a, b)
    y = y if alpha == 1 else ops.mul(y, alpha)
    if beta:  # otherwise not even a NaN in the bias counts
        y = ops.add(y, bias if beta == 1 else ops.mul(bias, beta))
    return ops.reshape(y, result.shape)


def for_each_axis(numbers: Sequence[int] | int, rank: int) -> list[int]:
    """One number stands for every spatial axis."""
    listed = [numbers] if isinstance(numbers, int) else list(numbers)
    return listed * rank if len(listed) == 1 else listed


@aten("convolution")
def convolution(
    result: Result,
    x: Value,
    weights: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    rank = len(x.shape) - 2
    window: dict[str, Any] = {
        "strides": for_each_axis(stride, rank),
        "dilations": for_each_axis(dilation, rank),
    }
    window |= {"pads": for_each_axis(padding, rank) * 2, "group": groups}
    if is_transposed:
        extra = for_each_axis(output_padding, rank)
        return transposed.conv_transpose(x, weights, bias, output_padding=extra, **window)
    return windows.conv(x, weights, bias, **window)


@aten("_softmax")
def softmax(result: Result, x: Value, dim: int, half_to_float: bool = False) -> Value:
    return ops.reshape(ops.softmax(with_an_axis(ops.cast(x, result.dtype)), dim), x.shape)


@aten("_log_softmax")
def log_softmax(result: Result, x: Value, dim: int, half_to_float: bool = False) -> Value:
    y = normalization.log_softmax(with_an_axis(ops.cast(x, result.wide)), axis=dim)
    return ops.reshape(y, x.shape)


def _affine(x: Value, scale: Value | None, shift: Value | None, axes_after: int = 0) -> Value:
    for combine, parameter in ((ops.mul, scale), (ops.add, shift)):
        if parameter:
            shape = parameter.shape + (1,) * axes_after
            x = combine(x, ops.reshape(ops.cast(parameter, x.dtype), shape))
    return x


def _statistics(result: Result, x: Value, axis: int, epsilon: float, shape: Shape) -> list[Value]:
    """A normalization's further results: the mean, and the reciprocal of the deviation."""
    if not result.wants_more:
        return []
    rows = ops.flatten(ops.cast(x, result.wide), axis)
    mean = ops.div(ops.reduce(rows, "add", [1]), maximum(rows.shape[1], 1))
    deviation = ops.sqrt(ops.add(ops.mean(ops.square(ops.sub(rows, mean)), [1]), epsilon))
    return [ops.reshape(each, shape) for each in (mean, ops.div(1, deviation))]


@aten("native_layer_norm")
def layer_norm(
    result: Result,
    x: Value,
    shape: Sequence[object],
    scale: Value | None,
    shift: Value | None,
    epsilon: float,
) -> list[Value]:
    y = ops.normalize(ops.cast(x, result.wide), -len(shape), epsilon, centered=True)
    kept = x.shape[: -len(shape)] + (1,) * len(shape)
    return [_affine(y, scale, shift), *_statistics(result, x, -len(shape), epsilon, kept)]


@aten("native_group_norm")
def group_norm(
    result: Result, x: Value, scale: Value | None, shift: Value | None, *sizes: Any
) -> list[Value]:
    batch, channels, area, groups, epsilon = sizes
    rows = ops.reshape(ops.cast(x, result.wide), (batch, groups, channels // groups * area))
    y = ops.reshape(ops.normalize(rows, 2, epsilon, centered=True), x.shape)
    more = _statistics(result, rows, 2, epsilon, (batch, groups))
    return [_affine(y, scale, shift, len(x.shape) - 2), *more]


@aten("_native_batch_norm_legit.no_stats")
def instance_norm(
    result: Result, x: Value, scale: Value | None, shift: Value | None, *settings: Any
) -> list[Value]:
    _, _, epsilon = settings
    rows = ops.swap_axes(ops.cast(x, result.wide), 0, 1)
    y = ops.swap_axes(ops.normalize(rows, 1, epsilon, centered=True), 0, 1)
    more = _statistics(result, rows, 1, epsilon, x.shape[1:2])
    return [_affine(y, scale, shift, len(x.shape) - 2), *more]


@aten("_native_batch_norm_legit_no_training")
def batch_norm(
    result: Result,
    x: Value,
    scale: Value | None,
    shift: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    epsilon: float,
) -> list[Value]:
    x = ops.cast(x, result.wide)
    scale = scale or ops.full(mean.shape, 1, x.dtype)
    shift = shift or ops.full(mean.shape, 0, x.dtype)
    y = normalization.batch_normalization(x, scale, shift, mean, variance, epsilon=epsilon)
    return [y, *[ops.full((0,), 0, x.dtype)] * 2]
