"""Attention and rotary position embeddings."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from treadle.errors import ModelError
from treadle.frontends.onnx.arguments import element_type
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.formulas.attention import as_bias, join_heads, scaled, split_heads, with_past
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, maximum
from treadle.ir.operations import FLOATS


def _grouped(x: Value, shape: Shape, kv_heads: Index) -> Value:
    """A tensor that broadcasts to `shape`, with its heads split by the key that they share."""
    ops.check_rank(x, "the mask", 0, 4)
    ops.broadcast_to(x, shape)
    batch, heads, *rest = (1,) * (4 - len(x.shape)) + x.shape
    if heads == 1:
        return ops.reshape(x, (batch, 1, 1, *rest))
    x = ops.broadcast_to(x, (batch, shape[1], *rest))
    return ops.reshape(x, (batch, kv_heads, shape[1] // maximum(kv_heads, 1), *rest))


@operator("Attention", since=23)
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    outputs: int,
) -> Sequence[Value]:
    dtype, is_joined = ops.common_dtype([q, k], FLOATS, "Attention"), len(q.shape) == 3
    ops.check_choice("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    ops.check_extents("the window", [left_window_size, right_window_size], -1)
    if lengths and past_key:
        raise ModelError("it has both nonpad_kv_seqlen and past_key")
    q, k, v = (
        split_heads(q, q_num_heads),
        split_heads(k, kv_num_heads),
        split_heads(v, kv_num_heads),
    )
    k, v = present = with_past(k, v, past_key, past_value)
    # The softmax is at least as precise as it is asked to be.
    asked = element_type(softmax_precision) if softmax_precision else dtype
    wide = DType.f64 if DType.f64 in (dtype, asked, v.dtype) else DType.f32
    (batch, heads, queries, _), (_, kv_heads, keys, _) = q.shape, k.shape
    offset = ops.scalar(past_key.shape[2] if past_key else 0)
    columns, allowed, bias = ops.iota(keys), [], None
    if lengths:
        lengths = ops.reshape(
            ops.with_shape(lengths, (batch,), "nonpad_kv_seqlen"), (batch, 1, 1, 1)
        )
        offset = ops.sub(lengths, queries)
        allowed.append(ops.less(columns, lengths))
    ahead = ops.sub(columns, ops.add(ops.iota(queries, 0, 2), offset))
    if is_causal or right_window_size >= 0:
        allowed.append(ops.less_equal(ahead, 0 if is_causal else right_window_size))
    if left_window_size >= 0:
        allowed.append(ops.less_equal(-left_window_size, ahead))
    if mask and mask.dtype is DType.bool_:
        allowed.append(_filled_up(mask, keys, 0))
    elif mask:
        bias = _filled_up(ops.cast(mask, wide), keys, -math.inf)
    shape = batch, heads, queries, keys
    if allowed:
        hidden = as_bias(functools.reduce(ops.both, allowed), wide)
        bias = ops.add(bias, hidden) if bias else hidden
    bias = bias and _grouped(bias, shape, kv_heads)
    q, factor = scaled(_grouped(ops.cast(q, wide), q.shape, kv_heads), scale)
    k, v = (ops.unsqueeze(ops.cast(each, wide), [2]) for each in (ops.swap_axes(k, 2, 3), v))
    # Every query sees the first key unless something other than causality hides it.
    sees_any = _sees_any(bias) if bias and (mask or lengths or left_window_size >= 0) else None
    extra = []
    if softcap or outputs == 4:
        stages = _stages(ops.mul(ops.matmul(q, k), factor), softcap, bias, sees_any)
        y, extra = ops.matmul(stages[3], v), [ops.reshape(stages[qk_matmul_output_mode], shape)]
    else:
        y = ops.attention(q, k, v, factor, bias, None)
        y = ops.where(sees_any, y, 0) if sees_any else y
    y = ops.cast(ops.reshape(y, (batch, heads, queries, y.shape[-1])), dtype)
    return [join_heads(y) if is_joined else y, *present, *(ops.cast(x, dtype) for x in extra)]


def _filled_up(mask: Value, keys: Index, fill: float) -> Value:
    """A mask may be shorter than the keys, and hides the rest of them."""
    ops.check_rank(mask, "the mask", 1, 4)
    ops.require(mask.shape[-1], "le", keys, "the mask ", mask.shape, " exceeds ", keys, " keys")
    return ops.with_length(mask, len(mask.shape) - 1, keys, ops.scalar(fill, mask.dtype))


def _sees_any(bias: Value) -> Value:
    """Taken from the masks, and not from NaN in the result, so that NaN in the data stays NaN."""
    return ops.reduce(ops.invert(ops.equal(bias, -math.inf)), "max", [-1])


def _stages(
    scores: Value, softcap: float, bias: Value | None, sees_any: Value | None
) -> list[Value]:
    """The scores as they are, capped, masked, and as weights."""
    capped = (
        ops.mul(ops.elementwise("tanh", ops.div(scores, softcap)), softcap) if softcap else scores
    )
    masked = ops.add(capped, bias) if bias else capped
    weights = ops.softmax(masked)
    return [scores, capped, masked, ops.where(sees_any, weights, 0) if sees_any else weights]


@operator("RotaryEmbedding", since=23, in_f32=True)
def rotary_embedding(
    x: Value,
    cosines: Value,
    sines: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = split_heads(x, num_heads)
    batch, _, tokens, size = heads.shape
    width = rotary_embedding_dim or size
    ops.check_extents("rotary_embedding_dim", [rotary_embedding_dim], 0)
    ops.require(width, "le", size, "it cannot rotate ", width, " of a head's ", size, " elements")
    ops.require(width % 2, "eq", 0, "it cannot rotate an odd number of elements, ", width)
    half = width // 2
    cosines, sines = (
        ops.unsqueeze(
            ops.broadcast_to(
                ops.gather(t, positions, 0) if positions else t, (batch, tokens, half)
            ),
            [1],
        )
        for t in (cosines, sines)
    )
    step, second = (2, 1) if interleaved else (1, half)
    a, b = (ops.slice_axis(heads, 3, start, half, step) for start in (0, second))
    real = ops.sub(ops.mul(cosines, a), ops.mul(sines, b))
    imaginary = ops.add(ops.mul(sines, a), ops.mul(cosines, b))
    pieces = [real, imaginary]
    if interleaved:
        pieces = [ops.reshape(ops.stack(pieces, 4), (*heads.shape[:3], 2 * half))]
    y = ops.concat([*pieces, ops.slice_axis(heads, 3, 2 * half, size - 2 * half)], 3)
    return join_heads(y) if len(x.shape) == 3 else y
