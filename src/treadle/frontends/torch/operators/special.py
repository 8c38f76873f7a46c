"""The error and gamma functions of `torch.special`, and its orthogonal polynomials.

The functions are computed in f64 from their series, which leaves an f32 result correct to its last
bit or two, and an f64 result to about twelve digits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from treadle.frontends.torch.registry import Result, as_value, aten, require_all
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.graph.ops import Operand
from treadle.ir.dtypes import DType

#: B2, B4, ...
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510
#: From here on, the series in those numbers reach f64's precision.
_LARGE = 10
#: From here on, 1 - erf(x) loses more than a continued fraction of this many levels.
_TAIL, _LEVELS = 2.5, 20
_ROOT_PI = math.sqrt(math.pi)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant is first."""
    total = ops.scalar(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = ops.add(ops.mul(total, x), coefficient)
    return total


def _tail(x: Value) -> Value:
    """erfcx(x) for a large x, by the even part of Laplace's continued fraction."""
    twice_square, rest = ops.mul(ops.square(x), 2), ops.scalar(0, x.dtype)
    for level in range(_LEVELS, 0, -1):
        below = ops.sub(ops.add(twice_square, 4 * level + 1), rest)
        rest = ops.div(2 * level * (2 * level - 1), below)
    return ops.div(1 / _ROOT_PI, ops.add(x, ops.div(ops.sub(1, rest), ops.mul(x, 2))))


def _erfc(x: Value) -> Value:
    far = ops.mul(_tail(x), ops.exp(ops.neg(ops.square(x))))
    return ops.where(ops.less(x, _TAIL), ops.sub(1, ops.elementwise("erf", x)), far)


def _erfcx(x: Value) -> Value:
    near = ops.mul(ops.sub(1, ops.elementwise("erf", x)), ops.exp(ops.square(x)))
    return ops.where(ops.less(x, _TAIL), near, _tail(x))


def _inverse_erf(y: Value, rest: Value) -> Value:
    """`rest` is 1 - |y|. Newton's steps, on log(erfc) in the tail, from Winitzki's guess."""
    size, is_tail = ops.absolute(y), ops.less(rest, 0.5)
    log_rest = ops.log(rest)
    gap = ops.neg(ops.add(log_rest, ops.elementwise("log1p", size)))
    middle = ops.sub(2 / (math.pi * 0.147), ops.mul(gap, 0.5))
    root = ops.sqrt(ops.add(ops.square(middle), ops.div(gap, 0.147)))
    x = ops.where(is_tail, ops.sqrt(ops.sub(root, middle)), ops.mul(size, _ROOT_PI / 2))
    for _ in range(4):
        scaled, square = _erfcx(x), ops.square(x)
        far = ops.mul(ops.sub(ops.sub(ops.log(scaled), square), log_rest), scaled)
        near = ops.mul(ops.sub(size, ops.elementwise("erf", x)), ops.exp(square))
        x = ops.add(x, ops.mul(ops.where(is_tail, far, near), _ROOT_PI / 2))
    x = ops.where(ops.equal(rest, 0), math.inf, x)
    return ops.where(ops.less(y, 0), ops.neg(x), x)


def _ndtri(p: Value) -> Value:
    rest = ops.mul(ops.minimum(p, ops.sub(1, p)), 2)
    return ops.mul(_inverse_erf(ops.sub(ops.mul(p, 2), 1), rest), math.sqrt(2))


def _turn(x: Value) -> Value:
    """pi * x, less the nearest multiple of pi."""
    return ops.mul(ops.sub(x, ops.elementwise("round", x)), math.pi)


def _raised(x: Value) -> tuple[Value, Value, Value]:
    """|x| or, where that is small, |x| + _LARGE; the product of those between; its derivative."""
    x = ops.absolute(x)
    factor, slope, is_small = x, ops.scalar(1, x.dtype), ops.less(x, _LARGE)
    for step in range(1, _LARGE):
        term = ops.add(x, step)
        factor, slope = ops.mul(factor, term), ops.add(ops.mul(slope, term), factor)
    raised = ops.where(is_small, ops.add(x, _LARGE), x)
    return raised, ops.where(is_small, factor, 1), ops.where(is_small, slope, 0)


def _lgamma(x: Value) -> Value:
    z, factor, _ = _raised(x)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    y = ops.div(polynomial(ops.div(1, ops.square(z)), terms), z)
    y = ops.add(y, ops.mul(ops.sub(z, 0.5), ops.sub(ops.log(z), 1)))
    y = ops.sub(ops.add(y, (math.log(2 * math.pi) - 1) / 2), ops.log(factor))
    sine = ops.absolute(ops.elementwise("sin", _turn(x)))
    mirrored = ops.sub(ops.sub(ops.log(ops.div(math.pi, sine)), ops.log(ops.neg(x))), y)
    y = ops.where(ops.either(ops.equal(x, 1), ops.equal(x, 2)), 0, y)
    return ops.where(ops.equal(z, math.inf), z, ops.where(ops.less(x, 0), mirrored, y))


def _digamma(x: Value) -> Value:
    z, factor, slope = _raised(x)
    terms = [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))]
    y = ops.sub(ops.log(z), ops.add(ops.div(0.5, z), polynomial(ops.div(1, ops.square(z)), terms)))
    y, turn = ops.sub(y, ops.div(slope, factor)), _turn(x)
    cotangent = ops.div(ops.elementwise("cos", turn), ops.elementwise("sin", turn))
    mirrored = ops.sub(ops.sub(y, ops.div(1, x)), ops.mul(cotangent, math.pi))
    y = ops.where(ops.less(x, 0), ops.where(ops.equal(turn, 0), math.nan, mirrored), y)
    return ops.where(ops.equal(x, 0), ops.div(-1, x), y)


