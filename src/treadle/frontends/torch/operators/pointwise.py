"""Elementwise operators, with PyTorch's promotion of types."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from treadle.frontends.torch.registry import Result, as_value, aten, promoted, require_all
from treadle.graph import ops
from treadle.graph.bounds import bounds_of
from treadle.graph.builder import current
from treadle.graph.formulas import activations, arithmetic
from treadle.graph.nodes import Value
from treadle.graph.ops import Operand
from treadle.ir.dtypes import DType
from treadle.ir.index import product


def _primitive(name: str) -> Callable[..., Value]:
    return functools.partial(ops.elementwise, name)


def _rounding(name: str) -> Callable[[Value], Value]:
    return lambda x: ops.elementwise(name, x) if x.dtype.is_float else x


def _skipping_nan(name: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: ops.elementwise(
        name, ops.where(ops.is_nan(a), b, a), ops.where(ops.is_nan(b), a, b)
    )


def hypot(a: Value, b: Value) -> Value:
    """No square overflows, and an infinity wins over NaN."""
    a, b = ops.absolute(a), ops.absolute(b)
    long = ops.maximum(a, b)
    ratio = ops.where(ops.equal(long, 0), 0, ops.div(ops.minimum(a, b), long))
    length = ops.mul(long, ops.sqrt(ops.add(ops.square(ratio), 1)))
    return ops.where(ops.either(arithmetic.is_inf(a), arithmetic.is_inf(b)), math.inf, length)


_SAME_NAME = "abs", "cos", "erf", "exp", "expm1", "log", "log1p", "neg", "sigmoid", "sin", "sqrt"
#: Their operands are converted to the result's type.
_PROMOTING: dict[str, Callable[..., Value]] = {
    **{name: _primitive(name) for name in (*_SAME_NAME, "tanh")},
    **{f"{name}.default": _rounding(name) for name in ("ceil", "floor", "round", "trunc")},
    **{
        f"{kind}_{name}": _primitive(name)
        for kind in ("bitwise", "logical")
        for name in ("and", "not", "or", "xor")
    },
    **{
        name: getattr(arithmetic, name)
        for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "sinh", "tan")
    },
    "_neg_view": ops.neg,
    "angle": lambda x: ops.where(
        ops.is_nan(x), x, ops.mul(ops.cast(ops.less(x, 0), x.dtype), math.pi)
    ),
    "exp2": lambda x: ops.elementwise("pow", 2, x),
    "fma": lambda a, b, c: ops.add(ops.mul(a, b), c),
    "fmax": _skipping_nan("max"),
    "fmin": _skipping_nan("min"),
    "hypot": hypot,
    "log10": lambda x: ops.mul(ops.log(x), 1 / math.log(10)),
    "log2": lambda x: ops.mul(ops.log(x), 1 / math.log(2)),
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "mul": lambda a, b: ops.both(a, b) if a.dtype is DType.bool_ else ops.mul(a, b),
    "pow": arithmetic.power,
    "reciprocal": lambda x: ops.div(1, x),
    "relu": lambda x: ops.maximum(x, 0),
    "rsqrt": lambda x: ops.div(1, ops.sqrt(x)),
    "sign": lambda x: ops.sub(*(ops.cast(ops.less(*p), x.dtype) for p in ((0, x), (x, 0)))),
    "silu": activations.swish,
}
_COMPARISONS: dict[str, Callable[..., Value]] = {
    **{name: _primitive(name) for name in ("eq", "le", "lt", "ne")},
    "ge": lambda a, b: ops.less_equal(b, a),
    "gt": lambda a, b: ops.less(b, a),
    "isinf": lambda x: arithmetic.is_inf(x) if x.dtype.is_float else ops.is_nan(x),
    "isnan": ops.is_nan,
}


def _promoting(function: Callable[..., Value], result: Result, *operands: Operand) -> Value:
    return function(*(as_value(each, result.wide) for each in operands))


def _comparing(function: Callable[..., Value], result: Result, *operands: Operand) -> Value:
    dtype = promoted(operands[0], operands[-1])
    return function(*(as_value(each, dtype) for each in operands))


for _apply, _table in ((_promoting, _PROMOTING), (_comparing, _COMPARISONS)):
    for _name, _function in _table.items():
        aten(_name)(functools.partial(_apply, _function))


def _scaled(operand: Operand, factor: Operand, dtype: DType) -> Value:
    x = as_value(operand, dtype)
    return x if factor == 1 else ops.mul(x, as_value(factor, dtype))


@aten("add")
def add(result: Result, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    combine = ops.either if result.dtype is DType.bool_ else ops.add
    return combine(as_value(a, result.wide), _scaled(b, alpha, result.wide))


@aten("sub")
def sub(result: Result, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return ops.sub(as_value(a, result.wide), _scaled(b, alpha, result.wide))


def _divisor(result: Result, operand: Operand, dtype: DType) -> Value:
    """PyTorch raises if an integer is divided by zero."""
    b = as_value(operand, dtype)
    bounds, proves = bounds_of(b), current().proves
    if dtype.is_integer and not (bounds and (proves(1, bounds[0]) or proves(bounds[1], -1))):
        is_empty = ops.equal(ops.scalar(product(result.shape), DType.i64), 0)
        require_all(ops.either(ops.cast(b, DType.bool_), is_empty), "integer division by zero")
    return b


@aten("div", "true_divide")
def div(result: Result, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    a, b = as_value(a, result.wide), _divisor(result, b, result.wide)
    if rounding_mode == "floor":
        return ops.elementwise("floordiv", a, b)
    quotient = ops.div(a, b)
    if rounding_mode and result.dtype.is_float:
        return ops.elementwise("trunc", ops.cast(quotient, result.dtype))
    return quotient


@aten("floor_divide")
def floor_divide(result: Result, a: Operand, b: Operand) -> Value:
    return div(result, a, b, "floor")


@aten("fmod")
def fmod(result: Result, a: Operand, b: Operand) -> Value:
    """Unlike in other arithmetic, a number is first rounded to f16 or bf16."""
    return ops.elementwise("rem", as_value(a, result.dtype), _divisor(result, b, result.dtype))


@aten("remainder")
def remainder(result: Result, a: Operand, b: Operand) -> Value:
    a, b = as_value(a, result.dtype), _divisor(result, b, result.dtype)
    if result.dtype.is_integer:
        return ops.elementwise("mod", a, b)
    # Not `mod`, because here a zero keeps the sign of the dividend.
    rest = ops.elementwise("rem", a, b)
    is_opposed = ops.less(ops.where(ops.less(b, 0), ops.neg(rest), rest), 0)
    return ops.where(is_opposed, ops.add(rest, b), rest)


@aten("round.decimals")
def round_(result: Result, x: Value, decimals: int) -> Value:
    x, scale = ops.cast(x, result.wide), 10.0 ** abs(decimals)
    there, back = (ops.mul, ops.div) if decimals >= 0 else (ops.div, ops.mul)
    return back(ops.elementwise("round", there(x, scale)), scale)


@aten("where.self")
def where(result: Result, condition: Value, a: Operand, b: Operand) -> Value:
    condition = ops.cast(condition, DType.bool_)
    return ops.where(condition, as_value(a, result.dtype), as_value(b, result.dtype))


@aten("clamp")
def clamp(
    result: Result, x: Value, min: Operand | None = None, max: Operand | None = None
) -> Value:
    x = ops.cast(x, result.dtype)
    x = x if min is None else ops.maximum(x, as_value(min, result.dtype))
    return x if max is None else ops.minimum(x, as_value(max, result.dtype))


@aten("hardtanh")
def hardtanh(result: Result, x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    return clamp(result, x, min_val, max_val)


@aten("gelu")
def gelu(result: Result, x: Value, approximate: str = "none") -> Value:
    return activations.gelu(x, approximate=approximate)


@aten("leaky_relu")
def leaky_relu(result: Result, x: Value, negative_slope: float = 0.01) -> Value:
    return activations.leaky_relu(ops.cast(x, result.wide), alpha=negative_slope)


@aten("elu")
def elu(
    result: Result, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1
) -> Value:
    x = ops.cast(x, result.wide)
    below = ops.mul(ops.elementwise("expm1", ops.mul(x, input_scale)), alpha)
    return ops.mul(ops.where(ops.less(0, x), x, below), scale)
