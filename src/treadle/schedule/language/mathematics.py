"""The math functions of the kernel language, under their names in TVM."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from treadle.ir.dtypes import DType
from treadle.ir.nodes import Type
from treadle.schedule.language import fragments
from treadle.schedule.language.functions import call_extern, const, if_then_else, reinterpret
from treadle.schedule.language.statements import storage_sync
from treadle.schedule.refusals import refusal
from treadle.schedule.terms import Term, TermLike, apply, as_term, binary, cast, unify

_ON_FRAGMENTS: dict[str, Callable[..., Term]] = {
    "tir.tvm_fill_fragment": fragments.tvm_fill_fragment,
    "tir.tvm_load_matrix_sync": fragments.tvm_load_matrix_sync,
    "tir.tvm_store_matrix_sync": fragments.tvm_store_matrix_sync,
    "tir.tvm_mma_sync": fragments.tvm_mma_sync,
}


def _as_float(x: TermLike) -> Term:
    term = as_term(x)
    return term if term.type.dtype.is_float else cast(term, Type(DType.f32, term.type.lanes))


def _real(name: str) -> Callable[[TermLike], Term]:
    def function(x: TermLike) -> Term:
        return apply(name, _as_float(x))

    function.__doc__ = f"The {name} of each lane. An integer is converted to float32 first."
    return function


def _rounding(name: str) -> Callable[[TermLike], Term]:
    def function(x: TermLike) -> Term:
        return apply(name, x) if as_term(x).type.dtype.is_float else as_term(x)

    way = {"floor": "down", "ceil": "up", "trunc": "toward zero", "round": "with ties to even"}
    function.__doc__ = f"Rounds to a whole number, {way[name]}."
    return function


def _from_c(name: str) -> Callable[..., Term]:
    """A function of the C library, which has it for float and double."""
    count = 2 if name in ("atan2", "hypot") else 1

    def function(*values: TermLike) -> Term:
        terms = list(map(as_term, values))
        if len(terms) != count or any(each.type.lanes > 1 for each in terms):
            cause = f"It takes {count} scalars, and was given {[each.dtype for each in terms]}."
            raise refusal(f"apply {name}", cause, "Give it one element of each operand.")
        operands = list(map(_as_float, unify(*terms)))
        dtype = operands[0].dtype
        wide, suffix = ("float64", "") if dtype == "float64" else ("float32", "f")
        return call_extern(wide, name + suffix, *(x.astype(wide) for x in operands)).astype(dtype)

    function.__doc__ = f"The C library's {name}, for scalars."
    return function


exp, log, log1p, sqrt = map(_real, ("exp", "log", "log1p", "sqrt"))
sin, cos, tanh, erf, sigmoid = map(_real, ("sin", "cos", "tanh", "erf", "sigmoid"))
floor, ceil, trunc, nearbyint = map(_rounding, ("floor", "ceil", "trunc", "round"))
abs, power = partial(apply, "abs"), partial(apply, "pow")
asin, acos, atan, atan2 = map(_from_c, ("asin", "acos", "atan", "atan2"))
sinh, cosh, asinh, acosh, atanh = map(_from_c, ("sinh", "cosh", "asinh", "acosh", "atanh"))
hypot = _from_c("hypot")


def fmod(x: TermLike, y: TermLike) -> Term:
    """The exact remainder, with the sign of x. Integers are converted to float32 first."""
    return apply("rem", *map(_as_float, unify(x, y)))


def round(x: TermLike) -> Term:
    """Halves go away from zero, as in C. `nearbyint` takes them to the even neighbour."""
    term, whole = as_term(x), trunc(x)
    if not term.type.dtype.is_float:
        return term
    return if_then_else(term == whole, term, whole + trunc((term - whole) * 2))


def rsqrt(x: TermLike) -> Term:
    """1 / sqrt(x)."""
    return 1 / sqrt(x)


def tan(x: TermLike) -> Term:
    """The tangent of an angle in radians."""
    return sin(x) / cos(x)


def _exponential(base: int, x: TermLike) -> Term:
    return power(base, _as_float(x))


def _logarithm(base: int, x: TermLike) -> Term:
    """It is exact at the powers of the base, because its floor often counts digits."""
    term = _as_float(x)
    wide = cast(term, Type(DType.f64, term.type.lanes))
    result = log(wide) * (1 / math.log(base))
    if term.type != wide.type:
        return cast(result, term.type)
    whole = nearbyint(result)
    return if_then_else(power(base, whole) == wide, whole, result)


exp2, exp10 = partial(_exponential, 2), partial(_exponential, 10)
log2, log10 = partial(_logarithm, 2), partial(_logarithm, 10)


def isnan(x: TermLike) -> Term:
    """Whether x is NaN."""
    return binary("ne", x, x)


def isinf(x: TermLike) -> Term:
    """Whether x is an infinity of either sign."""
    return binary("eq", abs(x), math.inf)


def isfinite(x: TermLike) -> Term:
    """Whether x is neither an infinity nor NaN."""
    return binary("lt", abs(x), math.inf)


def popcount(x: TermLike) -> Term:
    """Adds up ever wider fields of bits, which needs no instruction that a target may lack."""
    term = as_term(x)
    if not term.type.dtype.is_integer:
        raise refusal(f"count the bits of {term}", f"It is {term.dtype}.", "Use tir.reinterpret.")
    bits, unsigned = 8 * term.type.dtype.size, "u" + term.dtype.removeprefix("u")
    counts = term.astype(unsigned)
    for width in (1 << n for n in range(bits.bit_length() - 1)):
        low_halves = const(((1 << bits) - 1) // ((1 << width) + 1), unsigned)
        counts = (counts & low_halves) + (counts >> const(width, unsigned) & low_halves)
    return counts.astype(term.dtype)


def call_intrin(dtype: object, func_name: str, *args: TermLike) -> Term:
    """One of TVM's operators by its name, such as "tir.exp" or "tir.reinterpret"."""
    if func_name == "tir.tvm_storage_sync":
        return storage_sync(*map(str, args))
    if func_name in _ON_FRAGMENTS:
        return _ON_FRAGMENTS[func_name](*args)
    known: dict[str, Callable[..., Term]] = {
        "tir.reinterpret": partial(reinterpret, dtype),
        "tir.if_then_else": if_then_else,
        "tir.fabs": abs,
        "tir.pow": power,
        "tir.fma": partial(apply, "fma"),
        **{f"tir.{name}": _real(name) for name in ("exp", "log", "sqrt", "tanh", "erf", "sigmoid")},
    }
    if func_name not in known:
        remedy = f"Use one of {', '.join(known)}, or call_llvm_pure_intrin."
        raise refusal(f"call {func_name!r}", "There is no such operator.", remedy)
    return known[func_name](*args).astype(dtype)
