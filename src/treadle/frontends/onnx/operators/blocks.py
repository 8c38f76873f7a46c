"""ONNX Runtime's operators on weights that are quantized in blocks.

The onnx package has no schemas for them, so these signatures are their schemas.
"""

import math
from dataclasses import replace
from itertools import accumulate
from operator import mul

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.onnx.codes import Codes
from treadle.frontends.onnx.operators.quantized import dequantize
from treadle.frontends.onnx.registry import operator
from treadle.frontends.onnx.weights import (
    SCALE_DTYPES,
    array_of,
    check_shape,
    codes_of,
    matrix_of,
    named,
)
from treadle.graph import ops
from treadle.graph.blocks import GRANULE, BlockFormat, BlockMatrix, Blocks
from treadle.graph.nodes import Value
from treadle.ir.dtypes import Array, DType
from treadle.ir.operations import INTEGERS

_BYTES = frozenset({DType.u8})
#: The `accuracy_level` that lets activations be rounded to int8.
_INT8_ACCURACY = 4
_FP4_SIZES = tuple(n / 12 for n in (0, 1 / 16, 8, 12, 4, 6, 2, 3))
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
#: By `quant_type`.
_BNB4_TABLES = (*_FP4_SIZES, *(-size for size in _FP4_SIZES)), _NF4


def _check_block_size(block_size: int, weights: Value | Codes) -> None:
    if not GRANULE <= block_size <= 1 << 24 or block_size & block_size - 1:
        raise ModelError(
            f"the block size of {named(weights, 'its weights')} is {block_size}, but must be a "
            f"power of 2 from {GRANULE} to 2^24"
        )


def _check_bits(bits: int, weights: Value | Codes) -> None:
    if bits not in (2, 4, 8):
        raise ModelError(f"{named(weights, 'its weights')} have {bits} bits, and not 2, 4 or 8")


def _constant(
    x: Value, role: str, dtypes: frozenset[DType], shape: tuple[int, ...], reason: str
) -> Array:
    """Exporters flatten these operands in several ways, so axes may be joined or split."""
    ops.common_dtype([x], dtypes, named(x, role))
    if (array := array_of(x)) is None:
        raise ops.NotConstantError(f"{role} must be constant", x)
    given, needed = ({1, *accumulate(each, mul)} for each in (array.shape, shape))
    if array.size != math.prod(shape) or not (given <= needed or needed <= given):
        check_shape(x, role, shape, reason)
    return array.reshape(shape)


def _widened(a: Value, depth: int) -> Value:
    ops.common_dtype([a], SCALE_DTYPES, "a product by quantized weights")
    ops.check_rank(a, "A", 1)
    return ops.cast(ops.with_shape(a, (*a.shape[:-1], depth), "A"), DType.f32)


