"""The graphs of quantized models and of decoders."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from treadle.graph import ops
from treadle.graph.blocks import BlockFormat, BlockMatrix, Blocks
from treadle.graph.formulas import activations, decoding, windows
from treadle.graph.nodes import Value
from treadle.graph.rounding import converted
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index
from treadle.selftest.tensors import Tensors

#: Two levels of scales, with offsets; codes in two fields; a table; and zero points.
FORMATS = {
    "q4_k": BlockFormat(4, 32, DType.f16, has_offsets=True, sub_bits=6, blocks_per_group=8),
    "q6_k": BlockFormat(6, 16, DType.f16, zero=32, sub_bits=8, blocks_per_group=16),
    "table": BlockFormat(4, 64, DType.f32, table=tuple(n**3 / 64 for n in range(-8, 8))),
    "q8": BlockFormat(8, 128, DType.f32, has_zero_points=True),
}


def _times(x: Value, matrix: BlockMatrix) -> Value:
    return ops.matmul(x, ops.swap_axes(ops.packed(matrix), 0, 1))


def _random_blocks(t: Tensors, form: BlockFormat, rows: int, length: int) -> BlockMatrix:
    def whole(bits: int, span: int, dtype: DType) -> Array:
        return t.random.integers(0, 1 << bits, (rows, length // span)).astype(dtype.numpy)

    fields = {"codes": whole(form.bits, 1, DType.u8)}
    for name in ("scales", "offsets")[: 1 + form.has_offsets]:
        fields[name] = (t.random.random((rows, length // form.group)) / 99).astype(form.dtype.numpy)
        if form.sub_bits:
            fields[f"sub{name}"] = whole(form.sub_bits - 1, form.block, DType.i8)
    if form.has_zero_points:
        fields["zero_points"] = whole(form.bits, form.block, DType.u8)

    def read(chosen: Array) -> Blocks:
        return Blocks(form, **{name: array[chosen] for name, array in fields.items()})

    return BlockMatrix(form, (rows, length), read)


def block_products(t: Tensors, form: BlockFormat, as_bytes: bool) -> Sequence[Value]:
    """One row, a few and many have a kernel each. Rounding these rows to bytes changes nothing."""
    matrix = _random_blocks(t, replace(form, byte_activations=as_bytes), 200, 1024)
    rows = t.random.integers(-127, 128, (70, 1024)).astype(np.float32)
    rows[:, ::16] = 127
    return [_times(t.given(rows[:count] / 64), matrix) for count in (1, 3, 70)]


def byte_products(t: Tensors) -> Sequence[Value]:
    def weights(*shape: int) -> Value:
        return ops.constant(t.random.integers(-127, 128, shape, np.int32))

    def centred(*shape: int) -> Value:
        return ops.sub(ops.cast(t.integers(256, *shape, dtype=DType.u8), DType.i32), 7)

    convolved = windows.conv(centred(1, 32, 19, 19), weights(48, 32, 3, 3), pads=[1] * 4)
    return ops.matmul(centred(70, 300), weights(300, 90)), convolved


def _paging(t: Tensors, tokens: int, past: int) -> tuple[decoding.Paging, Index]:
    """The last tokens of one sequence, whose pages are in no order. Also the number of those."""
    count = (past + tokens) // decoding.PAGE + 1
    length, pages = t.open(tokens), t.open(count)
    positions = t.given(np.arange(past, past + tokens), [length])
    sequences = t.given(np.zeros(tokens, np.int64), [length])
    table = t.given(t.random.permutation(count)[None], [1, t.open(count)])
    return decoding.Paging.of(positions, sequences, table, pages), pages


def cached_attention(t: Tensors, tokens: int, past: int, **options: int) -> Sequence[Value]:
    where, pages = _paging(t, tokens, past)
    q, k, v = (ops.cast(t.floats(*where.slots.shape, heads, 64), DType.f32) for heads in (6, 2, 2))
    cache = t.floats(pages, 4, decoding.PAGE, 64)
    return decoding.attend(q, k, v, cache, where, scale=1 / 8, **options)


def decoder(t: Tensors, tokens: int, width: int) -> Value:
    """A layer of Llama's kind in 4 bits, with heads of 32, between a tied embedding and head."""

    def matrix(rows: int, length: int) -> BlockMatrix:
        weights = t.random.standard_normal((rows, length), np.float32) / np.float32(length**0.5)
        return converted(weights, "q4", "selftest")

    def normalized(x: Value) -> Value:
        return ops.mul(ops.normalize(x, 1, 1e-5, centered=False), ops.add(t.weights(width), 1))

    where, pages = _paging(t, tokens, past=5)
    (length,), heads, embedding = where.slots.shape, width // 32, matrix(96, width)
    angles = ops.mul(ops.unsqueeze(ops.cast(where.positions, DType.f32), [1]), t.weights(16))
    turn = decoding.Rotation.of(ops.elementwise("cos", angles), ops.elementwise("sin", angles), 32)
    x = ops.take(ops.packed(embedding), t.integers(96, length), 0)

    qkv = ops.reshape(_times(normalized(x), matrix(width + 64, width)), (length, heads + 2, 32))
    q, k, v = (ops.slice_axis(qkv, 1, *part) for part in ((0, heads), (heads, 1), (heads + 1, 1)))
    cache = ops.cast(t.floats(pages, 2, decoding.PAGE, 32), DType.f16)
    y, _ = decoding.attend(turn(q), turn(k), v, cache, where, scale=32**-0.5)
    x = ops.add(x, _times(ops.reshape(y, (length, width)), matrix(width, width)))

    both = _times(normalized(x), matrix(2 * width, width))
    gate, up = (ops.slice_axis(both, 1, start, width) for start in (0, width))
    x = ops.add(x, _times(ops.mul(activations.swish(gate), up), matrix(width, width)))
    return _times(normalized(x), embedding)
