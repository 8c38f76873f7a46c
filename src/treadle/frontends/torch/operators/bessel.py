"""Bessel functions of orders 0 and 1, in f64: a power series near zero, and Hankel's beyond.

The series are those of the NIST Digital Library of Mathematical Functions, sections 10.8, 10.17,
10.31 and 10.40. Where the two meet, all but I have only eight digits, so they refuse f64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.torch.operators.special import polynomial
from treadle.frontends.torch.registry import Result, aten
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType

#: Where Hankel's series takes over, and how many of its terms then shrink. A power series has
#: twice as many.
_FAR, _TERMS = 9, 18
#: I's power series loses nothing to cancellation, so it goes further.
_FAR_FOR_I = 18


def _power_series(order: int, x: Value, sign: int, weight: Callable[[int], float]) -> Value:
    """With weights of 1, it is I for a positive sign and J for a negative."""
    half = ops.mul(x, 0.5)
    terms = [
        sign**k * weight(k) / (math.factorial(k) * math.factorial(k + order))
        for k in range(2 * _TERMS)
    ]
    total = polynomial(ops.square(half), terms)
    return ops.mul(total, half) if order else total


def _logarithmic_series(order: int, x: Value, sign: int) -> Value:
    """What Y and K have in common."""

    def weight(k: int) -> float:
        return sum(1 / j for n in (k, k + order) for j in range(1, n + 1)) / 2 - np.euler_gamma

    plain = _power_series(order, x, sign, lambda k: 1)
    y = ops.sub(ops.mul(ops.log(ops.mul(x, 0.5)), plain), _power_series(order, x, sign, weight))
    y = ops.add(y, ops.div(sign, x)) if order else y
    return ops.where(ops.equal(x, 0), sign * math.inf if order else -math.inf, y)


def _hankel(order: int) -> list[float]:
    terms = [1.0]
    for k in range(1, _TERMS):
        terms.append(terms[-1] * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k))
    return terms


def _wave(order: int, x: Value, lag: float) -> Value:
    """J, or with a lag of a quarter turn, Y."""
    phase = ops.sub(x, (2 * order + 1) * math.pi / 4 + lag)
    even, odd = (polynomial(ops.div(-1, ops.square(x)), _hankel(order)[n::2]) for n in (0, 1))
    cosine, sine = (ops.elementwise(name, phase) for name in ("cos", "sin"))
    y = ops.sub(ops.mul(even, cosine), ops.mul(ops.div(odd, x), sine))
    return ops.mul(y, ops.sqrt(ops.div(2 / math.pi, x)))


def _with_parity(order: int, x: Value, y: Value) -> Value:
    return ops.where(ops.less(x, 0), ops.neg(y), y) if order else y


def _j(order: int, x: Value) -> Value:
    size = ops.absolute(x)
    near = _power_series(order, size, -1, lambda k: 1)
    return _with_parity(order, x, ops.where(ops.less(size, _FAR), near, _wave(order, size, 0)))


def _y(order: int, x: Value) -> Value:
    near = ops.mul(_logarithmic_series(order, x, -1), 2 / math.pi)
    return ops.where(ops.less(x, _FAR), near, _wave(order, x, math.pi / 2))


def _i(order: int, x: Value, *, is_scaled: bool = False) -> Value:
    size = ops.absolute(x)
    near = _power_series(order, size, 1, lambda k: 1)
    far = polynomial(ops.div(-1, size), _hankel(order))
    far = ops.div(far, ops.sqrt(ops.mul(size, 2 * math.pi)))
    if is_scaled:
        near = ops.mul(near, ops.exp(ops.neg(size)))
    else:
        far = ops.mul(far, ops.exp(size))
    return _with_parity(order, x, ops.where(ops.less(size, _FAR_FOR_I), near, far))


def _k(order: int, x: Value, *, is_scaled: bool = False) -> Value:
    near = ops.mul(_logarithmic_series(order, x, 1), 1 if order else -1)
    far = ops.mul(polynomial(ops.div(1, x), _hankel(order)), ops.sqrt(ops.div(math.pi / 2, x)))
    if is_scaled:
        near = ops.mul(near, ops.exp(x))
    else:
        far = ops.mul(far, ops.exp(ops.neg(x)))
    return ops.where(ops.less(x, _FAR), near, far)


def _precise(
    function: Callable[[int, Value], Value], order: int, result: Result, x: Value
) -> Value:
    return function(order, ops.cast(x, DType.f64))


def _rough(function: Callable[[int, Value], Value], order: int, result: Result, x: Value) -> Value:
    if result.dtype is DType.f64:
        raise ModelError("f64 is not supported")
    return _precise(function, order, result, x)


for _n in (0, 1):
    _names = "special_i1" if _n else "i0", f"special_modified_bessel_i{_n}"
    aten(*_names)(functools.partial(_precise, _i, _n))
    aten(f"special_i{_n}e")(functools.partial(_precise, functools.partial(_i, is_scaled=True), _n))
    aten(f"special_bessel_j{_n}")(functools.partial(_rough, _j, _n))
    aten(f"special_bessel_y{_n}")(functools.partial(_rough, _y, _n))
    aten(f"special_modified_bessel_k{_n}")(functools.partial(_rough, _k, _n))
    aten(f"special_scaled_modified_bessel_k{_n}")(
        functools.partial(_rough, functools.partial(_k, is_scaled=True), _n)
    )


@aten("special_spherical_bessel_j0")
def spherical(result: Result, x: Value) -> Value:
    x = ops.cast(x, result.wide)
    y = ops.where(ops.equal(x, 0), 1, ops.div(ops.elementwise("sin", x), x))
    return ops.where(ops.equal(ops.absolute(x), math.inf), 0, y)
