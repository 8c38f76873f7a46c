"""Floats of 8 and 4 bits and integers of 4 and 2, computed with as the bytes that hold them."""

from __future__ import annotations

import numpy as np

from treadle.frontends.onnx.codes import Codes
from treadle.frontends.onnx.items import Small
from treadle.frontends.onnx.narrow import FLOAT4, NARROW_TYPES
from treadle.frontends.onnx.standard import CODES, TensorProto, numpy_dtype
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType

#: FLOAT8E8M0 of onnx.proto, which is an exponent alone.
_POWER_OF_TWO = 24
INTEGERS = {code: form for code, form in NARROW_TYPES.items() if code != FLOAT4}
FLOATS = frozenset(
    {*range(TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2FNUZ + 1), FLOAT4, _POWER_OF_TWO}
)
TYPES = FLOATS.union(INTEGERS)

_FRACTION_BITS, _BIAS = 23, 127


def type_of(x: Value | Small | Codes) -> int:
    if isinstance(x, Value):
        return CODES[x.dtype]
    if isinstance(x, Small):
        return x.type
    return next(code for code, form in INTEGERS.items() if form == (x.bits, x.is_signed))


def bits_of(x: Small | Codes) -> Value:
    return x.bits if isinstance(x, Small) else ops.constant(np.asarray(x.unsigned() ^ x.bias))


def decoded(x: Value | Small | Codes) -> Value:
    """As f32, or as bytes if it has integers."""
    if isinstance(x, Value):
        return x
    if isinstance(x, Codes):
        return ops.constant(x.integers())
    width, is_signed = NARROW_TYPES.get(x.type, (8, False))
    every = (np.arange(256) % (1 << width)).astype("u1").view(numpy_dtype(x.type))
    table = every.astype("f4" if x.type in FLOATS else "i1" if is_signed else "u1")
    return ops.take(ops.constant(table), ops.cast(x.bits, DType.i64), 0)


def encoded(x: Value, code: int, saturate: bool = True, round_mode: str = "up") -> Small:
    """As `Cast` makes it: integers wrap around, and floats are rounded to the nearest."""
    if code in INTEGERS:
        bits = _integer(x, *INTEGERS[code])
    elif code == _POWER_OF_TWO:
        bits = _exponent(ops.cast(x, DType.f32), saturate, round_mode)
    else:
        bits = _float(ops.cast(x, DType.f32), numpy_dtype(code), saturate)
    return Small(ops.cast(bits, DType.u8), code)


def _integer(x: Value, width: int, is_signed: bool) -> Value:
    """The standard leaves a float that is out of range undefined, and its tests expect 0."""
    whole, least = ops.cast(x, DType.i64), -is_signed << width - 1
    if x.dtype.is_float:
        whole = ops.where(
            ops.equal(ops.clip(whole, least, least + (1 << width) - 1), whole), whole, 0
        )
    return ops.elementwise("and", whole, (1 << width) - 1)


def _float(x: Value, dtype: np.dtype, saturate: bool) -> Value:
    import ml_dtypes  # It takes long, and few models need it.

    facts = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    special = np.array([facts.max, np.inf, np.nan, -0.0], "f4").astype(dtype).view(np.uint8)
    largest, overflow, nan, negative_zero = map(int, special)
    size = ops.minimum(ops.absolute(x), 2 * float(facts.max))
    stored = ops.elementwise("shr", ops.reinterpret(size, DType.i32), _FRACTION_BITS)
    # Subnormal numbers have the least exponent's steps. A carry moves on into the exponent.
    exponent = ops.maximum(ops.sub(stored, _BIAS), int(facts.minexp))
    factor = ops.elementwise("shl", ops.sub(_BIAS + int(facts.nmant), exponent), _FRACTION_BITS)
    steps = ops.elementwise("round", ops.mul(size, ops.reinterpret(factor, DType.f32)))
    bits = ops.mul(ops.sub(exponent, int(facts.minexp)), 1 << facts.nmant)
    bits = ops.add(bits, ops.cast(steps, DType.i32))
    bits = ops.where(ops.less(largest, bits), largest if saturate else overflow, bits)
    signed = ops.where(
        ops.equal(bits, 0), negative_zero, ops.elementwise("or", bits, 1 << facts.bits - 1)
    )
    bits = ops.where(ops.less(ops.reinterpret(x, DType.i32), 0), signed, bits)
    return ops.where(ops.is_nan(x), nan, bits)


def _exponent(x: Value, saturate: bool, round_mode: str) -> Value:
    whole = 1 << _FRACTION_BITS
    carries = {"up": whole - 1, "down": 0, "nearest": whole // 2}
    ops.check_choice("round_mode", round_mode, carries)
    size = ops.cast(ops.reinterpret(ops.absolute(x), DType.i32), DType.i64)
    bits = ops.elementwise("shr", ops.add(size, carries[round_mode]), _FRACTION_BITS)
    bits = ops.minimum(bits, 254) if saturate else ops.where(ops.less(size, whole // 2), 255, bits)
    return ops.where(ops.is_nan(x), 255, bits)
