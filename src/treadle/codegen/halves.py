"""Conversions of the 16-bit floats, which round to nearest even and keep NaN."""

from __future__ import annotations

from treadle.codegen.math.number import Number, where
from treadle.codegen.rounding import float_bits, rounded
from treadle.ir import expr as ex
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Const, Expr, Type
from treadle.targets.target import Target

HALVES = (DType.f16, DType.bf16)

#: How far the significand of an f16 is from that of an f32, and how their exponents differ.
_SHIFT = 13
_REBIAS = (127 - 15) << 23


def widen(value: Expr, target: Target) -> Expr:
    """An f16 or bf16 as an f32."""
    if isinstance(value, Const):
        return Const(Type(DType.f32, value.type.lanes), rounded(value.value, value.type.dtype))
    if value.type.dtype is DType.f16 and _converts_f16(target):
        return ex.convert(value, DType.f32)
    bits = Number(value).bits().to(DType.u32)
    if value.type.dtype is DType.bf16:
        return (bits << 16).as_float().expr
    magnitude = (bits & 0x7FFF) << _SHIFT
    normal = magnitude + where(magnitude < 0x7C00 << _SHIFT, bits.like(_REBIAS), 2 * _REBIAS)
    subnormal = (bits & 0x3FF).to(DType.i32).to(DType.f32) * 2.0**-24
    result = where(magnitude < 0x400 << _SHIFT, subnormal.bits(), normal)
    return (result | (bits & 0x8000) << 16).as_float().expr


def narrow(value: Expr, dtype: DType, target: Target) -> Expr:
    """A value of any wider dtype as an f16 or bf16."""
    x = Number(value)
    x = _round_to_odd(x) if (x.dtype, dtype) == (DType.f64, DType.f16) else x.to(DType.f32)
    if dtype is DType.f16 and _converts_f16(target):
        return x.to(dtype).expr
    bits = _f16_bits(x) if dtype is DType.f16 else _bf16_bits(x)
    return ex.reinterpret(bits.to(DType.u16).expr, Type(dtype, value.type.lanes))


def _converts_f16(target: Target) -> bool:
    on_cpu = "f16c" in target.features or target.triple.startswith("aarch64")
    return on_cpu or target.family.lower_precision == "f16"


def _round_to_odd(x: Number) -> Number:
    """An f64 as an f32 whose last bit says whether any were lost, so it can be rounded again."""
    lost = (1 << 29) - 1
    sticky = (x.bits() & lost) + lost
    return ((x.bits() | sticky) & ~lost % (1 << 64)).as_float().to(DType.f32)


def _drop_bits(bits: Number, count: int) -> Number:
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def _bf16_bits(x: Number) -> Number:
    return where(x.is_nan(), x.bits() >> 16 | 0x40, _drop_bits(x.bits(), 16))


def _f16_bits(x: Number) -> Number:
    magnitude = abs(x).at_most(65536.0)
    normal = _drop_bits(magnitude.bits() - _REBIAS, _SHIFT)
    # Beside 0.5, the last bit of an f32 is worth the smallest f16, so adding it does the rounding.
    subnormal = (magnitude + 0.5).bits() - float_bits(0.5, DType.f32)
    result = where(x.is_nan(), 0x7E00, where(magnitude < 2.0**-14, subnormal, normal))
    return result | x.bits() >> 16 & 0x8000