def _zeta(s: Value, q: Value) -> Value:
    """Hurwitz's: terms one by one until they vary slowly, and the rest by Euler and Maclaurin."""
    is_pole = ops.both(ops.less_equal(q, 0), ops.equal(q, ops.floor(q)))
    start = ops.where(is_pole, 1, q)
    count = ops.maximum(ops.cast(ops.sub(2 * _LARGE, start), DType.i64), _LARGE)
    trips = ops.read_count(ops.maximum(ops.reduce_all(count, "max"), 0), "the number of terms")

    def add_term(step: Value, state: Sequence[Value]) -> list[Value]:
        term = ops.elementwise("pow", ops.add(start, ops.cast(step, q.dtype)), ops.neg(s))
        return [ops.add(state[0], term)]

    zeros = ops.full(ops.broadcast_shapes(s.shape, q.shape), 0, q.dtype)
    (head,), z = ops.repeat(trips, [zeros], add_term), ops.add(start, trips)
    rest, factor = ops.add(ops.div(z, ops.sub(s, 1)), 0.5), ops.div(s, z)
    for k, b in enumerate(_BERNOULLI, 1):
        rest = ops.add(rest, ops.mul(factor, b / math.factorial(2 * k)))
        rising = ops.mul(ops.add(s, 2 * k - 1), ops.add(s, 2 * k))
        factor = ops.mul(factor, ops.div(rising, ops.square(z)))
    last = ops.elementwise("pow", z, ops.neg(s))
    y = ops.add(head, ops.where(ops.equal(last, 0), 0, ops.mul(rest, last)))
    y = ops.where(ops.either(is_pole, ops.equal(s, 1)), math.inf, y)
    return ops.where(ops.less(s, 1), math.nan, y)


@aten("polygamma")
def polygamma(result: Result, n: int, x: Value) -> Value:
    x = ops.cast(x, DType.f64)
    if n == 0:
        return _digamma(x)
    return ops.mul(_zeta(ops.scalar(n + 1, x.dtype), x), (-1) ** (n + 1) * math.gamma(n + 1))


def _incomplete_gamma(a: Value, x: Value, *, is_upper: bool) -> Value:
    """The lower share by its series where x < a + 1, and else the upper by Legendre's fraction.

    Both are summed from their far ends, and need a number of terms that grows as the root of a.
    """
    is_near = ops.less(x, ops.add(a, 1))
    is_close = ops.both(ops.less(ops.mul(a, 0.5), x), ops.less(ops.mul(x, 0.5), a))
    largest = ops.maximum(ops.reduce_all(ops.where(is_close, a, 0), "max"), 0)
    require_all(ops.less(largest, 1e6), "the incomplete gamma function's parameter is too large")
    trips = ops.read_count(
        ops.cast(ops.add(ops.mul(ops.sqrt(largest), 9), 100), DType.i64), "terms"
    )

    def add_term(step: Value, state: Sequence[Value]) -> list[Value]:
        k, (rest,) = ops.cast(ops.sub(trips, step), a.dtype), state
        series = ops.div(ops.mul(ops.add(rest, 1), x), ops.add(a, k))
        below = ops.add(ops.add(ops.sub(x, a), ops.add(ops.mul(k, 2), 1)), rest)
        return [ops.where(is_near, series, ops.div(ops.mul(k, ops.sub(a, k)), below))]

    (rest,) = ops.repeat(trips, [ops.full(is_near.shape, 0, a.dtype)], add_term)
    scale = ops.exp(ops.sub(ops.sub(ops.mul(a, ops.log(x)), x), _lgamma(a)))
    far = ops.div(1, ops.add(ops.add(ops.sub(x, a), 1), rest))
    share = ops.mul(scale, ops.where(is_near, ops.div(ops.add(rest, 1), a), far))
    is_edge = ops.either(ops.equal(ops.minimum(a, x), 0), ops.equal(ops.maximum(a, x), math.inf))
    is_near = ops.where(is_edge, ops.less(x, a), is_near)
    share = ops.where(is_edge, ops.where(ops.equal(a, x), ops.scalar(math.nan, a.dtype), 0), share)
    share = ops.where(ops.equal(is_near, is_upper), ops.sub(1, share), share)
    return ops.where(ops.less(ops.minimum(a, x), 0), math.nan, share)


