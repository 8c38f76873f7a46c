"""Elementwise operations and conversions, with the edge cases that LLVM leaves undefined."""

from __future__ import annotations

import math

from treadle.codegen.llvm.code import Code
from treadle.codegen.llvm.syntax import Value, constant, in_memory, type_of, vector_of
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Type

_FLOAT_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}
_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "ceil": "ceil",
    "floor": "floor",
    "fma": "fmuladd",
    "round": "roundeven",
    "sqrt": "sqrt",
    "trunc": "trunc",
}


def emit_operation(code: Code, operation: str, type_: Type, *operands: Value) -> Value:
    """`type_` is that of the last operand."""
    if operation == "select":
        return code.select(*operands)
    emit = _float_operation if type_.dtype.is_float else _integer_operation
    return emit(code, operation, type_, *operands)


def _float_operation(code: Code, operation: str, type_: Type, *operands: Value) -> Value:
    match operation:
        case "add" | "sub" | "mul":
            flags = "" if code.math == "strict" else " contract"
            return code.binary(f"f{operation}{flags}", *operands)
        case "div":
            return code.binary("fdiv", *operands)
        case "neg":
            return code.pure(operands[0].type, f"fneg {operands[0]}", *operands)
        case "min" | "max":
            return _float_extreme(code, operation, *operands)
        case "eq" | "ne" | "lt" | "le":
            return code.compare(f"fcmp {_FLOAT_PREDICATES[operation]}", *operands)
    return code.overloaded(_FLOAT_INTRINSICS[operation], *operands)


def _float_extreme(code: Code, operation: str, left: Value, right: Value) -> Value:
    if not code.target.triple.startswith("x86_64"):
        return code.overloaded(f"{operation}imum", left, right)
    # This select is one x86 instruction, which passes on a NaN in `left` but not one in `right`.
    if left.number is not None:
        left, right = right, left
    right_wins = code.compare("fcmp olt" if operation == "min" else "fcmp ogt", right, left)
    extreme = code.select(right_wins, right, left)
    if right.number is not None and not math.isnan(right.number):
        return extreme
    return code.select(code.compare("fcmp uno", right, right), right, extreme)


def _integer_operation(code: Code, operation: str, type_: Type, *operands: Value) -> Value:
    sign = "s" if type_.dtype.is_signed else "u"
    first = operands[0]
    match operation:
        case "min" | "max" if type_.dtype is DType.bool_:
            return code.binary("and" if operation == "min" else "or", *operands)
        case "min" | "max":
            return code.overloaded(sign + operation, *operands)
        case "neg":
            return code.binary("sub", constant(type_, 0), first)
        case "abs":
            return code.overloaded("abs", first, Value("i1", "false")) if sign == "s" else first
        case "not":
            return code.binary("xor", first, constant(type_, -1))
        case "eq" | "ne":
            return code.compare(f"icmp {operation}", *operands)
        case "lt" | "le":
            return code.compare(f"icmp {sign}{operation}", *operands)
        case "shl" | "shr":
            return _shift(code, operation, type_, *operands)
        case "div" | "rem" | "floordiv" | "mod":
            return _divide(code, operation, type_, *operands)
    return code.binary(operation, *operands)


def _shift(code: Code, operation: str, type_: Type, value: Value, count: Value) -> Value:
    width = 8 * type_.dtype.size
    opcode = "shl" if operation == "shl" else "ashr" if type_.dtype.is_signed else "lshr"
    if count.number is not None and 0 <= count.number < width:
        return code.binary(opcode, value, count)
    if opcode == "ashr":
        return code.binary(
            opcode, value, code.overloaded("umin", count, constant(type_, width - 1))
        )
    is_inside = code.compare("icmp ult", count, constant(type_, width))
    return code.select(is_inside, code.binary(opcode, value, count), constant(type_, 0))


