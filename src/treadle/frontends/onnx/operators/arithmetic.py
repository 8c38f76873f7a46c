"""Elementwise arithmetic, comparisons, logic and conversions."""

import functools
import math

from treadle.errors import ModelError
from treadle.frontends.onnx.arguments import check_choice, constant_int, element_type
from treadle.frontends.onnx.registry import operator
from treadle.graph import match, ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.operations import FLOATS, NUMBERS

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


@operator("IsNaN", since=9)
def is_nan(x: Value) -> Value:
    return ops.is_nan(x)


@operator("IsInf", since=10)
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    ops.common_dtype([x], FLOATS, "IsInf")
    found = ops.full(x.shape, False, DType.bool_)
    if detect_negative:
        found = ops.either(found, ops.equal(x, -math.inf))
    return ops.either(found, ops.equal(x, math.inf)) if detect_positive else found


@operator("BitShift", since=11)
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    return ops.elementwise("shl" if direction == "LEFT" else "shr", x, count)


@operator("Mod", since=10)
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    check_choice("fmod", fmod, (0, 1))
    ops.common_dtype([a, b], NUMBERS, "Mod")
    return ops.elementwise("rem" if fmod else "mod", a, b)


@operator("Pow", since=7, in_f32=True)
def power(x: Value, exponent: Value) -> Value:
    ops.common_dtype([x], NUMBERS, "Pow")
    ops.common_dtype([exponent], NUMBERS, "Pow")
    if (count := match.uniform(exponent)) in (1, 2, 3):
        x = ops.broadcast_to(x, ops.broadcast_shapes(x.shape, exponent.shape))
        return functools.reduce(ops.mul, [x] * int(count))
    if x.dtype.is_integer and exponent.dtype.is_integer:
        return _integer_power(x, ops.cast(exponent, DType.i64))
    dtype = x.dtype if x.dtype.is_float and exponent.dtype is not DType.f64 else DType.f64
    return ops.cast(ops.elementwise("pow", ops.cast(x, dtype), ops.cast(exponent, dtype)), x.dtype)


def _integer_power(x: Value, exponent: Value) -> Value:
    """By repeated squaring, because a float cannot hold every i64.

    Six bits of the exponent are enough: a higher power overflows unless x is -1, 0 or 1.
    """
    result, factor = ops.scalar(1, x.dtype), x
    for bit in range(6):
        unset = ops.equal(ops.elementwise("and", exponent, 1 << bit), 0)
        result, factor = ops.where(unset, result, ops.mul(result, factor)), ops.square(factor)
    beyond = ops.either(ops.less(exponent, 0), ops.less(63, exponent))
    return ops.where(ops.both(beyond, ops.elementwise("ne", ops.absolute(x), 1)), 0, result)


@operator("Tan", since=7, in_f32=True)
def tan(x: Value) -> Value:
    return ops.div(ops.elementwise("sin", x), ops.elementwise("cos", x))


def _angle(sine: Value, cosine: Value) -> Value:
    """The angle in [0, pi/2] whose sine and cosine are in this ratio. Neither is negative."""
    ratio = ops.div(ops.minimum(sine, cosine), ops.maximum(sine, cosine))
    # The first guess is within 0.005, and each step cubes the error.
    angle = ops.div(ratio, ops.add(ops.mul(ops.square(ratio), 0.28), 1))
    for _ in range(2 if ratio.dtype is DType.f64 else 1):
        s, c = ops.elementwise("sin", angle), ops.elementwise("cos", angle)
        step = ops.div(ops.sub(ops.mul(ratio, c), s), ops.add(c, ops.mul(ratio, s)))
        angle = ops.add(angle, step)
    return ops.where(ops.less(cosine, sine), ops.sub(math.pi / 2, angle), angle)


def _odd(x: Value, magnitude: Value) -> Value:
    return ops.where(ops.less(x, 0), ops.neg(magnitude), magnitude)


def _other_leg(x: Value) -> Value:
    return ops.sqrt(ops.mul(ops.sub(1, x), ops.add(1, x)))


@operator("Atan", since=7, in_f32=True)
def atan(x: Value) -> Value:
    return _odd(x, _angle(ops.absolute(x), ops.scalar(1, x.dtype)))


@operator("Asin", since=7, in_f32=True)
def asin(x: Value) -> Value:
    return _odd(x, _angle(ops.absolute(x), _other_leg(x)))


@operator("Acos", since=7, in_f32=True)
def acos(x: Value) -> Value:
    angle = _angle(_other_leg(x), ops.absolute(x))
    return ops.where(ops.less(x, 0), ops.sub(math.pi, angle), angle)


def _half_exp(x: Value) -> Value:
    """exp(x) / 2, which is finite for a little longer than exp(x)."""
    root = ops.exp(ops.mul(x, 0.5))
    return ops.mul(ops.mul(root, 0.5), root)


@operator("Sinh", since=9, in_f32=True)
def sinh(x: Value) -> Value:
    size = ops.absolute(x)
    return _odd(x, ops.mul(_half_exp(size), ops.neg(ops.elementwise("expm1", ops.mul(size, -2)))))


@operator("Cosh", since=9, in_f32=True)
def cosh(x: Value) -> Value:
    half = _half_exp(ops.absolute(x))
    return ops.add(half, ops.div(0.25, half))


def _log1p_or_log_twice(small: Value, x: Value) -> Value:
    """log(1 + small), which is log(2x) to the last bit well before x * x overflows."""
    return ops.where(
        ops.less(1e9, x), ops.add(ops.log(x), math.log(2)), ops.elementwise("log1p", small)
    )


@operator("Asinh", since=9, in_f32=True)
def asinh(x: Value) -> Value:
    size, square = ops.absolute(x), ops.square(x)
    excess = ops.div(square, ops.add(ops.sqrt(ops.add(square, 1)), 1))
    return _odd(x, _log1p_or_log_twice(ops.add(size, excess), size))


@operator("Acosh", since=9, in_f32=True)
def acosh(x: Value) -> Value:
    less_one = ops.sub(x, 1)
    root = ops.mul(ops.sqrt(less_one), ops.sqrt(ops.add(x, 1)))
    return _log1p_or_log_twice(ops.add(less_one, root), x)


@operator("Atanh", since=9, in_f32=True)
def atanh(x: Value) -> Value:
    up, down = ops.elementwise("log1p", x), ops.elementwise("log1p", ops.neg(x))
    return ops.mul(ops.sub(up, down), 0.5)


@operator("Cast", since=6)
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern only 8-bit floats, which `element_type` refuses."""
    return ops.cast(x, element_type(to))


@operator("CastLike", since=15)
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern only 8-bit floats, which no tensor can be."""
    return ops.cast(x, like.dtype)


@operator("Identity", since=1)
def identity(x: Value) -> Value:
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
            raise ModelError("it is in training mode; export the model for inference")
    return x, ops.full(x.shape, True, DType.bool_)
