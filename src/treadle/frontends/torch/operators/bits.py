"""Operators on the bits of numbers."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

from treadle.frontends.torch.registry import Result, as_value, aten
from treadle.graph import ops
from treadle.graph.formulas import arithmetic
from treadle.graph.nodes import Value
from treadle.graph.ops import Operand
from treadle.ir.dtypes import DType

_SIGNED = {1: DType.i8, 2: DType.i16, 4: DType.i32, 8: DType.i64}
_UNSIGNED = {1: DType.u8, 2: DType.u16, 4: DType.u32, 8: DType.u64}


@aten("view.dtype")
def view_bits(result: Result, x: Value, dtype: object) -> Value:
    """Between widths, the low bytes come first."""
    if (old := x.dtype.size) == (new := result.dtype.size):
        return ops.reinterpret(x, result.dtype)
    words, wide = ops.reinterpret(x, _UNSIGNED[old]), _UNSIGNED[max(old, new)]
    parts = max(old, new) // min(old, new)
    shifts = ops.cast(ops.mul(ops.iota(parts), 8 * min(old, new)), wide)
    if new < old:
        words = ops.cast(ops.elementwise("shr", ops.unsqueeze(words, [-1]), shifts), _UNSIGNED[new])
    else:
        words = ops.cast(ops.reshape(words, (*result.shape, parts)), wide)
        words = ops.reduce(ops.elementwise("shl", words, shifts), "add", [-1])
    return ops.reinterpret(ops.reshape(words, result.shape), result.dtype)


@aten("bitwise_left_shift", "__lshift__")
def shift_left(result: Result, x: Operand, count: Operand) -> Value:
    return ops.elementwise("shl", as_value(x, result.dtype), as_value(count, result.dtype))


@aten("bitwise_right_shift", "__rshift__")
def shift_right(result: Result, x: Operand, count: Operand) -> Value:
    return ops.elementwise("shr", as_value(x, result.dtype), as_value(count, result.dtype))


def _bits(x: Value) -> Value:
    return ops.reinterpret(x, _SIGNED[x.dtype.size])


def _has_sign(x: Value) -> Value:
    return ops.less(_bits(x) if x.dtype.is_float else x, 0)


@aten("signbit")
def sign_bit(result: Result, x: Value) -> Value:
    return _has_sign(x)


def _with_sign_of(x: Value, sign: Value) -> Value:
    whole = _SIGNED[x.dtype.size]
    size = ops.elementwise("and", _bits(x), whole.highest)
    top = ops.elementwise("and", _bits(sign), whole.lowest)
    return ops.reinterpret(ops.elementwise("or", size, top), x.dtype)


@aten("copysign")
def copy_sign(result: Result, x: Value, sign: Operand) -> Value:
    return _with_sign_of(as_value(x, result.dtype), as_value(sign, result.dtype))


@aten("atan2")
def atan2(result: Result, y: Value, x: Value) -> Value:
    y, x = as_value(y, result.wide), as_value(x, result.wide)
    rise, run = ops.absolute(y), ops.absolute(x)
    # This settles 0 / 0, and the quotient of two infinities.
    even = ops.cast(ops.less(0, run), x.dtype)
    angle = arithmetic.atan(ops.where(ops.equal(rise, run), even, ops.div(rise, run)))
    return _with_sign_of(ops.where(_has_sign(x), ops.sub(math.pi, angle), angle), y)


@aten("nextafter")
def next_after(result: Result, x: Value, toward: Value) -> Value:
    x, toward = as_value(x, result.dtype), as_value(toward, result.dtype)
    one = ops.scalar(1, _SIGNED[x.dtype.size])
    grows = ops.equal(ops.less(x, toward), ops.less(0, x))
    moved = ops.reinterpret(ops.add(_bits(x), ops.where(grows, one, -1)), x.dtype)
    moved = ops.where(ops.equal(x, 0), _with_sign_of(ops.reinterpret(one, x.dtype), toward), moved)
    moved = ops.where(ops.equal(x, toward), toward, moved)
    return ops.where(ops.either(ops.is_nan(x), ops.is_nan(toward)), math.nan, moved)


@aten("frexp")
def frexp(result: Result, x: Value) -> list[Value]:
    """In f64, where only an f64 can be subnormal."""
    x = ops.cast(x, DType.f64)
    is_tiny = ops.less(ops.absolute(x), sys.float_info.min)
    bits = _bits(ops.where(is_tiny, ops.mul(x, 2.0**64), x))
    field = ops.elementwise("and", ops.elementwise("shr", bits, 52), 0x7FF)
    fraction = ops.reinterpret(
        ops.add(bits, ops.elementwise("shl", ops.sub(1022, field), 52)), x.dtype
    )
    exponent = ops.sub(field, ops.where(is_tiny, 1022 + 64, 1022))
    stays = ops.either(ops.equal(x, 0), ops.equal(field, 0x7FF))
    return [ops.where(stays, x, fraction), ops.where(stays, 0, exponent)]


@aten("gcd")
def gcd(result: Result, a: Value, b: Value) -> Value:
    def tested(a: Value, b: Value) -> list[Value]:
        return [ops.reduce_all(ops.cast(b, DType.bool_), "max"), a, b]

    def step(state: Sequence[Value]) -> list[Value]:
        _, a, b = state
        return tested(ops.where(ops.equal(b, 0), a, b), ops.elementwise("rem", a, b))

    a, b = (ops.broadcast_to(ops.absolute(as_value(x, result.dtype)), result.shape) for x in (a, b))
    return ops.loop(tested(a, b), step)[1]


@aten("lcm")
def lcm(result: Result, a: Value, b: Value) -> Value:
    part = ops.div(as_value(a, result.dtype), gcd(result, a, b))
    return ops.absolute(ops.mul(part, as_value(b, result.dtype)))
