"""The fused operators that ONNX Runtime's optimizers put into transformer exports.

The onnx package has no schemas for them, so these signatures are their schemas.
"""

from collections.abc import Sequence

from treadle.errors import ModelError
from treadle.frontends.onnx.operators import normalization
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.formulas import activations
from treadle.graph.formulas.attention import join_heads, scaled, split_heads, with_past
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, total
from treadle.ir.operations import INTEGERS

_EPSILON = 1e-12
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


@operator("com.microsoft.FusedMatMul", since=1)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, batch_follows: int, transposed: int) -> Value:
        x = ops.move_axis(x, 0, -2) if batch_follows else x
        return ops.swap_axes(x, -1, -2) if transposed and len(x.shape) > 1 else x

    y = ops.matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return ops.mul(y, alpha)


@operator("SimplifiedLayerNormalization", since=1)
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """ONNX Runtime puts this one in the standard domain."""
    return normalization.rms_normalization(
        x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type
    )


def _normalized(x: Value, scale: Value, shift: Value | None, epsilon: float) -> Value:
    return normalization.layer_normalization(x, scale, shift, epsilon=epsilon, outputs=1)[0]


@operator("com.microsoft.SkipLayerNormalization", since=1, in_f32=True)
def skip_layer_normalization(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = _EPSILON,
) -> Sequence[Value | None]:
    """The two outputs in the middle are statistics for training."""
    x = _plus(_plus(x, bias), skip)
    return _normalized(x, scale, shift, epsilon), None, None, x


@operator("com.microsoft.SkipSimplifiedLayerNormalization", since=1, in_f32=True)
def skip_simplified_layer_normalization(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = _EPSILON
) -> Sequence[Value | None]:
    x = _plus(_plus(x, bias), skip)
    return normalization.rms_normalization(x, scale, epsilon=epsilon), None, None, x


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
    epsilon: float = _EPSILON,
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
    ops.check_rank(mask, "the mask", 1, 3)
    if len(mask.shape) > 1:
        rows = ops.unsqueeze(mask, range(1, 5 - len(mask.shape)))
        ops.broadcast_to(rows, (batch, 1, queries, keys))
        return ops.less(0, rows)
    # Each sequence's end, and after all of those perhaps each one's start.
    (count,) = mask.shape
    message = "a mask of rank 1 must have one or two entries for each of ", batch, " sequences"
    ops.require((count - batch) * (count - 2 * batch), "eq", 0, *message)
    bounds = ops.with_length(ops.cast(mask, DType.i64), 0, 2 * batch, ops.scalar(0))
    ends, starts = (
        ops.reshape(ops.slice_axis(bounds, 0, n * batch, batch), (batch, 1, 1, 1)) for n in (0, 1)
    )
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


@operator("com.microsoft.Attention", since=1, in_f32=True)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASKED,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> Sequence[Value]:
    ops.check_choice("do_rotary", do_rotary, [0])
    ops.check_choice("past_present_share_buffer", past_present_share_buffer, [0])
    ops.check_extents("qkv_hidden_sizes", qkv_hidden_sizes)
    ops.check_rank(x, "the input", 3, 3)
    ops.check_rank(weights, "the tensor of weights", 2, 2)
    widths: Sequence[Index] = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    ops.check_length("qkv_hidden_sizes", widths, 3)
    projected = _cut(_plus(ops.matmul(x, weights), bias), widths, "the projected input")
    q, k, v = (split_heads(each, num_heads) for each in projected)
    if past:
        ops.check_rank(past, "the past", 5, 5)
        past = ops.with_shape(past, (2, *past.shape[1:]), "the past")
        k, v = with_past(k, v, ops.pick(past, 0, 0), ops.pick(past, 0, 1))
    seen = past.shape[3] if past else 0
    y = _attend((q, k, v), seen, mask, attention_bias, mask_filter_value, scale, unidirectional)
    return [y] if outputs == 1 else [y, ops.stack([k, v], 0)]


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
