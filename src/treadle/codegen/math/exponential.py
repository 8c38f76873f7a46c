"""The exponential and the functions made from it.

All split the argument into a whole number of doublings, which goes into the exponent's bits, and
a small rest for a polynomial. That polynomial carries a NaN through.
"""

from __future__ import annotations

import math
from fractions import Fraction

from treadle.codegen.math import polynomials
from treadle.codegen.math.number import Context, Number, where
from treadle.ir import expr as ex
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Const, Intrinsic, Type
from treadle.ir.operations import EXP_FLUSH_LIMIT

LOG2_E = 1 / math.log(2)

#: Beyond these, exp is 0 and infinity.
LIMITS = {DType.f32: (-104.0, 89.0), DType.f64: (-746.0, 710.0)}
#: Below this, exp vanishes beside 1.
_NEGLIGIBLE = -40.0

_LN2 = sum(Fraction(1, k << k) for k in range(1, 128))


def ln2_parts(x: Number) -> tuple[float, float]:
    """log(2) as a sum whose first part times any exponent is exact."""
    scale = 1 << (15 if x.dtype is DType.f32 else 40)
    high = Fraction(round(_LN2 * scale), scale)
    return float(high), float(_LN2 - high)


def exp(context: Context, x: Number) -> Number:
    low, high = LIMITS[x.dtype]
    return exp_within_limits(context, x.at_least(low).at_most(high))


def exp_within_limits(context: Context, x: Number, correction: Number | None = None) -> Number:
    """exp(x + correction), where the correction holds digits that do not fit in `x`."""
    biased, whole, rest = _reduce(x, 2 * x.exponent_bias, correction)
    result = rest.polynomial((1, 1, *context.choose(polynomials.EXP, x)))
    if context.fills_avx512(x):
        return _scalef(result, whole)
    # In two steps, since 2 ** whole may be out of range when the result is not.
    half = biased >> 1
    return result * _power_of_two(half) * _power_of_two(biased - half)


def exp_flush(context: Context, x: Number) -> Number:
    if context.must_be_tight(x):
        result = exp_within_limits(context, x.at_least(EXP_FLUSH_LIMIT))
    else:
        result = exp2(context, x, LOG2_E)
    return where(x < EXP_FLUSH_LIMIT, 0, result)


def exp2(context: Context, x: Number, scale: float = 1) -> Number:
    """2 ** (x * scale) in the fewest instructions. A result that is not normal is unspecified."""
    scaled = x if scale == 1 else x * scale
    if context.fills_avx512(x):
        # The first instruction gives what is above the floor, and the last scales by the floor.
        fraction = _avx512("reduce", scaled, Number(Const(Type(DType.i32), 0b1001)))
        power = fraction.polynomial((1, *context.choose(polynomials.EXP2_FLOOR, x)))
        return _scalef(power, scaled)
    # The polynomial is doubled and the power of two halved, so their product is never subnormal.
    shifter = _shifter(x, x.exponent_bias - 1)
    shifted = x + shifter if scale == 1 else x.fma(scale, shifter)
    fraction = x + (shifter - shifted) if scale == 1 else x.fma(scale, shifter - shifted)
    doubled = [2 * each for each in (1, *context.choose(polynomials.EXP2_NEAREST, x))]
    return fraction.polynomial(doubled) * _power_of_two(shifted.bits())


def expm1(context: Context, x: Number) -> Number:
    # Halved, so that the power of two is finite whenever the result is.
    half = _scaled_expm1(context, x.at_least(_NEGLIGIBLE).at_most(LIMITS[x.dtype][1]), -1)
    return where(abs(x) < 2.0**-60, x, half + half)


def tanh(context: Context, x: Number) -> Number:
    grown = _scaled_expm1(context, (abs(x) * 2).at_most(-_NEGLIGIBLE), 0)
    return (grown / (grown + 2)).times_sign_of(x)


def sigmoid(context: Context, x: Number) -> Number:
    negated = (-x).at_least(_NEGLIGIBLE).at_most(LIMITS[x.dtype][1])
    return 1 / (exp_within_limits(context, negated) + 1)


def _scaled_expm1(context: Context, x: Number, exponent: int) -> Number:
    """(exp(x) - 1) * 2 ** exponent."""
    biased, _, rest = _reduce(x, x.exponent_bias + exponent)
    small = (rest * rest.polynomial(context.choose(polynomials.EXP, x))).fma(rest, rest)
    power = _power_of_two(biased)
    return power.fma(small, power - 2.0**exponent)


def _shifter(x: Number, bias: int) -> float:
    """Added to a number, this rounds it to a whole one, which plus `bias` is in the last bits."""
    return 1.5 * 2.0**x.fraction_bits + bias


def _reduce(x: Number, bias: int, correction: Number | None = None) -> tuple[Number, ...]:
    """x = whole * log(2) + rest. Gives bits that end in `whole + bias`, `whole`, and `rest`."""
    shifter = _shifter(x, bias)
    shifted = (x + correction if correction else x).fma(LOG2_E, shifter)
    whole = shifted - shifter
    high, low = ln2_parts(x)
    rest = whole.fma(-high, x)
    rest = rest + whole.fma(-low, correction) if correction else whole.fma(-low, rest)
    return shifted.bits(), whole, rest


def _power_of_two(biased: Number) -> Number:
    return (biased << biased.fraction_bits).as_float()


def _scalef(x: Number, exponent: Number) -> Number:
    return _avx512("scalef", x, exponent)


def _avx512(name: str, x: Number, second: Number) -> Number:
    if x.lanes > 16:
        lanes = tuple(range(x.lanes))
        low, high = (
            _avx512(name, x.only(half), second.only(half) if second.lanes > 1 else second).expr
            for half in (lanes[: x.lanes // 2], lanes[x.lanes // 2 :])
        )
        return Number(ex.shuffle(low, high, lanes))
    all_lanes, current_rounding = Const(Type(DType.i16), -1), Const(Type(DType.i32), 4)
    operands = x.expr, second.expr, x.like(0).expr, all_lanes, current_rounding
    return Number(Intrinsic(x.expr.type, f"llvm.x86.avx512.mask.{name}.ps.512", operands))