def _divide(code: Code, operation: str, type_: Type, dividend: Value, divisor: Value) -> Value:
    zero, one, minus_one = (constant(type_, number) for number in (0, 1, -1))
    is_signed = type_.dtype.is_signed
    is_quotient = operation in ("div", "floordiv")
    is_safe = divisor.number is not None and 0 < divisor.number <= type_.dtype.highest
    safe = divisor
    if not is_safe:
        # The processor traps on 0, and on -1 under the lowest number. Both divide by 1 instead.
        traps = is_zero = code.compare("icmp eq", divisor, zero)
        if is_signed:
            traps = code.binary("or", is_zero, code.compare("icmp eq", divisor, minus_one))
        safe = code.select(traps, one, divisor)
        dividend = code.select(traps, code.binary("mul", dividend, divisor), dividend)
    sign = "s" if is_signed else "u"
    result = code.binary(sign + ("div" if is_quotient else "rem"), dividend, safe)
    if not is_signed or operation in ("div", "rem"):
        return result
    remainder = code.binary("srem", dividend, safe)
    signs_differ = code.compare("icmp slt", code.binary("xor", remainder, safe), zero)
    rounded_up = code.binary("and", signs_differ, code.compare("icmp ne", remainder, zero))
    correction = code.select(rounded_up, minus_one if is_quotient else safe, zero)
    return code.binary("add", result, correction)


def emit_convert(code: Code, value: Value, source: Type, to: Type) -> Value:
    """Of the 16-bit floats, only f16 to and from f32 is legal, where it is an instruction."""
    old, new, result = source.dtype, to.dtype, type_of(to)
    halves = vector_of("half", to.lanes)
    if old is new:
        return value
    if old is DType.f16:
        return code.cast("fpext", code.cast("bitcast", value, halves), result)
    if new is DType.f16:
        return code.cast("bitcast", code.cast("fptrunc", value, halves), result)
    if new is DType.bool_:
        return emit_operation(code, "ne", source, value, constant(source, 0))
    if old.is_float and new.is_float:
        return code.cast("fpext" if new.size > old.size else "fptrunc", value, result)
    if old.is_float:
        return _saturate(code, value, source, to)
    if new.is_float:
        return code.cast("sitofp" if old.is_signed else "uitofp", value, result)
    widen = "sext" if old.is_signed else "zext"
    return code.cast("trunc" if new.size < old.size else widen, value, result)


def _saturate(code: Code, value: Value, source: Type, to: Type) -> Value:
    """Spelled out, because x86 runs `llvm.fptosi.sat` one lane at a time."""
    lowest, highest = to.dtype.lowest, to.dtype.highest
    if to.dtype.size <= 2:
        # These limits are exact as floats, so clamping first takes one instruction for each.
        low, high = constant(source, lowest), constant(source, highest)
        clamped = code.select(code.compare("fcmp ogt", value, low), value, low)
        clamped = code.select(code.compare("fcmp olt", clamped, high), clamped, high)
        if lowest:
            clamped = code.select(
                code.compare("fcmp uno", value, value), constant(source, 0), clamped
            )
        whole = code.cast("fptosi", clamped, vector_of("i32", to.lanes))
        return code.cast("trunc", whole, type_of(to))
    result = code.cast("fptosi" if to.dtype.is_signed else "fptoui", value, type_of(to))
    for predicate, limit, outcome in (
        ("oge", highest, highest),
        ("ole", lowest, lowest),
        ("uno", 0, 0),
    ):
        is_beyond = code.compare(f"fcmp {predicate}", value, constant(source, limit))
        result = code.select(is_beyond, constant(to, outcome), result)
    return result


def emit_reinterpret(code: Code, value: Value, source: Type, to: Type) -> Value:
    if source.scope and to.scope:
        return value
    value = value._replace(number=None)  # which would go on standing for the old type's number
    if source.scope:
        value = code.cast("ptrtoint", value, "i64")
    else:
        value = code.cast("zext", value, type_of(in_memory(source)))
    if to.scope:
        return code.cast("inttoptr", code.cast("bitcast", value, "i64"), "ptr")
    return code.cast("trunc", code.cast("bitcast", value, type_of(in_memory(to))), type_of(to))
