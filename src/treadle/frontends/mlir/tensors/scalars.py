"""Arithmetic in a model. It means what the translator of functions makes of it."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable
from functools import cache, reduce
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.mlir import dialects, translator
from treadle.frontends.mlir.scalars import wrapped
from treadle.frontends.mlir.syntax import AffineExpr, Operation
from treadle.frontends.mlir.tensors.importer import Item, Loop, Scope, dtype_of, imports, sizes_of
from treadle.graph import match, ops
from treadle.graph.builder import current
from treadle.graph.nodes import Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Index

_CONSTANTS = "arith.constant", "index.constant"
_ARITHMETIC = {x for x in dialects.SUPPORTED if x.startswith(("arith.", "math.", "index."))}
_ON_SIZES: dict[str, Callable[[Any, Any], Index]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "minsi": ix.minimum,
    "maxsi": ix.maximum,
}
_AFFINE = {"addi": "add", "muli": "mul", "mod": "mod", "floordivsi": "floordiv"}
#: A size may be multiplied by this much and not wrap.
_MODEST = 1 << 31
#: `ugt` and `uge`, which NaN passes, as it does a maximum.
_UNORDERED_ABOVE = 9, 10


@imports(*_CONSTANTS)
def _constant(scope: Scope, op: Operation) -> Item:
    value, dtype = op["value"], dtype_of(op.results[0])
    if isinstance(value, np.ndarray):
        is_splat = value.size and not any(value.strides)
        return (
            ops.full(value.shape, value.flat[0].item(), dtype) if is_splat else ops.constant(value)
        )
    return ops.scalar(value, dtype) if dtype.is_float else int(value)


@imports(*(_ARITHMETIC - {*_CONSTANTS, "math.ipowi"}))
def _arithmetic(scope: Scope, op: Operation, *operands: Item) -> Item | list[Value]:
    if (known := _without_tensors(scope, op, *operands)) is not None:
        return cast("Item", known)
    tensors = scope.tensors(operands, op.operands)
    if op.name == "arith.select" and _is_maximum(op, tensors[2]):
        return ops.maximum(*tensors[1:])
    results = _as_elementwise(op, tensors)
    if (
        op.name == "arith.cmpi"
        and op["predicate"] == 0
        and _is_size(operands[0])
        and operands[1] == 1
    ):
        scope.is_one[results[0]] = scope.size(operands[0])
    return results


@imports("math.ipowi")
def _integer_power(scope: Scope, op: Operation, *operands: Item) -> Value:
    """By repeated squaring, so that it wraps."""
    base, exponent = scope.tensors(operands, op.operands)
    power, factor = ops.scalar(1, base.dtype), base
    for bit in range(8 * base.dtype.size - 1):
        is_unset = ops.equal(ops.elementwise("and", exponent, 1 << bit), 0)
        power, factor = ops.where(is_unset, power, ops.mul(power, factor)), ops.square(factor)
    is_fraction = ops.both(ops.less(exponent, 0), ops.elementwise("ne", ops.absolute(base), 1))
    return ops.where(is_fraction, 0, power)


@imports("ub.poison")
def _poison(scope: Scope, op: Operation) -> Value:
    shape = [size or 0 for size in sizes_of(op.results[0])]
    return ops.full(tuple(shape), 0, dtype_of(op.results[0]))


def _is_size(item: Item) -> bool:
    return not isinstance(item, Value | Loop)


def _is_maximum(select: Operation, floor: Value) -> bool:
    """`x > y ? x : y` with a constant y, as torch-mlir writes a ReLU."""
    condition, x, y = select.operands
    number, parent = match.uniform(floor), select.parent
    if number is None or math.isnan(number) or not parent or parent.name != "linalg.generic":
        return False
    return any(
        each.name == "arith.cmpf"
        and each.results == [condition]
        and each.operands == [x, y]
        and each["predicate"] in _UNORDERED_ABOVE
        for each in parent.body.operations
    )


def _without_tensors(scope: Scope, op: Operation, *operands: Any) -> Any:
    """What follows from sizes stays an index, so that shapes are known. Otherwise None."""
    name, dtype = op.name.removeprefix("arith."), dtype_of(op.results[0])
    if name == "select":
        condition, then, otherwise = operands
        if isinstance(condition, int):
            return then if condition else otherwise
        # A broadcast along a loop of the tensor's own size reads what it would anyway.
        is_stretch = isinstance(then, int) and then == 0 and isinstance(otherwise, Loop)
        if is_stretch and scope.is_one.get(condition) == scope.counts[otherwise.axis]:
            return otherwise
        return None
    is_wide = dtype is DType.i64 and dtype_of(op.operands[0]) is DType.i64 if operands else False
    if name in ("index_cast", "index_castui") and is_wide:
        return operands[0]
    if not operands or not all(map(_is_size, operands)):
        return None
    if dtype_of(op.operands[0]) is DType.bool_:
        bits = {"extui": int, "andi": operator.and_, "ori": operator.or_, "xori": operator.xor}
        return bits[name](*operands) if name in bits else None
    if name == "cmpi" and op["predicate"] < 6 and dtype_of(op.operands[0]) is DType.i64:
        return _compared(op["predicate"], *operands)
    if not is_wide or any(abs(n) > _MODEST for x in operands for _, n in ix.terms_of(x)):
        return None
    if name in _ON_SIZES:
        return _ON_SIZES[name](*operands)
    if name in ("divsi", "divui", "floordivsi") and all(current().proves(0, x) for x in operands):
        return _quotient(*operands)
    return None


def _compared(predicate: int, a: Index, b: Index) -> int | None:
    proves = current().proves
    is_less = 1 if proves(a + 1, b) else 0 if proves(b, a) else None
    is_more = 1 if proves(b + 1, a) else 0 if proves(a, b) else None
    differs = 1 if is_less or is_more else 0 if is_less == is_more == 0 else None
    answer = (differs, differs, is_less, is_more, is_more, is_less)[predicate]
    return answer if answer is None or predicate in (1, 2, 4) else 1 - answer


def _quotient(a: Index, b: Index) -> Index:
    """A division by 0 has no defined result, so common factors cancel."""
    match ix.terms_of(a), ix.terms_of(b):
        case [(above, n)], [(below, d)] if not Counter(below) - Counter(above) and d > 0:
            return ix.product((Counter(above) - Counter(below)).elements()) * n // d
    return a // ix.maximum(b, 1)


def _as_elementwise(op: Operation, tensors: list[Value]) -> list[Value]:
    variables = [ir.Var(ir.Type(each.dtype), "operand") for each in tensors]
    known: dict[ir.Expr, Value] = dict(zip(variables, tensors, strict=True))

    @cache
    def convert(node: ir.Expr) -> Value:
        match node:
            case ir.Const(type_, number):
                return ops.scalar(number, type_.dtype)
            case ir.Apply(_, name, operands):
                return ops.elementwise(name, *map(convert, operands))
            case ir.Convert(type_, value):
                return ops.cast(convert(value), type_.dtype)
            case ir.Reinterpret(type_, value):
                return ops.reinterpret(convert(value), type_.dtype)
        return known[node]

    found = translator.RULES[op.name](SimpleNamespace(error=ModelError), op, *variables)
    pairs = zip(found if isinstance(found, list) else [found], op.results, strict=True)
    return [convert(wrapped(ex.as_expr(each), result.dtype)) for each, result in pairs]


def affine_value(scope: Scope, expression: AffineExpr, inputs: Any) -> Item:
    if isinstance(expression, int):
        return expression
    if len(expression) == 2:
        item: Item = inputs[expression[1]]
        return item
    name, (a, b) = expression[0], (affine_value(scope, each, inputs) for each in expression[1:])
    if name == "ceildivsi":
        below = "addi", expression[1], ("addi", expression[2], -1)
        return affine_value(scope, ("floordivsi", below, expression[2]), inputs)
    if (_is_size(a) and isinstance(b, int)) or (_is_size(a) and _is_size(b) and name in _ON_SIZES):
        size: Index = getattr(operator, _AFFINE[name])(a, b)
        return size
    return ops.elementwise(_AFFINE[name], scope.tensor(a), scope.tensor(b))


@imports("affine.apply", "affine.min", "affine.max")
def _affine(scope: Scope, op: Operation, *inputs: Item) -> Item:
    results: list[Any] = [affine_value(scope, each, inputs) for each in op["map"].results]
    is_least = op.name == "affine.min"
    if len(results) == 1 or all(map(_is_size, results)):
        least: Item = reduce(ix.minimum if is_least else ix.maximum, results)
        return least
    return reduce(ops.minimum if is_least else ops.maximum, map(scope.tensor, results))


@imports("cf.assert")
def _assert(scope: Scope, op: Operation, condition: Item) -> None:
    holds = scope.where_taken(scope.tensor(condition, DType.bool_), 1)
    array = match.constant(match.unbroadcast(holds))
    if array is None or not array.all():
        every = ops.reduce_all(ops.broadcast_to(holds, scope.counts), "min")
        passed = ops.read_size(ops.cast(every, DType.i64), "passed", 0, 1)
        ops.require(passed, "eq", 1, f"an assertion failed: {op['msg']}")
