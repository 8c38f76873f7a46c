"""Elementwise operators. They broadcast as NumPy does, and a number takes its partner's dtype."""

from typing import TypeAlias

from treadle.errors import ModelError
from treadle.graph.folding import emit, full, sizes
from treadle.graph.match import Scalar
from treadle.graph.nodes import Cast, Elementwise, Reinterpret, Value
from treadle.graph.ops.checks import common_dtype
from treadle.graph.ops.views import broadcast_shapes, broadcast_to
from treadle.ir.dtypes import DType
from treadle.ir.index import IndexExpr
from treadle.ir.operations import OPERATIONS

Operand: TypeAlias = Value | Scalar | IndexExpr


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else emit(Cast(), [x], dtype, x.shape)


def reinterpret(x: Value, dtype: DType) -> Value:
    """The same bits as another dtype. Every byte but 0 is true."""
    if dtype.size != x.dtype.size:
        raise ModelError(f"{x.dtype} and {dtype} differ in width")
    if dtype is x.dtype or not (dtype.is_float or x.dtype.is_float):
        return cast(x, dtype)
    return emit(Reinterpret(), [x], dtype, x.shape)


def scalar(number: Scalar | IndexExpr, dtype: DType = DType.i64) -> Value:
    if isinstance(number, IndexExpr):
        return cast(sizes([number], ()), dtype)
    return full((), number, dtype)


def elementwise(function: str, *operands: Operand) -> Value:
    """Applies an operation of `ir.operations`."""
    operation = OPERATIONS[function]
    first = 1 if function == "select" else 0
    typed = [each for each in operands[first:] if isinstance(each, Value)]
    dtype = common_dtype(typed, operation.dtypes, function) if typed else DType.i64
    values = [each if isinstance(each, Value) else scalar(each, dtype) for each in operands]
    if function == "select" and values[0].dtype is not DType.bool_:
        raise ModelError(f"a condition must be bool, not {values[0].dtype}")
    shape = broadcast_shapes(*[value.shape for value in values])
    inputs = [broadcast_to(value, shape) for value in values]
    return emit(Elementwise(function), inputs, DType.bool_ if operation.compares else dtype, shape)


def add(a: Operand, b: Operand) -> Value:
    return elementwise("add", a, b)


def sub(a: Operand, b: Operand) -> Value:
    return elementwise("sub", a, b)


def mul(a: Operand, b: Operand) -> Value:
    return elementwise("mul", a, b)


def div(a: Operand, b: Operand) -> Value:
    return elementwise("div", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return elementwise("min", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return elementwise("max", a, b)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def equal(a: Operand, b: Operand) -> Value:
    return elementwise("eq", a, b)


def less(a: Operand, b: Operand) -> Value:
    return elementwise("lt", a, b)


def less_equal(a: Operand, b: Operand) -> Value:
    return elementwise("le", a, b)


def both(a: Value, b: Value) -> Value:
    return elementwise("and", a, b)


def either(a: Value, b: Value) -> Value:
    return elementwise("or", a, b)


def invert(x: Value) -> Value:
    return elementwise("not", x)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return elementwise("select", condition, a, b)


def is_nan(x: Value) -> Value:
    return elementwise("ne", x, x)


def neg(x: Value) -> Value:
    return elementwise("neg", x)


def absolute(x: Value) -> Value:
    return elementwise("abs", x)


def floor(x: Value) -> Value:
    return elementwise("floor", x)


def ceil(x: Value) -> Value:
    return elementwise("ceil", x)


def sqrt(x: Value) -> Value:
    return elementwise("sqrt", x)


def exp(x: Value) -> Value:
    return elementwise("exp", x)


def log(x: Value) -> Value:
    return elementwise("log", x)


def square(x: Value) -> Value:
    return mul(x, x)
