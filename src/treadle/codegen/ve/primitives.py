"""Spells vector operations in the few that `selection` has an instruction for.

What is left is floating-point arithmetic, integer arithmetic whose divisors and shift counts are
safe, comparisons of numbers, logic on masks, `select` of numbers by a mask, and conversions among
the integers, between the floats, and between i64 and f64.
"""

from __future__ import annotations

from treadle.codegen.math.number import Number, where
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Expr


def in_primitives(node: Expr, may_fuse: bool) -> Expr:
    """A rule for `traverse.rewrite`."""
    match node:
        case ir.Apply(ir.Type(lanes=1), "sqrt", (value,)):
            # Only the vector unit has the instruction. LLVM would call the math library.
            root = ex.apply("sqrt", ex.splat(value, 2))
            return ex.shuffle(root, root, (0,))
        case _ if node.type.lanes == 1:
            return node
        case ir.Apply(type_, "select", (condition, then, otherwise)):
            mask = Number(ex.splat(condition, type_.lanes))
            if type_.dtype is DType.bool_:
                return (mask & Number(then) | ~mask & Number(otherwise)).expr
            return where(mask, Number(then), Number(otherwise)).expr
        case ir.Apply(type_, "add", operands) if may_fuse and type_.dtype.is_float:
            for term, other in (operands, operands[::-1]):
                if isinstance(term, ir.Apply) and term.operation == "mul":
                    return ex.apply("fma", *term.operands, other)
        case ir.Apply(_, operation, operands):
            dtype = operands[0].type.dtype
            spell = _float if dtype.is_float else _integer if dtype.is_integer else _logic
            spelled = spell(operation, Number(operands[0]), Number(operands[-1]))
            return node if spelled is None else spelled.expr
        case ir.Convert(type_, value):
            return _convert(Number(value), type_.dtype).expr
    return node


def _float(operation: str, x: Number, y: Number) -> Number | None:
    if operation not in ("min", "max"):
        return None
    if isinstance(x.expr, ir.Const):
        x, y = y, x
    y_wins = y < x if operation == "min" else x < y
    is_number = isinstance(y.expr, ir.Const) and y.expr.value == y.expr.value
    return where(y_wins if is_number else y_wins | y.is_nan(), y, x)


def _logic(operation: str, x: Number, y: Number) -> Number | None:
    spellings = {
        "min": x & y,
        "max": x | y,
        "eq": ~(x ^ y),
        "ne": x ^ y,
        "lt": ~x & y,
        "le": ~x | y,
    }
    return spellings.get(operation)


def _integer(operation: str, x: Number, y: Number) -> Number | None:
    match operation:
        case "min":
            return where(y < x, y, x)
        case "max":
            return where(x < y, y, x)
        case "neg":
            return 0 - x
        case "abs":
            return where(x < 0, 0 - x, x) if x.dtype.is_signed else x
        case "not":
            return x ^ (-1 if x.dtype.is_signed else x.dtype.highest)
        case "shl" | "shr":
            return _shift(operation, x, y)
        case "div" | "rem" | "floordiv" | "mod":
            return _divide(operation, x, y)
    return None


def _shift(operation: str, x: Number, count: Number) -> Number | None:
    """The instructions use only the low six bits of a count."""
    width = 8 * x.dtype.size
    if isinstance(count.expr, ir.Const) and 0 <= count.expr.value < width:
        return None
    is_inside = count.to(DType.u64) < width
    if operation == "shr" and x.dtype.is_signed:
        return x.apply("shr", where(is_inside, count, width - 1))
    return where(is_inside, x.apply(operation, count), 0)


def _divide(operation: str, x: Number, divisor: Number) -> Number:
    if not (isinstance(divisor.expr, ir.Const) and divisor.expr.value > 0):
        # Dividing by 0, or the lowest number by -1, is an exception. Both divide by 1 instead.
        traps = divisor.equals(0) | divisor.equals(-1) if x.dtype.is_signed else divisor.equals(0)
        x = where(traps, x * divisor, x)
        divisor = where(traps, divisor.like(1), divisor)
    quotient = x / divisor
    remainder = x - quotient * divisor
    if x.dtype.is_signed and operation in ("floordiv", "mod"):
        rounded_up = (remainder ^ divisor < 0) & remainder.apply("ne", 0)
        quotient = where(rounded_up, quotient - 1, quotient)
        remainder = where(rounded_up, remainder + divisor, remainder)
    return quotient if operation in ("div", "floordiv") else remainder


def _convert(x: Number, to: DType) -> Number:
    if to is DType.bool_:
        return x if x.dtype is to else x.apply("ne", 0)
    if x.dtype is DType.bool_:
        return where(x, Number(ir.Const(ir.Type(to, x.lanes), 1)), 0)
    if x.dtype.is_float == to.is_float:
        return x.to(to)
    return _to_float(x, to) if to.is_float else _to_integer(x.to(DType.f64), to)


def _to_float(x: Number, to: DType) -> Number:
    if x.dtype.size == 8 and to is DType.f32:
        # What f64 cannot hold is rounded to odd, so that rounding twice does no harm.
        odd = (x | (x & 0x7FF) + 0x7FF) >> 11 << 11
        is_exact = ((x >> 53) + int(x.dtype.is_signed)).to(DType.u64) < 1 + x.dtype.is_signed
        x = where(is_exact, x, odd)
    if x.dtype is DType.u64:
        high, low = (half.to(DType.i64).to(DType.f64) for half in (x >> 32, x & 0xFFFFFFFF))
        return high.fma(2.0**32, low).to(to)
    return x.to(DType.i64).to(DType.f64).to(to)


def _to_integer(x: Number, to: DType) -> Number:
    whole = x.to(DType.i64).to(to)
    if to is DType.u64:
        whole = where(x < 2.0**63, whole, (x - 2.0**63).to(DType.i64).to(to) ^ 1 << 63)
    whole = where(x < to.highest, whole, to.highest)
    return where(x.is_nan(), whole.like(0), where(x > to.lowest, whole, to.lowest))
