"""The steps around an attention: its heads, its cache, its scale and its mask."""

from __future__ import annotations

import math

from treadle.errors import ModelError
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType


def split_heads(x: Value, heads: int | None) -> Value:
    """[batch, heads, tokens, size], from that or from [batch, tokens, heads * size]."""
    ops.check_rank(x, "an input", 3, 4)
    if len(x.shape) == 4:
        return ops.with_shape(x, ops.replaced(x.shape, 1, heads or x.shape[1]), "an input")
    if heads is None:
        raise ModelError("its inputs have rank 3, so it needs their numbers of heads")
    ops.check_extents("the number of heads", [heads])
    return ops.swap_axes(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def join_heads(x: Value) -> Value:
    batch, heads, tokens, size = x.shape
    return ops.reshape(ops.swap_axes(x, 1, 2), (batch, tokens, heads * size))


def with_past(
    k: Value, v: Value, past_k: Value | None, past_v: Value | None
) -> tuple[Value, Value]:
    if past_k and past_v:
        return ops.concat([past_k, k], 2), ops.concat([past_v, v], 2)
    if past_k or past_v:
        raise ModelError("it has only one of past_key and past_value")
    return k, v


def scaled(q: Value, scale: float | None) -> tuple[Value, float]:
    """The queries and the scale of their scores, which by default is 1 / sqrt(size)."""
    size = q.shape[-1]
    if scale is not None:
        return q, scale
    if isinstance(size, int):
        return q, 1 / math.sqrt(max(size, 1))
    return ops.div(q, ops.sqrt(ops.scalar(size, q.dtype))), 1.0


def as_bias(keep: Value, dtype: DType) -> Value:
    """ONNX and PyTorch add a mask to the scores, so it does not hide one that is NaN."""
    return ops.where(keep, ops.scalar(0, dtype), -math.inf)
