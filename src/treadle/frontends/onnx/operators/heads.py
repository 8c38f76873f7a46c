"""The attention operators that ONNX Runtime's optimizers put into transformer exports.

The onnx package has no schemas for them, so these signatures are their schemas.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.onnx.operators.microsoft import plus
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.formulas.attention import join_heads, scaled, split_heads, with_past
from treadle.graph.formulas.decoding import Rotation
from treadle.graph.nodes import Value
from treadle.graph.sizes import is_nonzero
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, maximum, total
from treadle.ir.operations import INTEGERS

_MASKED = -10000.0
_ROTARY_BASE = 10000.0


def _visible(mask: Value, batch: Index, queries: Index, keys: Index) -> Value:
    """Which keys each query may see, from any of the forms that a mask can have."""
    ops.common_dtype([mask], INTEGERS, "a mask")
    ops.check_rank(mask, "the mask", 1, 4)
    if len(mask.shape) == 4:
        # It has a row and a column for every position that the model could have.
        for size in mask.shape[2:]:
            ops.require(
                keys, "le", size, "the mask ", mask.shape, " is too small for ", keys, " keys"
            )
        ops.require(queries, "le", keys, "a mask of rank 4 needs a key for each query")
        mask = ops.slice_axis(ops.slice_axis(mask, 2, keys - queries, queries), 3, 0, keys)
    if len(mask.shape) > 1:
        rows = ops.unsqueeze(mask, range(1, 5 - len(mask.shape)))
        ops.broadcast_to(rows, (batch, 1, queries, keys))
        # One entry for all keys shifts their scores alike, which changes nothing.
        return ops.less(0, rows) if rows.shape[3] != 1 else ops.scalar(True, DType.bool_)
    # Each sequence's end. After those may come each one's start, or offsets that add nothing.
    (count,) = mask.shape
    others = [is_nonzero(count - each) for each in (batch, 2 * batch, 3 * batch + 2)]
    message = "a mask of rank 1 has ", count, " entries, which does not suit ", batch, " sequences"
    ops.require(total(others), "le", 2, *message)
    bounds = ops.with_length(ops.cast(mask, DType.i64), 0, 2 * batch, ops.scalar(0))
    ends, starts = (
        ops.reshape(ops.slice_axis(bounds, 0, n * batch, batch), (batch, 1, 1, 1)) for n in (0, 1)
    )
    starts = ops.mul(starts, 1 - others[1])
    return ops.both(ops.less_equal(starts, ops.iota(keys)), ops.less(ops.iota(keys), ends))


def _attend(
    inputs: Sequence[Value],
    past: Index,
    mask: Value | None,
    bias: Value | None,
    masked: float,
    scale: float,
    unidirectional: int,
) -> tuple[Value, Value]:
    """The result, and the scores before the softmax."""
    q, k, v = inputs
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    if mask:
        penalty = ops.where(_visible(mask, batch, queries, keys), 0, ops.scalar(masked, q.dtype))
        bias = ops.add(bias, penalty) if bias else penalty
    keep = None
    if unidirectional and queries != 1:
        keep = ops.less_equal(ops.iota(keys), ops.add(ops.iota(queries, 0, 2), past))
    q, scale = scaled(q, scale or None)
    y = join_heads(ops.attention(q, ops.swap_axes(k, 2, 3), v, scale, bias, keep))
    scores = plus(ops.mul(ops.matmul(q, ops.swap_axes(k, 2, 3)), scale), bias)
    return y, ops.where(keep, scores, float(np.finfo(q.dtype.numpy).min)) if keep else scores


def _used_length(buffer: Value, used: Value, new: Index) -> Index:
    """Of a cache that keeps its size, along its last axis but one."""
    length, room = ops.read_count(used, "past_sequence_length"), buffer.shape[-2]
    ops.require(length + new, "le", room, "a cache of ", room, " cannot hold ", length + new)
    return length


def _written(buffer: Value, rows: Value) -> Value:
    """The cache, with these as its first rows."""
    axis, count = len(rows.shape) - 2, rows.shape[-2]
    rest = ops.slice_axis(buffer, axis, count, maximum(buffer.shape[axis] - count, 0))
    return ops.with_shape(ops.concat([rows, rest], axis), buffer.shape, "the present")


def _first_keys(mask: Value | None, keys: Index) -> Value | None:
    """Beside a cache that keeps its size, a mask may be as wide as that."""
    if not mask or len(mask.shape) != 2:
        return mask
    ops.require(keys, "le", mask.shape[1], "the mask ", mask.shape, " lacks keys: ", keys)
    return ops.slice_axis(mask, 1, 0, keys)


def _rotated(x: Value, first: Index, width: int) -> Value:
    """As GPT-NeoX does it, for [batch, heads, tokens, size]."""
    batch, heads, tokens, size = x.shape
    if not isinstance(size, int):
        raise ModelError(f"it has do_rotary, so its heads must have a fixed size, not {size}")
    width = width or size
    ops.require(width, "le", size, f"heads of {size} elements cannot rotate {width}")
    rates = ops.constant(_ROTARY_BASE ** -(np.arange(0, width - 1, 2) / width), x.dtype)
    angles = ops.mul(ops.cast(ops.add(ops.iota(tokens, 0, 2), first), x.dtype), rates)
    turn = Rotation.of(ops.elementwise("cos", angles), ops.elementwise("sin", angles), size)
    rows = turn(ops.reshape(ops.move_axis(x, 2, 0), (tokens, batch * heads, size)))
    return ops.move_axis(ops.reshape(rows, (tokens, batch, heads, size)), 0, 2)


def _of_beams(past: Value, beams: Value) -> Value:
    """`beams` is [batch, beams, positions]: the beam whose past has each of this one's tokens."""
    ops.check_rank(beams, "cache_indirection", 3, 3)
    (rows, heads, length, size), (batch, width, room) = past.shape, beams.shape
    ops.require(batch * width, "eq", rows, "cache_indirection ", beams.shape, " lacks sequences")
    ops.require(length, "le", room, "cache_indirection ", beams.shape, " lacks positions")
    beams = ops.checked_within(ops.slice_axis(beams, 2, 0, length), width - 1, "cache_indirection")
    owners = ops.reshape(ops.add(ops.mul(ops.iota(batch, 0, 3), width), beams), (rows, 1, length))
    places = ops.ravel([owners, ops.iota(heads, 1, 3), ops.iota(length)], past.shape[:3])
    return ops.take(ops.reshape(past, (rows * heads * length, size)), places, 0)