@operator("com.microsoft.MatMulNBits", since=1)
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    _check_block_size(block_size, b)
    _check_bits(bits, b)
    ops.check_extents("K and N", [K, N])
    if weight_prepacked:
        raise ModelError(
            f"{named(b, 'its weights')} are in the layout of one GPU's kernel",
            "Quantize the model again without prepacking.",
        )
    count, reason = -(-K // block_size), f"{N} by {K} in {bits}-bit blocks of {block_size}"
    data = _constant(b, "its weights", _BYTES, (N, count, block_size * bits // 8), reason)
    factors = _constant(scales, "its scales", SCALE_DTYPES, (N, count), reason)
    zeros: Array | int = 1 << bits - 1
    if zero_points and zero_points.dtype is DType.u8:
        rows = _constant(zero_points, "its zero points", _BYTES, (N, -(-count * bits // 8)), reason)
        zeros = Codes.of_rows("", (N, count), bits, rows).unsigned()
    elif zero_points:
        zeros = _constant(zero_points, "its zero points", SCALE_DTYPES, (N, count), reason)
    matrix = matrix_of(Codes.of_rows("", (N, K), bits, data), 1, block_size, factors, zeros)
    x = _widened(a, K)
    if g_idx:
        x, matrix = _in_block_order(x, matrix, g_idx, count)
    if accuracy_level == _INT8_ACCURACY:
        matrix = matrix.with_byte_activations()
    y = ops.matmul(x, ops.swap_axes(ops.packed(matrix), 0, 1))
    if bias:
        check_shape(bias, "its bias", (N,), reason)
        y = ops.add(y, ops.cast(bias, DType.f32))
    return ops.cast(y, a.dtype)


def _in_block_order(
    x: Value, matrix: BlockMatrix, g_idx: Value, count: int
) -> tuple[Value, BlockMatrix]:
    """`g_idx` gives each position of the sum its block. Sorted by that, blocks are runs again."""
    (rows, depth), block = matrix.shape, matrix.format.block
    padded = matrix.format.padded(depth)
    shape = (padded,) if g_idx.shape == (padded,) else (depth,)
    owners = _constant(g_idx, "its g_idx", INTEGERS, shape, f"a sum of {depth}")[:depth]
    if owners.min() < 0 or owners.max() >= count:
        raise ModelError(f"{named(g_idx, 'its g_idx')} must be from 0 to {count - 1}")
    if np.array_equal(owners, np.arange(depth) // block):
        return x, matrix
    members = (np.flatnonzero(owners == owner) for owner in range(count))
    # A block with more or fewer members than its size becomes whole ones, with gaps marked -1.
    order = np.concatenate([np.pad(m, (0, -len(m) % block), constant_values=-1) for m in members])
    sources = owners[order[::block]]

    def read(chosen: Array) -> Blocks:
        old = matrix.read(chosen)
        per_block = (old.scales, old.offsets, old.zero_points)
        moved = (None if each is None else each[:, sources] for each in per_block)
        return Blocks(old.format, old.codes[:, order], *moved)

    x = ops.take(x, ops.constant(order.clip(0)), len(x.shape) - 1)
    x = ops.where(ops.constant(order >= 0), x, 0)
    return x, BlockMatrix(matrix.format, (rows, len(order)), read)


@operator("com.microsoft.MatMulBnb4", since=1)
def matmul_bnb4(
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    """Blocks run on from one row to the next, and a byte's first weight is in its high bits.

    `training_mode` changes no result.
    """
    _check_block_size(block_size, b)
    ops.check_extents("K and N", [K, N])
    if quant_type not in (0, 1):
        raise ModelError(f"quant_type is {quant_type}, and not 0 for FP4 or 1 for NF4")
    reason = f"{N} by {K} in 4-bit blocks of {block_size}"
    data = _constant(b, "its weights", _BYTES, (-(-N * K // 2),), reason)
    scales = _constant(absmax, "its absmax", SCALE_DTYPES, (-(-N * K // block_size),), reason)
    table, block = _BNB4_TABLES[quant_type], math.gcd(K, block_size)

    def codes_in(part: Array) -> Array:
        return np.stack([part >> 4, part & 15], -1).reshape(*part.shape[:-1], -1)

    def read(rows: Array) -> Blocks:
        starts = rows[:, None] * K + np.arange(0, K, block)
        return Blocks(form, codes_in(data.reshape(N, -1)[rows]), scales[starts // block_size])

    if block >= GRANULE:
        form = BlockFormat(4, block, absmax.dtype, table=table)
        weights = ops.packed(BlockMatrix(form, (N, K), read))
    else:
        levels = np.array(table, np.float32)[codes_in(data)[: N * K]]
        factors = scales.astype(np.float32)[np.arange(N * K) // block_size]
        weights = ops.constant((levels * factors).reshape(N, K))
    weights = ops.swap_axes(weights, 0, 1) if transB else weights
    return ops.cast(ops.matmul(_widened(a, K if transB else N), weights), a.dtype)


@operator("com.microsoft.GatherBlockQuantized", since=1, narrow=(0, 3))
def gather_block_quantized(
    data: Value | Codes,
    indices: Value,
    scales: Value,
    zero_points: Value | Codes | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Unlike Gather, it gives zeros for an index that is out of range."""
    _check_block_size(block_size, data)
    ops.common_dtype([indices], INTEGERS, "indexing")
    gather_axis = ops.checked_axis(gather_axis, len(data.shape))
    if isinstance(data, Value):
        data, zero_points = _from_bytes(data, zero_points, bits, scales)
    table = dequantize(data, scales, zero_points, axis=quantize_axis, block_size=block_size)
    size, indices = table.shape[gather_axis], ops.cast(indices, DType.i64)
    ops.require(1, "le", size, "there is nothing to gather from ", table.shape)
    indices = ops.where(ops.less(indices, 0), ops.add(indices, size), indices)
    inside = ops.both(ops.less_equal(0, indices), ops.less(indices, size))
    taken = ops.take(table, ops.where(inside, indices, 0), gather_axis)
    trailing = [1] * (len(table.shape) - gather_axis - 1)
    return ops.where(ops.reshape(inside, (*inside.shape, *trailing)), taken, 0)


def _from_bytes(
    data: Value, zero_points: Value | Codes | None, bits: int, scales: Value
) -> tuple[Codes, Codes]:
    """Bytes that hold several integers along their last axis."""
    _check_bits(bits, data)
    ops.common_dtype([data], _BYTES, named(data, "its data"))
    ops.check_rank(scales, named(scales, "its scales"), len(data.shape), len(data.shape))
    if (stored := codes_of(data)) is None:
        raise ops.NotConstantError("its data must be constant", data)
    if (factors := array_of(scales)) is None:
        raise ops.NotConstantError("its scales must be constant", scales)
    per_byte, (*outer, blocks) = 8 // bits, factors.shape
    shape = *stored.shape[:-1], stored.shape[-1] * per_byte
    codes = replace(stored, shape=shape, bits=bits, per_byte=per_byte)
    if zero_points is None:
        middle = np.broadcast_to(np.uint8(1 << bits - 1), factors.shape)
        return codes, Codes("", factors.shape, bits, False, middle)
    if isinstance(zero_points, Codes):
        raise ModelError(f"{named(zero_points, 'its zero points')} must be bytes, as its data are")
    packed = *outer, -(-blocks // per_byte)
    rows = _constant(zero_points, "its zero points", _BYTES, packed, "one for each scale")
    return codes, Codes("", factors.shape, bits, False, rows, per_byte)
