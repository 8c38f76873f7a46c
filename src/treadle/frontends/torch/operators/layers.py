"""Products, convolution, pooling and normalization."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.errors import ModelError
from treadle.frontends.torch.registry import Result, aten
from treadle.graph import match, ops
from treadle.graph.formulas import normalization, transposed, windows
from treadle.graph.nodes import Reshape, Value
from treadle.ir.index import product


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


def _each(numbers: Sequence[int] | int, rank: int) -> list[int]:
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
    window: dict[str, Any] = {"strides": _each(stride, rank), "dilations": _each(dilation, rank)}
    window |= {"pads": _each(padding, rank) * 2, "group": groups}
    if is_transposed:
        extra = _each(output_padding, rank)
        return transposed.conv_transpose(x, weights, bias, output_padding=extra, **window)
    return windows.conv(x, weights, bias, **window)


def _pooled(
    x: Value, taps: Sequence[int], stride: Sequence[int], padding: Sequence[int] | int
) -> tuple[Value, dict[str, Any]]:
    """x with a batch axis, and the attributes of its window."""
    window = {"kernel_shape": _each(taps, 2), "strides": _each(stride or taps, 2)}
    x = x if len(x.shape) == 4 else ops.unsqueeze(x, [0])
    return x, {**window, "pads": _each(padding, 2) * 2}


@aten("max_pool2d_with_indices")
def max_pool(
    result: Result,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    dilation: Sequence[int] | int = 1,
    ceil_mode: bool = False,
) -> list[Value]:
    x, window = _pooled(x, kernel_size, stride, padding)
    peaks, *places = windows.max_pool(
        x,
        **window,
        dilations=_each(dilation, 2),
        ceil_mode=ceil_mode,
        outputs=1 + result.wants_more,
    )
    places = [ops.elementwise("rem", each, product(x.shape[2:])) for each in places]
    return [ops.reshape(each, result.shape) for each in (peaks, *places)]


@aten("adaptive_max_pool2d")
def adaptive_max_pool(result: Result, x: Value, output_size: Sequence[int]) -> list[Value]:
    *outer, height, width = x.shape
    rows, columns = result.shape[-2:]
    message = "only an output size that divides the input's is supported, not ", result.shape
    ops.require(height % rows + width % columns, "eq", 0, *message)
    windows = ops.reshape(x, (*outer, rows, height // rows, columns, width // columns))
    return [ops.reshape(ops.reduce(windows, "max", [-3, -1]), result.shape)]


@aten("avg_pool2d")
def average_pool(
    result: Result,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    if divisor_override is not None:
        raise ModelError("divisor_override is not supported")
    x, window = _pooled(ops.cast(x, result.wide), kernel_size, stride, padding)
    y = windows.average_pool(x, **window, ceil_mode=ceil_mode, count_include_pad=count_include_pad)
    return ops.reshape(y, result.shape)


@aten("_softmax")
def softmax(result: Result, x: Value, dim: int, half_to_float: bool = False) -> Value:
    return ops.softmax(ops.cast(x, result.dtype), dim)


@aten("_log_softmax")
def log_softmax(result: Result, x: Value, dim: int, half_to_float: bool = False) -> Value:
    return normalization.log_softmax(ops.cast(x, result.wide), axis=dim)


def _affine(x: Value, scale: Value | None, shift: Value | None, axes_after: int = 0) -> Value:
    for combine, parameter in ((ops.mul, scale), (ops.add, shift)):
        if parameter:
            shape = parameter.shape + (1,) * axes_after
            x = combine(x, ops.reshape(ops.cast(parameter, x.dtype), shape))
    return x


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
    return [_affine(y, scale, shift)]


@aten("native_group_norm")
def group_norm(
    result: Result, x: Value, scale: Value | None, shift: Value | None, *sizes: Any
) -> list[Value]:
    batch, channels, area, groups, epsilon = sizes
    rows = ops.reshape(ops.cast(x, result.wide), (batch, groups, channels // groups * area))
    y = ops.reshape(ops.normalize(rows, 2, epsilon, centered=True), x.shape)
    return [_affine(y, scale, shift, len(x.shape) - 2)]


@aten("_native_batch_norm_legit.no_stats")
def instance_norm(
    result: Result, x: Value, scale: Value | None, shift: Value | None, *settings: Any
) -> list[Value]:
    _, _, epsilon = settings
    rows = ops.swap_axes(ops.cast(x, result.wide), 0, 1)
    y = ops.swap_axes(ops.normalize(rows, 1, epsilon, centered=True), 0, 1)
    return [_affine(y, scale, shift, len(x.shape) - 2)]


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
    return [normalization.batch_normalization(x, scale, shift, mean, variance, epsilon=epsilon)]