def _cut(x: Value, widths: Sequence[Index], what: str) -> list[Value]:
    x = ops.with_shape(x, (*x.shape[:-1], total(widths)), what)
    axis = len(x.shape) - 1
    return [ops.slice_axis(x, axis, total(widths[:n]), width) for n, width in enumerate(widths)]


def self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASKED,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> Sequence[Value]:
    """`rotary_embedding_dim` means nothing without `do_rotary`."""
    ops.check_extents("rotary_embedding_dim", [rotary_embedding_dim], 0)
    ops.check_extents("qkv_hidden_sizes", qkv_hidden_sizes)
    ops.check_rank(projected, "the input", 3, 3)
    widths: Sequence[Index] = qkv_hidden_sizes or [projected.shape[2] // 3] * 3
    ops.check_length("qkv_hidden_sizes", widths, 3)
    q, k, v = (split_heads(x, num_heads) for x in _cut(projected, widths, "the projected input"))
    buffer = past if past_present_share_buffer else None
    seen: Index = 0
    if past:
        ops.check_rank(past, "the past", 5, 5)
        past, seen = ops.with_shape(past, (2, *past.shape[1:]), "the past"), past.shape[3]
    if buffer:
        if not past_length:
            raise ModelError("it has past_present_share_buffer, and so needs past_sequence_length")
        seen = _used_length(buffer, past_length, k.shape[2])
        mask = _first_keys(mask, seen + k.shape[2])
    if do_rotary:
        q, k = (_rotated(x, seen, rotary_embedding_dim) for x in (q, k))
    if past:
        k, v = with_past(k, v, *(ops.slice_axis(ops.pick(past, 0, n), 2, 0, seen) for n in (0, 1)))
    y, _ = _attend((q, k, v), seen, mask, bias, mask_filter_value, scale, unidirectional)
    if outputs == 1:
        return [y]
    present = ops.stack([k, v], 0)
    return [y, _written(buffer, present) if buffer else present]


@operator("com.microsoft.Attention", since=1, in_f32=True, shares=self_attention)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    **shared: Any,
) -> Sequence[Value]:
    ops.check_rank(weights, "the tensor of weights", 2, 2)
    projected = plus(ops.matmul(x, weights), bias)
    return self_attention(projected, mask, past, attention_bias, past_length, **shared)


def _unpacked(x: Value, count: int) -> list[Value]:
    """From [batch, tokens, heads, count, size], `count` tensors whose heads are joined."""
    ops.check_rank(x, "a packed input", 5, 5)
    batch, tokens, heads, _, size = x.shape
    x = ops.with_shape(x, (batch, tokens, heads, count, size), "a packed input")
    return [ops.reshape(ops.pick(x, 3, n), (batch, tokens, heads * size)) for n in range(count)]


@operator("com.microsoft.MultiHeadAttention", since=1, in_f32=True)
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Sequence[Value]:
    inputs = [q, k, v] if k and v else [q, *_unpacked(k, 2)] if k else _unpacked(q, 3)
    heads = [split_heads(each, num_heads) for each in inputs]
    if bias:
        parts = _cut(bias, [num_heads * each.shape[3] for each in heads], "the bias")
        # Keys and values that come split into heads have been projected, bias and all.
        heads = [
            split_heads(plus(each, part) if len(each.shape) == 3 else each, num_heads)
            for each, part in zip(inputs, parts, strict=True)
        ]
    q, k, v = heads
    for past in filter(None, (past_key, past_value)):
        ops.check_rank(past, "the past", 4, 4)
    seen: Index = past_key.shape[2] if past_key else 0
    if past_key and past_value and past_length:
        seen = _used_length(past_key, past_length, k.shape[2])
        mask = _first_keys(mask, seen + k.shape[2])
        buffers = past_key, ops.with_shape(past_value, (*past_key.shape[:3], v.shape[3]), "a past")
        pasts = [ops.slice_axis(each, 2, 0, seen) for each in buffers]
        present: Sequence[Value] = [*map(_written, buffers, with_past(k, v, *pasts))]
        k, v = with_past(k, v, *(_of_beams(each, beams) if beams else each for each in pasts))
    else:
        present = k, v = with_past(k, v, past_key, past_value)
    y, scores = _attend(
        (q, k, v), seen, mask, attention_bias, mask_filter_value, scale, unidirectional
    )
    return y, *present, scores
