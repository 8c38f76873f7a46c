"""Constructors of expressions, which work out the type and widen scalars and plain numbers."""

from __future__ import annotations

from typing import TypeAlias

from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, IndexExpr
from treadle.ir.nodes import BOOL, I64, Expr, Type
from treadle.ir.operations import OPERATIONS

Operand: TypeAlias = "Expr | Index | float"

FALSE = ir.Const(BOOL, 0)


def as_expr(operand: Operand, dtype: DType = DType.i64) -> Expr:
    """`operand` as an expression. A plain number takes `dtype`."""
    if isinstance(operand, Expr):
        return operand
    if isinstance(operand, IndexExpr):
        return ir.FromIndex(I64, operand)
    return ir.Const(Type(dtype), operand)


def splat(value: Expr, lanes: int) -> Expr:
    if value.type.lanes == lanes:
        return value
    wide = Type(value.type.dtype, lanes)
    return ir.Const(wide, value.value) if isinstance(value, ir.Const) else ir.Splat(wide, value)


def apply(operation: str, *operands: Operand) -> Expr:
    typed = operands[1:] if operation == "select" else operands
    dtype = next((each.type.dtype for each in typed if isinstance(each, Expr)), DType.i64)
    values = [as_expr(each, dtype) for each in operands]
    lanes = max([value.type.lanes for value in values])
    first = len(operands) - len(typed)
    values[first:] = [splat(value, lanes) for value in values[first:]]
    result = Type(DType.bool_ if OPERATIONS[operation].compares else dtype, lanes)
    return ir.Apply(result, operation, tuple(values))


def add(left: Operand, right: Operand) -> Expr:
    return apply("add", left, right)


def sub(left: Operand, right: Operand) -> Expr:
    return apply("sub", left, right)


def mul(left: Operand, right: Operand) -> Expr:
    return apply("mul", left, right)


def fma(left: Operand, right: Operand, addend: Operand) -> Expr:
    return apply("fma", left, right, addend)


def select(condition: Expr | None, then: Expr, otherwise: Operand) -> Expr:
    """Here and below, a condition of None is one that always holds."""
    return then if condition is None else apply("select", condition, then, otherwise)


def both(*conditions: Expr | None) -> Expr | None:
    result = None
    for condition in conditions:
        if condition is not None:
            result = condition if result is None else apply("and", result, condition)
    return result


def either(first: Expr | None, second: Expr | None) -> Expr | None:
    if first is FALSE or second is FALSE:
        return second if first is FALSE else first
    return first and second and apply("or", first, second)


def less(left: Index, right: Index) -> Expr | None:
    if ix.at_most(left + 1, right):
        return None
    return FALSE if ix.at_most(right, left) else apply("lt", left, right)


def within(index: Index, size: Index) -> Expr | None:
    return both(less(-1, index), less(index, size))


def convert(value: Expr, dtype: DType) -> Expr:
    return value if value.type.dtype is dtype else ir.Convert(Type(dtype, value.type.lanes), value)


def reinterpret(value: Expr, to: Type) -> Expr:
    return value if value.type == to else ir.Reinterpret(to, value)


def word_of(value: Expr) -> Expr:
    """The bits of an address, or of a number that is widened to 64."""
    wide = DType.f64 if value.type.dtype.is_float else DType.i64
    return reinterpret(value if value.type.scope else convert(value, wide), I64)


def shuffle(first: Expr, second: Expr, lanes: tuple[int, ...]) -> Expr:
    return ir.Shuffle(Type(first.type.dtype, len(lanes)), first, second, lanes)


def reduce_lanes(operation: str, value: Expr) -> Expr:
    if value.type.lanes == 1:
        return value
    return ir.ReduceLanes(Type(value.type.dtype), operation, value)


def address(pointer: Expr, offset: Index) -> Expr:
    return pointer if offset == 0 else ir.Address(pointer.type, pointer, offset)


def load(pointer: Expr, offset: Index, lanes: int = 1, mask: Expr | None = None) -> Expr:
    return ir.Load(Type(pointer.type.dtype, lanes), pointer, offset, mask)
