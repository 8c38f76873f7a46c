"""The arith and index dialects."""

from __future__ import annotations

import itertools
from typing import TypeAlias

from treadle.frontends.mlir.indices import compute
from treadle.frontends.mlir.memrefs import Memref
from treadle.frontends.mlir.scalars import BINARY, TRUE, is_nan, signed, unsigned
from treadle.frontends.mlir.slots import Slots
from treadle.frontends.mlir.syntax import Operation, VectorType
from treadle.frontends.mlir.translator import Item, Translator, Vector, element_of, translates
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr, Type

Number: TypeAlias = "Index | Expr"


_IN_INDEX = {f"index.{x[:-1]}": x for x in BINARY if x.endswith("i")}


@translates(*(f"arith.{name}" for name in BINARY), *_IN_INDEX)
def _binary(t: Translator, op: Operation, a: Number, b: Number) -> Number:
    name = _IN_INDEX.get(op.name) or op.name.removeprefix("arith.")
    if isinstance(a, Expr) or isinstance(b, Expr):
        return BINARY[name](ex.as_expr(a), ex.as_expr(b))
    return compute(t, name, a, b)


@translates("arith.constant", "index.constant", "index.bool.constant", "llvm.mlir.constant")
def _constant(t: Translator, op: Operation) -> Item:
    if isinstance(op.results[0].type, VectorType):
        array, dtype = op["value"], element_of(op.results[0]).dtype
        return Vector.of((ex.as_expr(x.item() * 1, dtype) for x in array.flat), array.shape)
    if not isinstance(op["value"], int | float):
        raise t.error("this constant is not a number", "Use a memref.global for an array.")
    return ex.as_expr(op["value"] * 1, op.results[0].dtype)


@translates("ub.poison")
def _poison(t: Translator, op: Operation) -> Item:
    """Any value will do."""
    if isinstance(type_ := (result := op.results[0]).type, VectorType):
        return Vector.of(itertools.repeat(ex.as_expr(0, element_of(result).dtype)), type_.shape)
    if not isinstance(type_, DType) and type_ != "index":
        raise t.error("only a number or a vector can be poison", "Give it a real memref.")
    return ex.as_expr(0, result.dtype)


@translates("index.sizeof")
def _sizeof(t: Translator, op: Operation) -> Number:
    return 64


@translates("arith.negf")
def _negate(t: Translator, op: Operation, a: Expr) -> Expr:
    return ex.apply("neg", a)


_INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")


def _compare(relation: str, a: Expr, b: Expr) -> Expr:
    if relation in ("gt", "ge"):
        return ex.apply(relation.replace("g", "l"), b, a)
    return ex.apply(relation, a, b)


@translates("arith.cmpi", "index.cmp")
def _compare_integers(t: Translator, op: Operation, a: Number, b: Number) -> Expr:
    predicate = op["pred"] if op.name == "index.cmp" else _INTEGER_PREDICATES[op["predicate"]]
    view = unsigned if predicate.startswith("u") else signed
    return _compare(predicate[-2:], view(ex.as_expr(a)), view(ex.as_expr(b)))


@translates("arith.cmpf")
def _compare_floats(t: Translator, op: Operation, a: Expr, b: Expr) -> Expr:
    number, is_unordered = op["predicate"], ex.apply("or", is_nan(a), is_nan(b))
    if number in (0, 15):
        return TRUE if number else ex.FALSE
    if number in (7, 14):
        return ex.apply("not", is_unordered) if number == 7 else is_unordered
    holds = _compare(("eq", "gt", "ge", "lt", "le", "ne")[(number - 1) % 7], a, b)
    if number == 6:
        return ex.apply("and", holds, ex.apply("not", is_unordered))
    return holds if number < 7 else ex.apply("or", holds, is_unordered)


@translates("arith.select")
def _select(t: Translator, op: Operation, condition: Expr, a: Item, b: Item) -> Item:
    if not isinstance(a, Memref | Vector) and not isinstance(b, Memref | Vector):
        return ex.select(condition, ex.as_expr(a), b)
    chosen = Slots(t, op.results)
    with t.b.if_(condition):
        chosen.set([a])
    with t.b.else_():
        chosen.set([b])
    return chosen.get()[0]


_SIGNED_CASTS = "arith.extsi", "arith.trunci", "arith.index_cast", "index.casts"
_UNSIGNED_CASTS = "arith.extui", "arith.index_castui", "index.castu"


@translates(*_SIGNED_CASTS, *_UNSIGNED_CASTS)
def _resize(t: Translator, op: Operation, a: Number | Memref) -> Number:
    if isinstance(a, Memref):
        raise t.error(f"{op.name} of a memref is not supported", "Cast each element.")
    if isinstance(a, ir.Const) and a.value >= 0 and a.type != ir.BOOL:
        return int(a.value)
    # Binding a result wraps it to its type.
    return (signed if op.name in _SIGNED_CASTS else unsigned)(ex.as_expr(a))


@translates("arith.sitofp", "arith.uitofp", "arith.extf", "arith.truncf")
def _to_float(t: Translator, op: Operation, a: Expr) -> Expr:
    if op.attributes.get("roundingmode"):
        raise t.error("only rounding to the nearest is supported", "Leave the mode out.")
    view = unsigned if op.name == "arith.uitofp" else signed
    return ex.convert(view(a), op.results[0].dtype)


@translates("arith.fptosi", "arith.fptoui")
def _to_integer(t: Translator, op: Operation, a: Expr) -> Expr:
    sign = "u" if op.name == "arith.fptoui" else "i"
    return ex.convert(a, DType[f"{sign}{8 * op.results[0].dtype.size}"])


@translates("arith.bitcast")
def _bitcast(t: Translator, op: Operation, a: Expr | Memref) -> Expr:
    if isinstance(a, Memref):
        raise t.error(f"{op.name} of a memref is not supported", "Cast each element.")
    return ex.reinterpret(a, Type(op.results[0].dtype))


@translates("arith.addui_extended")
def _add_with_carry(t: Translator, op: Operation, a: Number, b: Number) -> list[Expr]:
    total = BINARY["addi"](ex.as_expr(a), ex.as_expr(b))
    return [total, ex.apply("lt", unsigned(total), unsigned(ex.as_expr(a)))]


@translates("arith.mulsi_extended", "arith.mului_extended")
def _multiply_wide(t: Translator, op: Operation, left: Number, right: Number) -> list[Expr]:
    a, b, dtype = ex.as_expr(left), ex.as_expr(right), op.results[0].dtype
    is_signed, low = op.name == "arith.mulsi_extended", BINARY["muli"](a, b)
    x, y = (ex.convert(signed(n) if is_signed else unsigned(n), DType.u64) for n in (a, b))
    if dtype.size < 8:
        return [low, ex.apply("shr", ex.mul(x, y), 1 if dtype is DType.bool_ else 8 * dtype.size)]

    def halves(word: Expr) -> tuple[Expr, Expr]:
        return ex.apply("and", word, 0xFFFFFFFF), ex.apply("shr", word, 32)

    (x0, x1), (y0, y1) = halves(x), halves(y)
    middle, carry = halves(ex.add(ex.mul(x1, y0), halves(ex.mul(x0, y0))[1]))
    high = ex.add(ex.add(ex.mul(x1, y1), carry), halves(ex.add(ex.mul(x0, y1), middle))[1])
    for factor, other in ((a, y), (b, x)) if is_signed else ():
        high = ex.sub(high, ex.select(ex.apply("lt", factor, 0), other, 0))
    return [low, ex.convert(high, dtype)]
