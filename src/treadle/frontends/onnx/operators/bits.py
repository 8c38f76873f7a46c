"""Operators that read the bits of a number."""

from collections.abc import Sequence

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.onnx.arguments import element_type
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import product

#: The GGUF formats whose blocks hold 32 elements, and the bytes of a block.
_BLOCK_BYTES = {
    "gguf:q4_0": 18,
    "gguf:q4_1": 20,
    "gguf:q5_0": 22,
    "gguf:q5_1": 24,
    "gguf:q8_0": 34,
    "gguf:q8_1": 36,
    "gguf:iq4_nl": 18,
    "gguf:mxfp4": 17,
}
_BLOCK = 32
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _field(bits: Value, start: ops.Operand, width: int) -> Value:
    return ops.elementwise("and", ops.elementwise("shr", bits, start), (1 << width) - 1)


@operator("BitCast", since=26)
def bit_cast(x: Value, *, to: int) -> Value:
    return ops.reinterpret(x, element_type(to))


def _levels(table: Sequence[float], codes: Value) -> Value:
    return ops.take(ops.constant(np.array(table, np.float32)), codes, 0)


def _decode(blocks: Value, kind: str) -> Value:
    """[blocks, 32] in f32, from [blocks, bytes] in i64. A block's codes are its last bytes."""
    length = blocks.shape[1]
    elements = ops.iota(_BLOCK)

    def half(start: int) -> Value:
        low, high = (ops.slice_axis(blocks, 1, start + n, 1) for n in (0, 1))
        bits = ops.cast(ops.add(ops.mul(high, 256), low), DType.u16)
        return ops.cast(ops.reinterpret(bits, DType.f16), DType.f32)

    def spread(start: ops.Operand, byte: Value, shift: Value, width: int) -> Value:
        return _field(ops.take(blocks, ops.add(byte, start), 1), shift, width)

    if kind.startswith("q8"):
        codes = ops.cast(ops.slice_axis(blocks, 1, length - _BLOCK, _BLOCK), DType.i8)
        return ops.mul(half(0), ops.cast(codes, DType.f32))
    codes = spread(length - 16, _field(elements, 0, 4), ops.mul(_field(elements, 4, 1), 4), 4)
    if kind == "iq4_nl":
        return ops.mul(half(0), _levels(_IQ4_LEVELS, codes))
    if kind == "mxfp4":
        scale = _levels([2.0 ** (n - 128) for n in range(256)], ops.slice_axis(blocks, 1, 0, 1))
        return ops.mul(scale, _levels(_TWICE_FP4_LEVELS, codes))
    if kind.startswith("q5"):
        fifth = spread(length - 20, _field(elements, 3, 2), _field(elements, 0, 3), 1)
        codes = ops.add(codes, ops.mul(fifth, 16))
    if kind.endswith("1"):
        return ops.add(ops.mul(half(0), ops.cast(codes, DType.f32)), half(2))
    return ops.mul(half(0), ops.cast(ops.sub(codes, 16 if kind == "q5_0" else 8), DType.f32))


@operator("DequantizePacked", since=29)
def dequantize_packed(
    x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Value:
    ops.check_choice("format", format, _BLOCK_BYTES)
    ops.common_dtype([x], frozenset({DType.u8}), "DequantizePacked")
    if not shape or shape[-1] % _BLOCK:
        raise ModelError(f"the shape {list(shape)} does not end in a multiple of {_BLOCK}")
    count, length = product(ops.checked_shape(shape)) // _BLOCK, _BLOCK_BYTES[format]
    blocks = ops.reshape(ops.with_shape(x, (count * length,), "the payload"), (count, length))
    y = _decode(ops.cast(blocks, DType.i64), format.removeprefix("gguf:"))
    return ops.cast(ops.reshape(y, shape), element_type(output_dtype))
