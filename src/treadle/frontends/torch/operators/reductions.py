"""Reductions, running sums and distances."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from treadle.errors import ModelError
from treadle.frontends.torch.registry import Result, aten, with_an_axis
from treadle.graph import ops
from treadle.graph.formulas.arithmetic import power
from treadle.graph.nodes import Reducer, Value
from treadle.ir.dtypes import DType
from treadle.ir.index import product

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


@aten("hash_tensor")
def exclusive_or(
    result: Result, x: Value, dim: Dims = None, keepdim: bool = False, mode: int = 0
) -> Value:
    """Of the elements as 64-bit words: each bit of the result is the parity of a sum."""
    words = ops.reinterpret(ops.cast(x, DType.f64 if x.dtype.is_float else DType.i64), DType.u64)
    places = ops.cast(ops.iota(64), DType.u64)
    sums = ops.reduce(
        ops.elementwise("shr", ops.unsqueeze(words, [-1]), places), "add", _axes(x, dim)
    )
    bits = ops.elementwise("shl", ops.elementwise("and", sums, 1), places)
    return ops.reshape(ops.reduce(bits, "add", [-1]), result.shape)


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


def _running_extreme(reducer: Reducer, result: Result, x: Value, dim: int) -> list[Value]:
    """Of equal elements, the last one counts."""
    x = with_an_axis(ops.cast(x, DType.u8) if x.dtype is DType.bool_ else x)
    dim = ops.checked_axis(dim, len(x.shape))
    best = ops.scan(x, reducer, dim)
    is_record = ops.either(ops.equal(x, best), ops.is_nan(x))
    places = ops.scan(
        ops.where(is_record, ops.iota(x.shape[dim], dim, len(x.shape)), 0), "max", dim
    )
    return [ops.reshape(each, result.shape) for each in (best, places)]


aten("cummax")(functools.partial(_running_extreme, "max"))
aten("cummin")(functools.partial(_running_extreme, "min"))


@aten("logcumsumexp")
def log_cumsum_exp(result: Result, x: Value, dim: int) -> Value:
    """Each pass doubles the number of terms that an element has taken in."""
    x = with_an_axis(ops.cast(x, result.wide))
    dim = ops.checked_axis(dim, rank := len(x.shape))
    length = x.shape[dim]

    def double(state: Sequence[Value]) -> list[Value]:
        _, reach, own = state
        other = ops.take(own, ops.maximum(ops.sub(ops.iota(length), reach), 0), dim)
        gap = ops.where(ops.equal(own, other), 0, ops.absolute(ops.sub(own, other)))
        both = ops.add(ops.maximum(own, other), ops.elementwise("log1p", ops.exp(ops.neg(gap))))
        own = ops.where(ops.less(ops.iota(length, dim, rank), reach), own, both)
        return [ops.less(reach := ops.mul(reach, 2), length), reach, own]

    first = [ops.less(1, ops.scalar(length)), ops.scalar(1), x]
    return ops.reshape(ops.loop(first, double)[2], result.shape)


def _distance(result: Result, a: Value, b: Value, p: float) -> Value:
    gaps = ops.absolute(ops.sub(ops.cast(a, result.wide), ops.cast(b, result.wide)))
    if isinstance(p, Value):
        raise ModelError("p must be a constant")
    if p == math.inf:
        total = ops.maximum(ops.reduce(gaps, "max", [-1]), 0)
    elif p == 0:
        total = ops.reduce(ops.minimum(ops.ceil(gaps), 1), "add", [-1])
    else:
        total = ops.reduce(power(gaps, ops.scalar(p, gaps.dtype)), "add", [-1])
        total = ops.sqrt(total) if p == 2 else power(total, ops.scalar(1 / p, gaps.dtype))
    return ops.reshape(total, result.shape)


@aten("_cdist_forward")
def cdist(result: Result, a: Value, b: Value, p: float, compute_mode: int | None = None) -> Value:
    return _distance(result, ops.unsqueeze(a, [-2]), ops.unsqueeze(b, [-3]), p)


@aten("_pdist_forward")
def pdist(result: Result, x: Value, p: float = 2) -> Value:
    count = x.shape[0]
    pairs = ops.true_positions(ops.less(ops.iota(count, 0, 2), ops.iota(count, 1, 2)))
    a, b = (ops.take(x, ops.elementwise(part, pairs, count), 0) for part in ("div", "rem"))
    return _distance(result, a, b, p)
