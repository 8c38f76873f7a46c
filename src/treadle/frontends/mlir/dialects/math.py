"""The math dialect. What loop IR has no operation for is composed in f64, and rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

from treadle.frontends.mlir.scalars import is_nan, signed, unsigned, with_sign_of, wrapped
from treadle.frontends.mlir.syntax import Operation
from treadle.frontends.mlir.translator import Translator, translates
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.expr import Operand, add, mul, select, sub
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.loops.outlining import bits

_abs, _div, _sqrt, _lt, _eq = (partial(ex.apply, x) for x in ("abs", "div", "sqrt", "lt", "eq"))
_exp, _log, _log1p = (partial(ex.apply, x) for x in ("exp", "log", "log1p"))

#: Beyond this, 1 is lost beside a square.
_HUGE = 2.0**28
_SMALLEST_NORMAL = {DType.f16: 2.0**-14, DType.f64: 2.0**-1022}


def _choose(condition: Expr, then: Operand, otherwise: Expr) -> Expr:
    return select(condition, ex.as_expr(then, otherwise.type.dtype), otherwise)


def _round(x: Expr) -> Expr:
    """Halves go away from zero."""
    whole = ex.apply("trunc", _abs(x))
    return with_sign_of(select(ex.apply("le", 0.5, sub(_abs(x), whole)), add(whole, 1), whole), x)


def _angle(y: Expr, x: Expr) -> Expr:
    """atan2. The tangent's angle is halved until a short series is exact."""
    is_steep = _lt(_abs(x), _abs(y))
    tangent = _div(ex.apply("min", _abs(x), _abs(y)), ex.apply("max", _abs(x), _abs(y)))
    tangent = _choose(_eq(y, 0), mul(y, y), _choose(_eq(_abs(x), _abs(y)), 1, tangent))
    for _ in range(3):
        tangent = _div(tangent, add(1, _sqrt(ex.fma(tangent, tangent, 1))))
    square, series = mul(tangent, tangent), ex.as_expr(0, DType.f64)
    for n in reversed(range(9)):
        series = ex.fma(series, square, 8 * (-1) ** n / (2 * n + 1))
    angle = mul(series, tangent)
    angle = select(is_steep, sub(math.pi / 2, angle), angle)
    angle = select(_lt(ex.reinterpret(x, ir.I64), 0), sub(math.pi, angle), angle)
    return select(is_nan(x), x, with_sign_of(angle, y))


def _cosine_for(x: Expr) -> Expr:
    return _sqrt(mul(sub(1, x), add(1, x)))


def _half_exp(x: Expr) -> Expr:
    """Without overflow on the way."""
    root = _exp(mul(x, 0.5))
    return mul(mul(root, 0.5), root)


def _sinh(x: Expr) -> Expr:
    less_one = ex.apply("expm1", _abs(x))
    small = mul(add(less_one, _div(less_one, add(less_one, 1))), 0.5)
    return with_sign_of(select(_lt(_abs(x), 22), small, _half_exp(_abs(x))), x)


def _asinh(x: Expr) -> Expr:
    a, square = _abs(x), mul(x, x)
    small = _log1p(add(a, _div(square, add(1, _sqrt(add(1, square))))))
    return with_sign_of(select(_lt(a, _HUGE), small, add(_log(a), math.log(2))), x)


def _acosh(x: Expr) -> Expr:
    above = sub(x, 1)
    small = _log1p(add(above, mul(_sqrt(above), _sqrt(add(x, 1)))))
    return select(_lt(x, _HUGE), small, add(_log(x), math.log(2)))


def _cbrt(x: Expr) -> Expr:
    a = _abs(x)
    guess = ex.apply("pow", a, 1 / 3)
    better = add(guess, mul(sub(_div(a, mul(guess, guess)), guess), 1 / 3))
    return with_sign_of(select(is_nan(better), guess, better), x)


def _erfc(x: Expr) -> Expr:
    """GELU keeps the precision of the tail, where 1 - erf has none."""
    t = mul(ex.apply("min", x, 30), -math.sqrt(2))
    return select(_lt(0.5, x), _div(mul(ex.apply("gelu", t), 2), t), sub(1, ex.apply("erf", x)))


def _is_normal(x: Expr) -> Expr:
    smallest = _SMALLEST_NORMAL.get(x.type.dtype, 2.0**-126)
    return ex.apply("and", ex.apply("le", smallest, _abs(x)), _lt(_abs(x), math.inf))


