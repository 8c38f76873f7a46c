"""The fused operators that ONNX Runtime's optimizers put into transformer exports.

The onnx package has no schemas for them, so these signatures are their schemas.
"""

from collections.abc import Sequence
from typing import Any

from treadle.errors import ModelError
from treadle.frontends.onnx.arguments import as_float
from treadle.frontends.onnx.operators import normalization
from treadle.frontends.onnx.registry import operator
from treadle.frontends.onnx.standard import TensorProto
from treadle.graph import ops
from treadle.graph.formulas import activations
from treadle.graph.formulas.attention import join_heads, scaled, split_heads, with_past
from treadle.graph.formulas.normalization import affine
from treadle.graph.nodes import Value
from treadle.graph.sizes import is_nonzero
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, total
from treadle.ir.operations import INTEGERS

EPSILON = 1e-12
_MASKED = -10000.0


def _plus(x: Value, bias: Value | None) -> Value:
    return ops.add(x, ops.broadcast_to(bias, x.shape)) if bias else x


@operator("com.microsoft.Gelu", since=1)
def gelu(x: Value) -> Value:
    return activations.gelu(x)


@operator("com.microsoft.BiasGelu", since=1, in_f32=True)
def bias_gelu(x: Value, bias: Value) -> Value:
    return activations.gelu(_plus(x, bias))


@operator("com.microsoft.FastGelu", since=1, in_f32=True)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return activations.gelu(_plus(x, bias), approximate="tanh")


@operator("com.microsoft.QuickGelu", since=1, in_f32=True)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha=alpha)


@operator("SimplifiedLayerNormalization", since=1)
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Sequence[Value]:
    """ONNX Runtime puts this one in the standard domain."""
    y = normalization.rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return y, normalization.statistics(x, axis, epsilon, stash_type, centered=False)[1]


def _normalized(x: Value, scale: Value, shift: Value | None, epsilon: float) -> Value:
    return normalization.layer_normalization(x, scale, shift, epsilon=epsilon, outputs=1)[0]


def _skip(inputs: Sequence[Value | None], epsilon: float, centered: bool) -> Sequence[Value]:
    """The result, the mean, the inverse of the deviation, and the sum that was normalized."""
    x, skip, scale, shift, bias = (each and as_float(each) for each in inputs)
    assert x and scale and inputs[0]
    x = _plus(_plus(x, bias), skip)
    y = affine(ops.normalize(x, -1, epsilon, centered=centered), scale, shift)
    statistics = normalization.statistics(x, -1, epsilon, TensorProto.FLOAT, centered=centered)
    return ops.cast(y, inputs[0].dtype), *statistics, ops.cast(x, inputs[0].dtype)


@operator("com.microsoft.SkipLayerNormalization", since=1)
def skip_layer_normalization(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = EPSILON,
) -> Sequence[Value]:
    return _skip([x, skip, scale, shift, bias], epsilon, centered=True)


@operator("com.microsoft.SkipSimplifiedLayerNormalization", since=1)
def skip_simplified_layer_normalization(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = EPSILON
) -> Sequence[Value]:
    return _skip([x, skip, scale, None, bias], epsilon, centered=False)


@operator("com.microsoft.EmbedLayerNormalization", since=1)
def embed_layer_normalization(
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = EPSILON,
    mask_index_type: int = 1,
) -> Sequence[Value]:
    """`mask_index_type` only tells shape inference whether the second output is wanted."""
    ops.check_rank(tokens, "input_ids", 2, 2)
    batch, length = tokens.shape
    x = ops.gather(token_table, tokens, 0)
    x = _plus(x, ops.gather(position_table, positions or ops.iota(length), 0))
    if segments and segment_table:
        x = _plus(x, ops.gather(segment_table, segments, 0))
    elif segments or segment_table:
        raise ModelError("it has only one of segment_ids and segment_embedding")
    is_token = ops.equal(mask, 1) if mask else ops.full((batch, 1), False, DType.bool_)
    counts = ops.reshape(ops.reduce(ops.cast(is_token, DType.i32), "add", [1]), [batch])
    return _normalized(x, scale, shift, epsilon), counts, x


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
) -> Value:
    q, k, v = inputs
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    if mask:
        penalty = ops.where(_visible(mask, batch, queries, keys), 0, ops.scalar(masked, q.dtype))
        bias = ops.add(bias, penalty) if bias else penalty
    keep = None
    if unidirectional and queries != 1:
        keep = ops.less_equal(ops.iota(keys), ops.add(ops.iota(queries, 0, 2), past))
    q, scale = scaled(q, scale or None)
    return join_heads(ops.attention(q, ops.swap_axes(k, 2, 3), v, scale, bias, keep))


def _cut(x: Value, widths: Sequence[Index], what: str) -> list[Value]:
    x = ops.with_shape(x, (*x.shape[:-1], total(widths)), what)
    axis = len(x.shape) - 1
    return [ops.slice_axis(x, axis, total(widths[:n]), width) for n, width in enumerate(widths)]


def self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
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
    ops.check_choice("do_rotary", do_rotary, [0])
    ops.check_choice("past_present_share_buffer", past_present_share_buffer, [0])
    ops.check_extents("qkv_hidden_sizes", qkv_hidden_sizes)
    ops.check_rank(projected, "the input", 3, 3)
    widths: Sequence[Index] = qkv_hidden_sizes or [projected.shape[2] // 3] * 3
    ops.check_length("qkv_hidden_sizes", widths, 3)
    q, k, v = (split_heads(x, num_heads) for x in _cut(projected, widths, "the projected input"))
    if past:
        ops.check_rank(past, "the past", 5, 5)
        past = ops.with_shape(past, (2, *past.shape[1:]), "the past")
        k, v = with_past(k, v, ops.pick(past, 0, 0), ops.pick(past, 0, 1))
    seen = past.shape[3] if past else 0
    y = _attend((q, k, v), seen, mask, bias, mask_filter_value, scale, unidirectional)
    return [y] if outputs == 1 else [y, ops.stack([k, v], 0)]


@operator("com.microsoft.Attention", since=1, in_f32=True, shares=self_attention)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    **shared: Any,
) -> Sequence[Value]:
    ops.check_rank(weights, "the tensor of weights", 2, 2)
    return self_attention(_plus(ops.matmul(x, weights), bias), mask, past, attention_bias, **shared)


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
            split_heads(_plus(each, part) if len(each.shape) == 3 else each, num_heads)
            for each, part in zip(inputs, parts, strict=True)
        ]
    present = with_past(heads[1], heads[2], past_key, past_value)
    seen, operands = past_key.shape[2] if past_key else 0, (heads[0], *present)
    y = _attend(operands, seen, mask, attention_bias, mask_filter_value, scale, unidirectional)
    return y, *present
