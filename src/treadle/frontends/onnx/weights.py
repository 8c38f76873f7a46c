"""Quantized constants as packed weights, which no pass expands."""

from __future__ import annotations

import math

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.onnx.codes import Codes
from treadle.graph import match, ops
from treadle.graph.blocks import GRANULE, BlockFormat, BlockMatrix, Blocks, identity_of
from treadle.graph.folding import MAX_FOLDED
from treadle.graph.nodes import Value
from treadle.ir.dtypes import Array, DType

SCALE_DTYPES = frozenset({DType.f16, DType.bf16, DType.f32})
#: Shorter channels, such as a depthwise filter's, are mostly padding and scales when packed.
_SHORTEST_CHANNEL = 64


def named(x: Value | Codes, role: str) -> str:
    """An operand, for an error."""
    if isinstance(x, Codes):
        return f"{role}, '{x.name}',"
    return f"{role}, '{x.node.sources[0]}'," if x.node and x.node.sources else role


def array_of(x: Value) -> Array | None:
    array, shape = match.constant(x), match.static(x.shape)
    return None if array is None or shape is None else np.broadcast_to(array, shape)


def codes_of(x: Value | Codes) -> Codes | None:
    """If it is a constant of bytes or of narrower integers."""
    if isinstance(x, Codes):
        return x
    array = array_of(x) if x.dtype in (DType.i8, DType.u8) else None
    return None if array is None or not x.node else Codes.of_bytes("".join(x.node.sources), array)


def check_shape(x: Value | Codes, role: str, shape: tuple[int, ...], reason: str) -> None:
    if x.shape != shape:
        raise ModelError(
            f"{named(x, role)} has the shape {list(x.shape)}, but {reason} needs {list(shape)}"
        )


def matrix_of(
    codes: Codes, axis: int, block: int, scales: Array, zero_points: Array | int
) -> BlockMatrix:
    """The lines along an axis as rows. A block of 0 is a whole line.

    Scales and zero points are [rows, blocks]. Zero points are floats, or else count as
    `codes.unsigned` does.
    """
    length = codes.shape[axis]
    whole = -(-length // 32) * 32
    block = min(block or whole, whole)
    dtype, zeros = DType.of(scales), np.asarray(zero_points)
    if (zeros == (zero := zeros.flat[0])).all() and float(zero) in range(1 << codes.bits):
        form = BlockFormat(codes.bits, block, dtype, int(zero))
    else:
        is_whole = DType.of(zeros).is_integer
        form = BlockFormat(
            codes.bits,
            block,
            dtype if is_whole else DType.f32,
            has_zero_points=is_whole,
            has_offsets=not is_whole,
        )

    def read(rows: Array) -> Blocks:
        lines = codes.lines(axis, rows)
        if padding := form.padded(length) - length:
            lines = np.pad(lines, [(0, 0), (0, padding)])
        own = scales[rows].astype(form.dtype.numpy, copy=False)
        if form.has_offsets:
            return Blocks(form, lines, own, -own * zeros[rows].astype(np.float32))
        return Blocks(form, lines, own, zero_points=zeros[rows] if form.has_zero_points else None)

    identity = codes.identity(axis), _identity(scales), _identity(zeros)
    return BlockMatrix(form, (len(scales), length), read, identity)


def _identity(numbers: Array) -> object:
    """Each subgraph may have its own copy of the one scale of a whole tensor."""
    is_one = all(
        step == 0 or size == 1 for step, size in zip(numbers.strides, numbers.shape, strict=True)
    )
    return numbers.flat[0].tobytes() if is_one else identity_of(numbers)


def dequantized(
    codes: Codes, scales: Array, zero_points: Codes | None, axis: int, block: int
) -> Value | None:
    """What DequantizeLinear makes of valid operands, in f32. None where packing gains nothing."""
    rank = len(codes.shape)
    if rank < 2 or math.prod(codes.shape) <= MAX_FOLDED or block % GRANULE:
        return None
    zeros = zero_points.unsigned() if zero_points else np.array(codes.bias, np.uint8)
    if block:
        moved = [np.moveaxis(np.broadcast_to(x, scales.shape), axis, -1) for x in (scales, zeros)]
        matrix = matrix_of(codes, axis, block, *(x.reshape(-1, x.shape[-1]) for x in moved))
        lines = ops.reshape(ops.packed(matrix), (*moved[0].shape[:-1], codes.shape[axis]))
        return ops.move_axis(lines, -1, axis)

    is_uniform = scales.size == zeros.size == 1
    by_columns = not is_uniform and axis == rank - 1
    flat = codes.flattened(rank - 1 if by_columns else 1)

    def channels(along: int) -> BlockMatrix | None:
        if flat.shape[along] < _SHORTEST_CHANNEL:
            return None
        shape = flat.shape[1 - along], 1
        each = (np.broadcast_to(x.reshape(-1, 1), shape) for x in (scales, zeros))
        return matrix_of(flat, along, 0, *each)

    rows = channels(1) if is_uniform or axis == 0 else None
    columns = channels(0) if by_columns or (is_uniform and rank == 2) else None
    if rows:
        return ops.reshape(ops.packed(rows, columns), codes.shape)
    return ops.reshape(ops.swap_axes(ops.packed(columns), 0, 1), codes.shape) if columns else None
