"""Random numbers, with PyTorch's distributions though not its sequence."""

from __future__ import annotations

import math

from treadle.errors import ModelError
from treadle.frontends.torch.operators.ordering import bisect
from treadle.frontends.torch.registry import Result, as_value, aten, require_all
from treadle.graph import ops
from treadle.graph.formulas import random
from treadle.graph.nodes import Value
from treadle.graph.ops import Operand
from treadle.ir.dtypes import DType
from treadle.ir.index import Index


def _seed(result: Result) -> Value:
    if result.seed is None:
        raise ModelError(
            "it draws random numbers, and has no seed here",
            'Call model.eval() first, or use torch.compile(model, backend="treadle").',
        )
    return result.seed


def _shares(result: Result) -> Value:
    dtype = DType.f64 if result.dtype is DType.f64 else DType.f32
    return random.uniform(_seed(result), result.shape, dtype)


def _stretched(x: Value, scale: Operand, shift: Operand) -> Value:
    return ops.add(ops.mul(x, as_value(scale, x.dtype)), as_value(shift, x.dtype))


@aten("rand", "rand_like")
def rand(result: Result, like: object) -> Value:
    return random.uniform(_seed(result), result.shape, result.dtype)


@aten("uniform")
def uniform(result: Result, like: Value, low: Operand = 0, high: Operand = 1) -> Value:
    """What rounds up to `high` becomes `low`."""
    shares = _shares(result)
    width = ops.sub(as_value(high, shares.dtype), as_value(low, shares.dtype))
    x = ops.cast(_stretched(shares, width, low), result.dtype)
    return ops.where(ops.equal(x, as_value(high, x.dtype)), as_value(low, x.dtype), x)


@aten("randn", "randn_like")
def randn(result: Result, like: object) -> Value:
    return random.normal(_seed(result), result.shape, result.wide)


@aten("normal")
def normal(result: Result, mean: Operand, std: Operand = 1, size: object = None) -> Value:
    return _stretched(randn(result, None), std, mean)


@aten("normal_functional")
def normal_like(result: Result, like: Value, mean: Operand = 0, std: Operand = 1) -> Value:
    return normal(result, mean, std)


@aten("log_normal")
def log_normal(result: Result, like: Value, mean: Operand = 1, std: Operand = 2) -> Value:
    return ops.exp(normal(result, mean, std))


@aten("exponential")
def exponential(result: Result, like: object, lambd: Operand = 1) -> Value:
    """It is never zero, since samplers divide by it."""
    shares = _shares(result)
    x = ops.neg(ops.elementwise("log1p", ops.neg(ops.maximum(shares, 2.0**-54))))
    return ops.div(x, as_value(lambd, x.dtype))


@aten("randint.low")
def randint_between(result: Result, low: Index, high: Index, size: object) -> Value:
    ops.require(low + 1, "le", high, "there is no integer from ", low, " below ", high)
    width = ops.cast(ops.sub(ops.scalar(high), ops.scalar(low)), DType.u64)
    offsets = ops.elementwise("rem", random.bits(_seed(result), result.shape), width)
    return ops.add(ops.cast(offsets, DType.i64), low)


@aten("randint.default")
def randint(result: Result, high: Index, size: object) -> Value:
    return randint_between(result, 0, high, size)


@aten("randint_like.default", "randint_like.low_dtype")
def randint_like(result: Result, like: Value, *ends: Index) -> Value:
    return randint_between(result, ends[0] if ends[1:] else 0, ends[-1], like)


@aten("randperm")
def permutation(result: Result, count: Index) -> Value:
    keys = random.bits(_seed(result), result.shape)
    return ops.top_k(keys, result.shape[0], 0, largest=False)[1]


@aten("bernoulli.p", "bernoulli.Tensor")
def bernoulli(result: Result, like: Value, p: Operand) -> Value:
    shares = _shares(result)
    return ops.less(shares, as_value(p, shares.dtype))


@aten("native_dropout")
def dropout(result: Result, x: Value, p: Operand, train: bool | None) -> list[Value]:
    if train is False:
        return [x, ops.full(x.shape, True, DType.bool_)]
    share = ops.sub(1, as_value(p, DType.f64))
    keeps, x = bernoulli(result, x, share), ops.cast(x, result.wide)
    scale = ops.cast(ops.where(ops.equal(share, 0), 0, ops.div(1, share)), x.dtype)
    return [ops.mul(ops.mul(x, ops.cast(keeps, x.dtype)), scale), keeps]


@aten("multinomial")
def multinomial(result: Result, weights: Value, count: Index, replacement: bool = False) -> Value:
    weights = ops.cast(weights, DType.f64)
    is_valid = ops.both(ops.less_equal(0, weights), ops.less(weights, math.inf))
    is_valid = ops.both(is_valid, ops.less(0, ops.reduce(weights, "add", [-1])))
    require_all(is_valid, "the weights must be finite, not negative, and not all zero")
    if replacement:
        ends = ops.scan(ops.flatten(weights, -1), "add", 1)
        shares = random.uniform(_seed(result), (ends.shape[0], count), DType.f64)
        points = ops.mul(shares, ops.reduce(ends, "max", [1]))
        return ops.reshape(bisect(ends, points, right=True), result.shape)
    # Each category has a clock that rings at its own rate, and the first to ring are drawn.
    waits = exponential(Result(DType.f64, weights.shape, seed=result.seed), weights)
    return ops.top_k(ops.div(weights, waits), count, -1, largest=True)[1]
