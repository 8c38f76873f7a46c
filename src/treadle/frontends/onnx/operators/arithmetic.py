"""Elementwise arithmetic, comparisons, logic and conversions."""

import functools

from treadle.errors import ModelError
from treadle.frontends.onnx import small
from treadle.frontends.onnx.arguments import constant_int, element_type
from treadle.frontends.onnx.codes import Codes
from treadle.frontends.onnx.items import Item, Small
from treadle.frontends.onnx.registry import operator
from treadle.graph import match, ops
from treadle.graph.formulas import arithmetic
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.operations import NUMBERS

#: Operators that are one operation of the graph: their first opset, and that operation.
_DIRECT = {
    "Abs": (1, "abs"),
    "Add": (7, "add"),
    "And": (7, "and"),
    "BitwiseAnd": (18, "and"),
    "BitwiseNot": (18, "not"),
    "BitwiseOr": (18, "or"),
    "BitwiseXor": (18, "xor"),
    "Ceil": (1, "ceil"),
    "Cos": (7, "cos"),
    "Div": (7, "div"),
    "Equal": (7, "eq"),
    "Erf": (9, "erf"),
    "Exp": (1, "exp"),
    "Expm1": (29, "expm1"),
    "Floor": (1, "floor"),
    "Less": (7, "lt"),
    "LessOrEqual": (12, "le"),
    "Log": (1, "log"),
    "Log1p": (29, "log1p"),
    "Mul": (7, "mul"),
    "Neg": (1, "neg"),
    "Not": (1, "not"),
    "Or": (7, "or"),
    "Round": (11, "round"),
    "Sigmoid": (1, "sigmoid"),
    "Sin": (7, "sin"),
    "Sqrt": (1, "sqrt"),
    "Sub": (7, "sub"),
    "Tanh": (1, "tanh"),
    "Where": (9, "select"),
    "Xor": (7, "xor"),
}
for _name, (_since, _function) in _DIRECT.items():
    operator(_name, since=_since)(functools.partial(ops.elementwise, _function))

operator("IsNaN", since=9)(ops.is_nan)
operator("IsInf", since=10)(arithmetic.is_inf)
operator("Pow", since=7, in_f32=True)(arithmetic.power)
operator("Tan", since=7, in_f32=True)(arithmetic.tan)
operator("Atan", since=7, in_f32=True)(arithmetic.atan)
operator("Asin", since=7, in_f32=True)(arithmetic.asin)
operator("Acos", since=7, in_f32=True)(arithmetic.acos)
operator("Sinh", since=9, in_f32=True)(arithmetic.sinh)
operator("Cosh", since=9, in_f32=True)(arithmetic.cosh)
operator("Asinh", since=9, in_f32=True)(arithmetic.asinh)
operator("Acosh", since=9, in_f32=True)(arithmetic.acosh)
operator("Atanh", since=9, in_f32=True)(arithmetic.atanh)


@operator("Greater", since=7)
def greater(a: Value, b: Value) -> Value:
    return ops.less(b, a)


@operator("GreaterOrEqual", since=12)
def greater_or_equal(a: Value, b: Value) -> Value:
    return ops.less_equal(b, a)


@operator("Max", since=1)
def largest(*xs: Value) -> Value:
    return functools.reduce(ops.maximum, xs)


@operator("Min", since=1)
def smallest(*xs: Value) -> Value:
    return functools.reduce(ops.minimum, xs)


@operator("Sum", since=1)
def total(*xs: Value) -> Value:
    return functools.reduce(ops.add, xs)


@operator("Mean", since=1, in_f32=True)
def mean(*xs: Value) -> Value:
    if xs[0].dtype.is_integer:
        shape = ops.broadcast_shapes(*(x.shape for x in xs))
        return ops.reshape(
            ops.mean(ops.stack([ops.broadcast_to(x, shape) for x in xs], 0), [0]), shape
        )
    return ops.div(total(*xs), len(xs))


@operator("Reciprocal", since=1)
def reciprocal(x: Value) -> Value:
    return ops.div(1, x)


@operator("Sign", since=9)
def sign(x: Value) -> Value:
    positive = ops.where(ops.less(0, x), 1, x)
    return ops.where(ops.less(x, 0), -1, positive) if x.dtype.lowest < 0 else positive


@operator("BitShift", since=11)
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    ops.check_choice("direction", direction, ("LEFT", "RIGHT"))
    return ops.elementwise("shl" if direction == "LEFT" else "shr", x, count)


@operator("Mod", since=10)
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    ops.check_choice("fmod", fmod, (0, 1))
    ops.common_dtype([a, b], NUMBERS, "Mod")
    return ops.elementwise("rem" if fmod else "mod", a, b)


@operator("Cast", since=6, small=True)
def cast(
    x: Value | Small | Codes, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> Value | Small:
    if to in small.TYPES:
        return small.encoded(small.decoded(x), to, bool(saturate), round_mode)
    return ops.cast(small.decoded(x), element_type(to))


@operator("CastLike", since=15, small=True)
def cast_like(
    x: Value | Small | Codes,
    like: Value | Small | Codes,
    *,
    saturate: int = 1,
    round_mode: str = "up",
) -> Value | Small:
    if isinstance(like, Value):
        return ops.cast(small.decoded(x), like.dtype)
    return cast(x, to=small.type_of(like), saturate=saturate, round_mode=round_mode)


@operator("Identity", since=1, containers=True, small=True)
def identity(x: Item) -> Item:
    return x


@operator("Dropout", since=7)
def dropout_by_attribute(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    """Outside training nothing is dropped, whatever the `ratio`. The mask has the data's type."""
    return x, ops.full(x.shape, 1, x.dtype)


@operator("Dropout", since=10)
def dropout(
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> tuple[Value, Value]:
    """`ratio` and `seed` concern only training."""
    if training and not (rate and match.uniform(rate) == 0):
        drops = ops.both(training, ops.cast(rate, DType.bool_)) if rate else training
        if constant_int(ops.cast(drops, DType.i64), "whether it drops anything"):
            raise ModelError("it is in training mode, and only inference is supported")
    return x, ops.full(x.shape, True, DType.bool_)
