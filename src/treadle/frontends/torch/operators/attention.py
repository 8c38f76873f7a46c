"""Attention, and the whole layers that `torch.nn` runs as one operator when it can."""

from __future__ import annotations

import math
from typing import Any

from treadle.errors import ModelError
from treadle.frontends.torch.registry import Result, aten
from treadle.graph import ops
from treadle.graph.formulas.attention import as_bias, join_heads, scaled, split_heads
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType

#: The `mask_type` of a mask that is [batch, keys]. The others broadcast as they are.
_KEY_PADDING = 1


@aten("scaled_dot_product_attention")
def attend(
    result: Result,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = True,
) -> Value:
    if dropout_p:
        raise ModelError("it has dropout, which is for training; call model.eval() first")
    q = ops.broadcast_to(q, (*result.shape[:-1], q.shape[-1]))
    q, scale = scaled(q, scale)
    k, v = (_for_each_head(x, q) for x in (k, v))
    bias, keep = attn_mask, None
    if bias:
        bias = as_bias(bias, q.dtype) if bias.dtype is DType.bool_ else ops.cast(bias, q.dtype)
    if is_causal:
        keep = ops.less_equal(ops.iota(k.shape[-2], 1, 2), ops.iota(q.shape[-2], 0, 2))
        # Only PyTorch's fused kernel overwrites the scores of later keys.
        if not bias and (len(q.shape) != 4 or q.shape[-1] != v.shape[-1]):
            bias, keep = as_bias(keep, q.dtype), None
    return ops.attention(q, ops.swap_axes(k, -1, -2), v, scale, bias, keep, zero_masked=True)


def _for_each_head(x: Value, q: Value) -> Value:
    """Keys or values, repeated for the heads of the queries that share them."""
    if len(x.shape) < 3 or x.shape[-3] in (1, q.shape[-3]):
        return x
    *batch, heads, tokens, size = x.shape
    shape = (*batch, heads, q.shape[-3] // heads, tokens, size)
    return ops.reshape(
        ops.broadcast_to(ops.unsqueeze(x, [-3]), shape), (*batch, q.shape[-3], tokens, size)
    )


@aten("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    result: Result,
    q: Value,
    k: Value,
    v: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    return [attend(result, q, k, v, attn_mask, dropout_p, is_causal, scale)]


@aten("_scaled_dot_product_flash_attention")
def flash_attention_on_gpu(
    result: Result,
    q: Value,
    k: Value,
    v: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> list[Value]:
    """Its causal mask ends at the last key, but PyTorch picks it only for as many as queries."""
    if is_causal:
        ops.require(
            q.shape[-2], "eq", k.shape[-2], "causal flash attention needs as many keys as queries"
        )
    return [attend(result, q, k, v, None, dropout_p, is_causal, scale)]


@aten("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def biased_attention_on_gpu(
    result: Result,
    q: Value,
    k: Value,
    v: Value,
    attn_bias: Value | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> list[Value]:
    return [attend(result, q, k, v, attn_bias, dropout_p, is_causal, scale)]


def _linear(x: Value, weights: Value, bias: Value) -> Value:
    return ops.add(ops.matmul(x, ops.swap_axes(weights, 0, 1)), bias)


@aten("_native_multi_head_attention")
def multi_head_attention(
    result: Result,
    query: Value,
    key: Value,
    value: Value,
    width: int,
    heads: int,
    weights: Value,
    bias: Value,
    out_weights: Value,
    out_bias: Value,
    mask: Value | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> list[Value]:
    """A key is hidden wherever the mask is not zero."""

    def project(x: Value, part: int) -> Value:
        own = (ops.slice_axis(each, 0, part * width, width) for each in (weights, bias))
        return split_heads(_linear(x, *own), heads)

    q, scale = scaled(project(query, 0), None)
    k, v = ops.swap_axes(project(key, 1), -1, -2), project(value, 2)
    if mask and mask_type == _KEY_PADDING and len(mask.shape) == 2:
        mask = ops.unsqueeze(mask, [1, 2])
    keep = mask and ops.invert(ops.cast(mask, DType.bool_))
    y = _linear(join_heads(ops.attention(q, k, v, scale, None, keep)), out_weights, out_bias)
    if not (need_weights and result.wants_more):
        return [y]
    scores = ops.mul(ops.matmul(q, k), scale)
    shares = ops.softmax(ops.where(keep, scores, -math.inf) if keep else scores)
    return [y, ops.squeeze(ops.mean(shares, [1]), [1]) if average_attn_weights else shares]


@aten("_transformer_encoder_layer_fwd")
def encoder_layer(result: Result, x: Value, *arguments: Any) -> Value:
    attention, (use_gelu, norm_first, epsilon) = arguments[:6], arguments[6:9]
    norms, up, down = (arguments[9:11], arguments[11:13]), arguments[13:15], arguments[15:17]
    masks = dict(zip(("mask", "mask_type"), arguments[17:], strict=False))

    def mix(x: Value) -> Value:
        return multi_head_attention(result, x, x, x, *attention, **masks)[0]

    def feed_forward(x: Value) -> Value:
        x = _linear(x, *up)
        return _linear(ops.elementwise("gelu", x) if use_gelu else ops.maximum(x, 0), *down)

    def normalize(x: Value, scale: Value, shift: Value) -> Value:
        return ops.add(ops.mul(ops.normalize(x, -1, epsilon, centered=True), scale), shift)

    for step, norm in zip((mix, feed_forward), norms, strict=True):
        if norm_first:
            x = ops.add(x, step(normalize(x, *norm)))
        else:
            x = normalize(ops.add(x, step(x)), *norm)
    return x
