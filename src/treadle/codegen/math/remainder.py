"""Remainders of floats, which are exact for any quotient, and the whole quotients beside them."""

from __future__ import annotations

import math

from treadle.codegen.math.number import Context, Number, where
from treadle.ir.dtypes import DType

#: A quotient of this many bits, times an f32, is exact in f64.
_QUOTIENT_BITS = 28
#: The exponents of two f32s differ by at most this.
_F32_SPAN = 127 + 149
#: Those of two f64s differ by less than 2 ** 11. Its top 5 bits are a shift, and these are left.
_SQUARINGS = 6


def truncated(context: Context, x: Number, y: Number) -> Number:
    """C's fmod, which has the sign of x."""
    length, period = abs(x), abs(y)
    rest = (_of_f32 if x.dtype is DType.f32 else _of_f64)(length, period)
    is_defined = (length < math.inf) & (period > 0)
    return where(is_defined, where(length < period, x, rest.times_sign_of(x)), math.nan)


def floored(context: Context, x: Number, y: Number) -> Number:
    """Python's x % y, which has the sign of y."""
    rest = truncated(context, x, y)
    return abs(where(_is_opposed(rest, y), rest + y, rest)).times_sign_of(y)


def floored_quotient(context: Context, x: Number, y: Number) -> Number:
    """Python's x // y. It is not floor(x / y), since 1 / 0.1 rounds up to a whole number."""
    rest = truncated(context, x, y)
    near = (x - rest) / y
    near = where(_is_opposed(rest, y), near - 1, near)
    below = near.apply("floor")
    whole = where(near - below > 0.5, below + 1, below)
    quotient = x / y
    return where(y.equals(0), quotient, where(near.equals(0), quotient * 0, whole))


def _is_opposed(rest: Number, y: Number) -> Number:
    return rest.times_sign_of(y) < 0


def _of_f32(length: Number, period: Number) -> Number:
    """Long division in f64. A digit may be negative, so that it need only be nearly right."""
    rest, period = length.to(DType.f64), period.to(DType.f64)
    inverse = 1 / period
    for shift in reversed(range(0, _F32_SPAN, _QUOTIENT_BITS)):
        digit = (rest * (inverse * 2.0**-shift)).apply("round")
        rest = digit.fma(period * -(2.0**shift), rest)
    return abs(where(rest < 0, rest + period, rest)).to(DType.f32)


def _of_f64(length: Number, period: Number) -> Number:
    """With both as whole numbers times powers of two, this is a modular power of two."""
    (digits, exponent), (modulus, unit) = _as_whole(length), _as_whole(period)
    inverse = 1 / modulus.to(DType.f64)

    def reduced(wrapped: Number, estimate: Number) -> Number:
        """What is left is small, so it does not matter that the terms have wrapped around."""
        return wrapped - (estimate * inverse).apply("round").to(DType.i64) * modulus

    def residue(number: Number) -> Number:
        return reduced(number, number.to(DType.f64))

    def product(a: Number, b: Number) -> Number:
        return residue(reduced(a * b, a.to(DType.f64) * b.to(DType.f64)))

    gap = exponent - unit
    power = residue(gap.like(1).apply("shl", gap >> _SQUARINGS))
    for bit in reversed(range(_SQUARINGS)):
        power = product(power, power.apply("shl", gap >> bit & 1))
    rest = product(digits, power)
    rest = where(rest < 0, rest + modulus, rest)
    # In two steps, because the unit in the last place may be subnormal.
    return rest.to(DType.f64) * 2.0**-52 * (unit << 52).as_float()


def _as_whole(x: Number) -> tuple[Number, Number]:
    """The significand of a positive f64, and the biased exponent of its leading place."""
    bits = x.bits().to(DType.i64)
    exponent = (bits >> 52).at_least(1)
    return bits - (exponent - 1 << 52), exponent
