"""Reductions and running sums."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from treadle.frontends.onnx.arguments import constant_int, constant_ints
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.nodes import Reducer, Value
from treadle.ir.dtypes import DType
from treadle.ir.operations import identity

Formula: TypeAlias = Callable[[Value, Sequence[int]], Value]


def _reduction(name: str, *, axes_input_since: int = 18) -> Callable[[Formula], Formula]:
    """Registers a formula that keeps its axes, under both ways that ONNX has of giving them."""

    def register(formula: Formula) -> Formula:
        @operator(name, since=1, in_f32=True)
        def by_attribute(x: Value, *, axes: Sequence[int] = (), keepdims: int = 1) -> Value:
            axes = ops.checked_axes(axes or range(len(x.shape)), len(x.shape))
            result = formula(x, axes)
            return result if keepdims else ops.squeeze(result, axes)

        @operator(name, since=axes_input_since, in_f32=True)
        def by_input(
            x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
        ) -> Value:
            listed = constant_ints(axes, "the list of axes") if axes else []
            if noop_with_empty_axes and not listed:
                return formula(x, ())
            return by_attribute(x, axes=listed, keepdims=keepdims)

        return formula

    return register


def _as_float(x: Value) -> Value:
    return x if x.dtype.is_float else ops.cast(x, DType.f64)


_reduction("ReduceProd")(lambda x, axes: ops.reduce(x, "mul", axes))
_reduction("ReduceMax")(lambda x, axes: ops.reduce(x, "max", axes))
_reduction("ReduceMin")(lambda x, axes: ops.reduce(x, "min", axes))
_reduction("ReduceMean")(ops.mean)


@_reduction("ReduceSum", axes_input_since=13)
def total(x: Value, axes: Sequence[int]) -> Value:
    return ops.reduce(x, "add", axes)


@_reduction("ReduceSumSquare")
def sum_of_squares(x: Value, axes: Sequence[int]) -> Value:
    return total(ops.square(x), axes)


@_reduction("ReduceL1")
def l1_norm(x: Value, axes: Sequence[int]) -> Value:
    return total(ops.absolute(x), axes)


@_reduction("ReduceL2")
def l2_norm(x: Value, axes: Sequence[int]) -> Value:
    return ops.cast(ops.sqrt(sum_of_squares(_as_float(x), axes)), x.dtype)


@_reduction("ReduceLogSum")
def log_sum(x: Value, axes: Sequence[int]) -> Value:
    return ops.cast(ops.log(total(_as_float(x), axes)), x.dtype)


@_reduction("ReduceLogSumExp")
def log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    y = _as_float(x)
    peak = ops.reduce(y, "max", axes)
    # Subtracting an infinite peak would make NaN of a result that is merely infinite.
    peak = ops.where(ops.less(ops.absolute(peak), math.inf), peak, 0)
    return ops.cast(ops.add(log_sum(ops.exp(ops.sub(y, peak)), axes), peak), x.dtype)


def _position(
    extreme: Reducer, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    position = ops.position_of(x, extreme, axis, last=bool(select_last_index))
    return position if keepdims else ops.squeeze(position, [axis])


def _running(
    reducer: Reducer, x: Value, along: Value, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    rank = len(x.shape)
    axis = ops.checked_axis(constant_int(along, "the axis"), rank)
    x = ops.flip(x, axis) if reverse else x
    if exclusive:
        before, after = ops.replaced([0] * rank, axis, 1), ops.replaced([0] * rank, axis, -1)
        x = ops.pad(x, before, after, ops.scalar(identity(reducer, x.dtype), x.dtype))
    x = ops.scan(x, reducer, axis)
    return ops.flip(x, axis) if reverse else x


operator("ArgMax", since=1)(partial(_position, "max"))
operator("ArgMin", since=1)(partial(_position, "min"))
operator("CumSum", since=11)(partial(_running, "add"))
operator("CumProd", since=26)(partial(_running, "mul"))
