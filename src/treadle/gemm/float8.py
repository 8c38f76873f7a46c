"""rocBLAS's 8-bit floats in loop IR. They have no infinity, and what would be -0 is NaN."""

from __future__ import annotations

from treadle.gemm.elements import Element
from treadle.ir import expr as ex
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Expr, Type

_SIGN, _F32_NAN = 0x80, 0x7FC00000


def _as(value: Expr, dtype: DType) -> Expr:
    return ex.reinterpret(value, Type(dtype, value.type.lanes))


def decode(b: Builder, element: Element, codes: Expr) -> Expr:
    """As bf16, exactly. In an f32's place the bits are right but for the exponent's bias."""
    info, codes = element.limits, b.let(ex.convert(codes, DType.u32))
    magnitude = ex.apply("shl", ex.apply("and", codes, _SIGN - 1), 23 - info.nmant)
    sign = ex.apply("shl", ex.apply("and", codes, _SIGN), 24)
    value = ex.mul(_as(ex.apply("or", magnitude, sign), DType.f32), 2.0 ** (126 + info.minexp))
    bits = ex.select(ex.apply("ne", codes, _SIGN), _as(value, DType.u32), _F32_NAN)
    return _as(ex.convert(ex.apply("shr", bits, 16), DType.u16), DType.bf16)


def encode(b: Builder, element: Element, value: Expr, noise: Expr | None) -> Expr:
    """To the nearest, or down after adding `noise` steps. A finite f32 saturates, as in rocBLAS."""
    info, value = element.limits, b.let(value)
    size = b.let(ex.apply("min", ex.apply("abs", value), float(info.max)))
    least = 127 + info.minexp
    exponent = b.let(ex.apply("max", ex.apply("shr", _as(size, DType.u32), 23), least))
    per_step = _as(ex.apply("shl", ex.sub(254 + info.nmant, exponent), 23), DType.f32)
    steps = ex.mul(size, per_step)
    whole = ex.apply("floor", ex.add(steps, noise)) if noise else ex.apply("round", steps)
    first = ex.apply("shl", ex.sub(exponent, least), info.nmant)
    code = b.let(ex.add(first, ex.convert(whole, DType.u32)))
    is_negative = ex.apply("and", ex.apply("lt", value, 0), ex.apply("ne", code, 0))
    signed = ex.select(is_negative, ex.apply("or", code, _SIGN), code)
    is_finite = ex.apply("lt", ex.apply("abs", value), float("inf"))
    return ex.convert(ex.select(is_finite, signed, _SIGN), DType.u8)


def noise(b: Builder, seed: Expr, position: Expr) -> Expr:
    """An f32 in [0, 1), from two u32, by MurmurHash3's finalizer."""
    bits = b.let(ex.add(ex.mul(position, 0x9E3779B9), seed))
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = b.let(ex.mul(ex.apply("xor", bits, ex.apply("shr", bits, shift)), factor))
    return ex.mul(ex.convert(ex.apply("shr", bits, 16), DType.f32), 2.0**-16)
