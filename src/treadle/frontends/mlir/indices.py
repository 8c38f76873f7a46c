"""Arithmetic on `index`: as polynomials that the analyses see through, wherever that is exact."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from treadle.frontends.mlir.ranges import HIGHEST, modular, parts_of
from treadle.frontends.mlir.scalars import BINARY, unsigned
from treadle.frontends.mlir.syntax import AffineExpr, AffineMap
from treadle.frontends.mlir.translator import Translator
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import intervals
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape

_Operator = Callable[[Index, Index], Index]

#: By their names in arith. These are right also where they wrap.
_RING: dict[str, _Operator] = {"addi": operator.add, "subi": operator.sub, "muli": operator.mul}
_EXTREMES: dict[str, _Operator] = {"minsi": ix.minimum, "maxsi": ix.maximum}
#: For a positive divisor. arith has no `mod`, which is affine's.
_QUOTIENTS: dict[str, _Operator] = {
    "floordivsi": operator.floordiv,
    "ceildivsi": ix.ceildiv,
    "mod": operator.mod,
}
#: What an operation is the same as, when the first operand is not negative and the second positive.
_WITHOUT_SIGNS = {
    **dict.fromkeys(("divsi", "divui"), "floordivsi"),
    **dict.fromkeys(("remsi", "remui"), "mod"),
    **{f"{x}ui": f"{x}si" for x in ("ceildiv", "min", "max")},
}
_SHIFTS = {"shli": "muli", "shrsi": "floordivsi", "shrui": "divui"}


def compute(t: Translator, name: str, a: Index, b: Index) -> Index:
    """One of arith's operations on two integers."""
    result = _polynomial(t, name, a, b)
    if result is not None and _is_small(result):
        return result
    operation = BINARY.get(name) or partial(ex.apply, name)
    value = operation(ex.as_expr(a), ex.as_expr(b))
    if isinstance(b, int) and b > 0 and name in ("andi", "remui", "mod"):
        return t.named(value, 0, b - (name != "andi"))
    return t.named(value)


def apply_map(t: Translator, map_: AffineMap, inputs: Sequence[Index]) -> Shape:
    def evaluate(expression: AffineExpr) -> Index:
        if isinstance(expression, int):
            return expression
        if len(expression) == 2:
            return inputs[expression[1]]
        return compute(t, expression[0], evaluate(expression[1]), evaluate(expression[2]))

    return tuple(map(evaluate, map_.results))


def extreme(t: Translator, name: str, indices: Sequence[Index]) -> Index:
    return reduce(partial(compute, t, name), indices)


def count_passes(t: Translator, start: Index, stop: Index, step: Index, is_signed: bool) -> Index:
    """Of a loop, whose limits fit and whose step is positive. The distance between may not fit."""
    ranges = t.unit.ranges
    for distance in (stop - start, ix.maximum(stop, start) - start) if is_signed else ():
        if ranges.fits(distance) and ranges.fits(count := ix.ceildiv(distance, step)):
            return count
    first, end, by = map(ex.as_expr, (start, stop, step))
    runs = ex.apply("lt", *((first, end) if is_signed else map(unsigned, (first, end))))
    later = ex.apply("div", unsigned(ex.sub(ex.sub(end, first), 1)), unsigned(by))
    # No loop lives to see the end of that many.
    passes = ex.convert(ex.add(ex.apply("min", later, HIGHEST - 1), 1), DType.i64)
    most = (ranges.high(stop) - ranges.low(start)) // max(ranges.low(step), 1) + 1
    return t.named(
        ex.select(runs, passes, 0), 0, min(max(most, 0), HIGHEST) if is_signed else HIGHEST
    )


def _polynomial(t: Translator, name: str, a: Index, b: Index) -> Index | None:
    ranges = t.unit.ranges
    if name in _SHIFTS and isinstance(b, int) and 0 <= b < 31:
        name, b = _SHIFTS[name], 1 << b
    if not _is_small(a) or not _is_small(b):
        return None
    if name in _RING:
        return _in_ring(t, name, a, b)
    if name not in (*_EXTREMES, *_QUOTIENTS, *_WITHOUT_SIGNS):
        return None
    a, b = t.exact(a), t.exact(b)
    if name not in _EXTREMES and not ranges.is_nonnegative(b - 1):
        return None
    if name in _WITHOUT_SIGNS and not ranges.is_nonnegative(a):
        return None
    name = _WITHOUT_SIGNS.get(name, name)
    result = (_EXTREMES | _QUOTIENTS)[name](a, b)
    if name == "mod" and ranges.fits(a // b) and _keeps_symbols(result, a, b):
        ranges.note(result, 0, ranges.high(b) - 1)
    # Simplifying a quotient moves numbers into its dividend, which may then be too large.
    return result if ranges.fits(result) else None


def _in_ring(t: Translator, name: str, a: Index, b: Index) -> Index:
    ranges, result = t.unit.ranges, _RING[name](a, b)
    if _keeps_symbols(result, a, b):
        # This knows more than the terms do, as of a remainder.
        terms = {"addi": [([a], 1), ([b], 1)], "subi": [([a], 1), ([b], -1)], "muli": [([a, b], 1)]}
        ranges.note(result, *intervals.of_polynomial(terms[name], ranges.of))
    return modular(result)


def _keeps_symbols(result: Index, *operands: Index) -> bool:
    """What is known of an operand may hold only where its symbols are defined."""
    return ix.symbols_of(result) == ix.symbols_of(*operands)


def _is_small(index: Index) -> bool:
    """Whether a polynomial is worth keeping."""
    terms = [term for part in parts_of(index) for term in ix.terms_of(part)]
    return isinstance(index, int) or (
        len(terms) <= 32 and all(len(atoms) <= 4 and abs(n) < 1 << 31 for atoms, n in terms)
    )
