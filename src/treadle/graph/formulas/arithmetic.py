"""Powers, and the trigonometric and hyperbolic functions that the loop IR lacks."""

import functools
import math

from treadle.graph import match, ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.operations import FLOATS, NUMBERS

#: Of x^3, x^5 and so on. With x itself they give atan(x) on [0, 1], within a factor of 1 ± 2e-8.
_ARCTANGENT = (
    *(-0.3333315274, 0.1999377281, -0.1421105506, 0.1066600353),
    *(-0.07552211644, 0.04321182648, -0.01636790503, 0.002920686038),
)


def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    ops.common_dtype([x], FLOATS, "IsInf")
    found = ops.full(x.shape, False, DType.bool_)
    if detect_negative:
        found = ops.either(found, ops.equal(x, -math.inf))
    return ops.either(found, ops.equal(x, math.inf)) if detect_positive else found


def power(x: Value, exponent: Value) -> Value:
    ops.common_dtype([x], NUMBERS, "Pow")
    ops.common_dtype([exponent], NUMBERS, "Pow")
    if (count := match.uniform(exponent)) in (1, 2, 3):
        x = ops.broadcast_to(x, ops.broadcast_shapes(x.shape, exponent.shape))
        return functools.reduce(ops.mul, [x] * int(count))
    if x.dtype.is_integer and exponent.dtype.is_integer:
        return _integer_power(x, ops.cast(exponent, DType.i64))
    dtype = x.dtype if x.dtype.is_float and exponent.dtype is not DType.f64 else DType.f64
    return ops.cast(ops.elementwise("pow", ops.cast(x, dtype), ops.cast(exponent, dtype)), x.dtype)


def _integer_power(x: Value, exponent: Value) -> Value:
    """By repeated squaring, because a float cannot hold every i64.

    Six bits of the exponent are enough: a higher power overflows unless x is -1, 0 or 1.
    """
    result, factor = ops.scalar(1, x.dtype), x
    for bit in range(6):
        unset = ops.equal(ops.elementwise("and", exponent, 1 << bit), 0)
        result, factor = ops.where(unset, result, ops.mul(result, factor)), ops.square(factor)
    beyond = ops.either(ops.less(exponent, 0), ops.less(63, exponent))
    return ops.where(ops.both(beyond, ops.elementwise("ne", ops.absolute(x), 1)), 0, result)


def tan(x: Value) -> Value:
    return ops.div(ops.elementwise("sin", x), ops.elementwise("cos", x))


def _angle(sine: Value, cosine: Value) -> Value:
    """The angle in [0, pi/2] whose sine and cosine are in this ratio. Neither is negative."""
    ratio = ops.div(ops.minimum(sine, cosine), ops.maximum(sine, cosine))
    square, tail = ops.square(ratio), ops.scalar(_ARCTANGENT[-1], ratio.dtype)
    for coefficient in reversed(_ARCTANGENT[:-1]):
        tail = ops.add(ops.mul(tail, square), coefficient)
    angle = ops.add(ops.mul(ops.mul(tail, square), ratio), ratio)
    if ratio.dtype is DType.f64:
        # This step cubes the error.
        s, c = ops.elementwise("sin", angle), ops.elementwise("cos", angle)
        step = ops.div(ops.sub(ops.mul(ratio, c), s), ops.add(c, ops.mul(ratio, s)))
        angle = ops.add(angle, step)
    return ops.where(ops.less(cosine, sine), ops.sub(math.pi / 2, angle), angle)


def _odd(x: Value, magnitude: Value) -> Value:
    return ops.where(ops.less(x, 0), ops.neg(magnitude), magnitude)


def _other_leg(x: Value) -> Value:
    return ops.sqrt(ops.mul(ops.sub(1, x), ops.add(1, x)))


def atan(x: Value) -> Value:
    return _odd(x, _angle(ops.absolute(x), ops.scalar(1, x.dtype)))


def asin(x: Value) -> Value:
    return _odd(x, _angle(ops.absolute(x), _other_leg(x)))


def acos(x: Value) -> Value:
    angle = _angle(_other_leg(x), ops.absolute(x))
    return ops.where(ops.less(x, 0), ops.sub(math.pi, angle), angle)


def _half_exp(x: Value) -> Value:
    """exp(x) / 2, which is finite for a little longer than exp(x)."""
    root = ops.exp(ops.mul(x, 0.5))
    return ops.mul(ops.mul(root, 0.5), root)


def sinh(x: Value) -> Value:
    size = ops.absolute(x)
    return _odd(x, ops.mul(_half_exp(size), ops.neg(ops.elementwise("expm1", ops.mul(size, -2)))))


def cosh(x: Value) -> Value:
    half = _half_exp(ops.absolute(x))
    return ops.add(half, ops.div(0.25, half))


def _log1p_or_log_twice(small: Value, x: Value) -> Value:
    """log(1 + small), which is log(2x) to the last bit well before x * x overflows."""
    return ops.where(
        ops.less(1e9, x), ops.add(ops.log(x), math.log(2)), ops.elementwise("log1p", small)
    )


def asinh(x: Value) -> Value:
    size, square = ops.absolute(x), ops.square(x)
    excess = ops.div(square, ops.add(ops.sqrt(ops.add(square, 1)), 1))
    return _odd(x, _log1p_or_log_twice(ops.add(size, excess), size))


def acosh(x: Value) -> Value:
    less_one = ops.sub(x, 1)
    root = ops.mul(ops.sqrt(less_one), ops.sqrt(ops.add(x, 1)))
    return _log1p_or_log_twice(ops.add(less_one, root), x)


def atanh(x: Value) -> Value:
    up, down = ops.elementwise("log1p", x), ops.elementwise("log1p", ops.neg(x))
    return ops.mul(ops.sub(up, down), 0.5)