def _count_ones(x: Expr) -> Expr:
    word = ex.convert(unsigned(x), DType.u64)
    for shift, mask in ((1, 0x5555555555555555), (2, 0x3333333333333333), (4, 0x0F0F0F0F0F0F0F0F)):
        word = add(ex.apply("and", word, mask), ex.apply("and", ex.apply("shr", word, shift), mask))
    return wrapped(ex.apply("shr", mul(word, 0x0101010101010101), 56), x.type.dtype)


def _leading_zeros(x: Expr) -> Expr:
    shifts = [1 << n for n in range(6) if 1 << n < 8 * x.type.dtype.size]
    smeared = reduce(lambda v, n: ex.apply("or", v, ex.apply("shr", v, n)), shifts, unsigned(x))
    return _count_ones(ex.apply("not", wrapped(smeared, x.type.dtype)))


def _trailing_zeros(x: Expr) -> Expr:
    return _count_ones(ex.apply("and", ex.apply("not", x), wrapped(sub(bits(x), 1), x.type.dtype)))


_SAME_NAME = "ceil floor trunc sqrt exp expm1 log log1p sin cos tanh erf fma"
_DIRECT: dict[str, Callable[..., Expr]] = {
    **{name: partial(ex.apply, name) for name in _SAME_NAME.split()},
    "absf": _abs,
    "absi": lambda x: _abs(signed(x)),
    "powf": partial(ex.apply, "pow"),
    "roundeven": partial(ex.apply, "round"),
    "round": _round,
    "rsqrt": lambda x: _div(1, _sqrt(x)),
    "exp2": partial(ex.apply, "pow", 2),
    "copysign": with_sign_of,
    "clampf": lambda x, low, high: ex.apply("max", ex.apply("min", x, high), low),
    "isnan": is_nan,
    "isinf": lambda x: _eq(_abs(x), math.inf),
    "isfinite": lambda x: _lt(_abs(x), math.inf),
    "isnormal": _is_normal,
    "ctpop": _count_ones,
    "ctlz": _leading_zeros,
    "cttz": _trailing_zeros,
}
_COMPOSED: dict[str, Callable[..., Expr]] = {
    "log2": lambda x: _div(_log(x), math.log(2)),
    "log10": lambda x: _div(_log(x), math.log(10)),
    "tan": lambda x: _div(ex.apply("sin", x), ex.apply("cos", x)),
    "atan2": _angle,
    "atan": lambda x: _angle(x, ex.as_expr(1, DType.f64)),
    "asin": lambda x: _angle(x, _cosine_for(x)),
    "acos": lambda x: _angle(_cosine_for(x), x),
    "sinh": _sinh,
    "cosh": lambda x: add(_half_exp(x), _half_exp(ex.apply("neg", x))),
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: mul(sub(_log1p(x), _log1p(ex.apply("neg", x))), 0.5),
    "cbrt": _cbrt,
    "erfc": _erfc,
    "fpowi": partial(ex.apply, "pow"),
}


@translates(*(f"math.{name}" for name in _DIRECT))
def _direct(t: Translator, op: Operation, *operands: Index | Expr) -> Expr:
    return _DIRECT[op.name.removeprefix("math.")](*map(ex.as_expr, operands))


@translates(*(f"math.{name}" for name in _COMPOSED))
def _composed(t: Translator, op: Operation, *operands: Expr) -> Expr:
    wide = [ex.convert(signed(ex.as_expr(each)), DType.f64) for each in operands]
    return ex.convert(_COMPOSED[op.name.removeprefix("math.")](*wide), operands[0].type.dtype)


@translates("math.sincos")
def _sincos(t: Translator, op: Operation, x: Expr) -> list[Expr]:
    return [ex.apply("sin", x), ex.apply("cos", x)]


@translates("math.ipowi")
def _integer_power(t: Translator, op: Operation, left: Index | Expr, right: Index | Expr) -> Expr:
    b, base, exponent = t.b, signed(ex.as_expr(left)), signed(ex.as_expr(right))
    power, factor = b.variable(ex.as_expr(1, base.type.dtype)), b.variable(base)
    rest = b.variable(unsigned(_abs(exponent)))
    with b.while_(ex.apply("ne", rest, 0)):
        b.assign(power, select(wrapped(rest, DType.bool_), mul(power, factor), power))
        b.assign(factor, mul(factor, factor))
        b.assign(rest, ex.apply("shr", rest, 1))
    return _choose(ex.apply("and", _lt(exponent, 0), ex.apply("ne", _abs(base), 1)), 0, power)
