"""Reductions, running sums and sorting."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from treadle.frontends.torch.registry import Result, aten
from treadle.graph import ops
from treadle.graph.nodes import Reducer, Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, product

#: None and an empty list stand for every axis.
Dims: TypeAlias = int | Sequence[int] | None


def _axes(x: Value, dim: Dims) -> Sequence[int]:
    dims = [dim] if isinstance(dim, int) else dim
    return ops.checked_axes(dims, len(x.shape)) if dims and x.shape else range(len(x.shape))


def _terms(result: Result, x: Value) -> Value:
    """PyTorch converts to the result's type first, which for any integer is i64 by default."""
    return ops.cast(ops.cast(x, result.dtype), result.wide)


def _reduce(
    reducer: Reducer, result: Result, x: Value, dim: Dims = None, keepdim: bool = False
) -> Value:
    if result.dtype is DType.bool_:
        reducer = "max" if reducer in ("add", "max") else "min"
    return ops.reshape(ops.reduce(_terms(result, x), reducer, _axes(x, dim)), result.shape)


_REDUCERS: dict[Reducer, tuple[str, ...]] = {
    "add": ("sum",),
    "mul": ("prod",),
    "max": ("amax", "max.default"),
    "min": ("amin", "min.default"),
}
for _reducer, _names in _REDUCERS.items():
    aten(*_names)(functools.partial(_reduce, _reducer))


def _truth(reducer: Reducer, result: Result, x: Value, *axes: Any, **named: Any) -> Value:
    """The result for bytes is a byte, but still 0 or 1."""
    return _reduce(reducer, result, ops.cast(x, DType.bool_), *axes, **named)


aten("any")(functools.partial(_truth, "max"))
aten("all")(functools.partial(_truth, "min"))


@aten("mean")
def mean(result: Result, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return ops.reshape(ops.mean(ops.cast(x, result.wide), _axes(x, dim)), result.shape)


@aten("var_mean.correction")
def var_mean(
    result: Result,
    x: Value,
    dim: Dims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> list[Value]:
    x, axes = ops.cast(x, result.wide), _axes(x, dim)
    centre = ops.mean(x, axes)
    count = ops.scalar(product(x.shape[axis] for axis in axes), x.dtype)
    freedom = ops.maximum(ops.sub(count, 1 if correction is None else correction), 0)
    variance = ops.div(ops.reduce(ops.square(ops.sub(x, centre)), "add", axes), freedom)
    return [ops.reshape(each, result.shape) for each in (variance, centre)]


@aten("var.correction")
def var(
    result: Result,
    x: Value,
    dim: Dims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> Value:
    return var_mean(result, x, dim, correction)[0]


def _position(
    reducer: Reducer, result: Result, x: Value, dim: int | None = None, keepdim: bool = False
) -> Value:
    if dim is None or not x.shape:
        x, dim = ops.reshape(x, [product(x.shape)]), 0
    return ops.reshape(ops.position_of(x, reducer, dim), result.shape)


def _extreme(
    reducer: Reducer, result: Result, x: Value, dim: int, keepdim: bool = False
) -> list[Value | None]:
    position = _position(reducer, result, x, dim) if result.wants_more else None
    return [_reduce(reducer, result, x, dim), position]


for _reducer in ("max", "min"):
    aten(f"arg{_reducer}")(functools.partial(_position, _reducer))
    aten(f"{_reducer}.dim")(functools.partial(_extreme, _reducer))


def _running(reducer: Reducer, result: Result, x: Value, dim: int) -> Value:
    """As on PyTorch's CPU, the total of f32s is kept in f64."""
    x = _terms(result, x)
    x = ops.cast(x, DType.f64) if result.dtype is DType.f32 else x
    return ops.scan(x, reducer, dim) if x.shape else x


aten("cumsum")(functools.partial(_running, "add"))
aten("cumprod")(functools.partial(_running, "mul"))


@aten("topk")
def topk(
    result: Result, x: Value, k: Index, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Sequence[Value]:
    return ops.top_k(x, ops.checked_shape([k])[0], dim, largest=largest)


@aten("sort.default", "sort.stable")
def sort(
    result: Result, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> Sequence[Value]:
    return topk(result, x, x.shape[dim], dim, descending)