def _in_f64(function: Callable[..., Value], result: Result, *operands: Operand) -> Value:
    return function(*(ops.cast(as_value(x, result.wide), DType.f64) for x in operands))


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "digamma": _digamma,
    "erfc": _erfc,
    "erfinv": lambda y: _inverse_erf(y, ops.sub(1, ops.absolute(y))),
    "igamma": functools.partial(_incomplete_gamma, is_upper=False),
    "igammac": functools.partial(_incomplete_gamma, is_upper=True),
    "lgamma": _lgamma,
    "special_erfcx": _erfcx,
    "special_ndtri": _ndtri,
    "special_zeta": _zeta,
}
for _name, _function in _FUNCTIONS.items():
    aten(_name)(functools.partial(_in_f64, _function))

#: From x, a degree k, and the polynomials of degrees k and k - 1, that of degree k + 1.
Recurrence = Callable[[Value, Value, Value, Value], Value]


def _chebyshev(x: Value, k: Value, now: Value, before: Value) -> Value:
    return ops.sub(ops.mul(ops.add(x, x), now), before)


def _hermite(scale: int, x: Value, k: Value, now: Value, before: Value) -> Value:
    return ops.mul(ops.sub(ops.mul(x, now), ops.mul(k, before)), scale)


def _laguerre(x: Value, k: Value, now: Value, before: Value) -> Value:
    factor = ops.add(ops.add(k, k), ops.sub(1, x))
    return ops.div(ops.sub(ops.mul(factor, now), ops.mul(k, before)), ops.add(k, 1))


def _legendre(x: Value, k: Value, now: Value, before: Value) -> Value:
    factor = ops.mul(ops.add(ops.add(k, k), 1), x)
    return ops.div(ops.sub(ops.mul(factor, now), ops.mul(k, before)), ops.add(k, 1))


def _orthogonal(
    following: Recurrence,
    line: Sequence[int],
    is_shifted: bool,
    result: Result,
    x: Operand,
    n: Operand,
) -> Value:
    """`line` is the polynomial of degree 1. That of a negative degree is zero."""
    at, degree = as_value(x, result.wide), ops.cast(as_value(n, result.wide), DType.i64)
    at = ops.sub(ops.add(at, at), 1) if is_shifted else at

    def step(count: Value, state: Sequence[Value]) -> list[Value]:
        k = ops.add(count, 1)
        value = following(at, ops.cast(k, at.dtype), *state)
        return [ops.where(ops.less(k, degree), value, state[0]), state[0]]

    first = [ops.broadcast_to(polynomial(at, each), result.shape) for each in (line, [1])]
    highest = ops.maximum(ops.reduce_all(degree, "max"), 1)
    y = ops.repeat(ops.read_count(ops.sub(highest, 1), "the degree"), first, step)[0]
    return ops.where(ops.less(0, degree), y, ops.cast(ops.equal(degree, 0), y.dtype))


for _kind, _line in {"t": (0, 1), "u": (0, 2), "v": (-1, 2), "w": (1, 2)}.items():
    for _prefix in ("", "shifted_"):
        aten(f"special_{_prefix}chebyshev_polynomial_{_kind}")(
            functools.partial(_orthogonal, _chebyshev, _line, bool(_prefix))
        )
_OTHERS: dict[str, tuple[Recurrence, tuple[int, int]]] = {
    "hermite_polynomial_h": (functools.partial(_hermite, 2), (0, 2)),
    "hermite_polynomial_he": (functools.partial(_hermite, 1), (0, 1)),
    "laguerre_polynomial_l": (_laguerre, (1, -1)),
    "legendre_polynomial_p": (_legendre, (0, 1)),
}
for _name, _family in _OTHERS.items():
    aten(f"special_{_name}")(functools.partial(_orthogonal, *_family, False))
