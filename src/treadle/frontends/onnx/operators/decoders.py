"""ONNX Runtime's operators for decoders, as onnxruntime-genai's builder writes them."""

import math
from collections.abc import Sequence

from treadle.errors import ModelError
from treadle.frontends.onnx.arguments import unsupported
from treadle.frontends.onnx.registry import operator
from treadle.graph import nodes as g
from treadle.graph import ops
from treadle.graph.formulas.decoding import Paging, Rotation
from treadle.graph.nodes import Value
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index

_FLOATS = frozenset({DType.f32, DType.f16, DType.bf16})


@operator("com.microsoft.RotaryEmbedding", since=1, in_f32=True)
def rotary_embedding(
    x: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """Positions of rank 1 are that of the first token. `is_packed_batching` only lifts a limit.

    ONNX Runtime reads `scale`, and does nothing with it.
    """
    ops.common_dtype([x], _FLOATS, "a rotary embedding")
    ops.check_rank(x, "the input", 3, 4)
    ops.check_rank(cosines, "cos_cache", 2, 2)
    ops.check_extents("num_heads and rotary_embedding_dim", [num_heads, rotary_embedding_dim], 0)
    rows = x if len(x.shape) == 3 else ops.swap_axes(x, 1, 2)
    (batch, length, *_), width = rows.shape, _fixed(ix.product(rows.shape[2:]))
    heads = rows.shape[2] if len(x.shape) == 4 else num_heads
    size = width // _fixed(heads) if heads else 2 * _fixed(cosines.shape[1])
    positions = ops.checked_within(positions, cosines.shape[0] - 1, "position_ids")
    if len(positions.shape) < 2:
        later = ops.add(ops.reshape(positions, ()), ops.iota(length))
        positions = ops.checked_within(later, cosines.shape[0] - 1, "the positions")
    positions = ops.reshape(ops.broadcast_to(positions, (batch, length)), [batch * length])
    turn = _rotation(cosines, sines, positions, size, interleaved, rotary_embedding_dim)
    y = ops.reshape(
        turn(ops.reshape(rows, (batch * length, width // _fixed(size), size))), rows.shape
    )
    return y if len(x.shape) == 3 else ops.swap_axes(y, 1, 2)


@operator("com.microsoft.GroupQueryAttention", since=1)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_gains: Value | None = None,
    k_gains: Value | None = None,
    query_lengths: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> Sequence[Value]:
    """Each sequence's cache is one page. A first prompt may be padded on the right."""
    if k_scale or v_scale or kv_cache_bit_width or {k_quant_type, v_quant_type} != {"NONE"}:
        raise unsupported("a quantized cache")
    ops.check_choice("qk_output", qk_output, [0, 1, 2])
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    (batch, length, _), size = query.shape, _fixed(q.shape[2])
    window = None if local_window_size == -1 else local_window_size
    total = ops.read_count(total_length, "total_sequence_length")
    ops.require(length, "le", total, "it has ", length, " new tokens, but ", total, " in all")
    pasts = _pasts(past_key, past_value, query.dtype, (batch, kv_num_heads, 0, size))
    room = pasts[0].shape[2]
    most = total if sliding_window_cache else ix.minimum(total, room + length)
    stop = _checked_lengths(ops.with_shape(last_positions, (batch,), "seqlens_k"), most)
    if query_lengths:
        counts = ops.with_shape(query_lengths, (batch,), "query_seqlens")
        query_lengths = ops.checked_within(counts, length, "query_seqlens")
    start = ops.maximum(ops.sub(stop, query_lengths or length), 0)

    q = _normalized(q, q_gains, q_norm_epsilon or qk_norm_epsilon)
    k = _normalized(k, k_gains, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if not (cosines and sines):
            raise ModelError("it has do_rotary, and so needs cos_cache and sin_cache")
        ops.check_rank(cosines, "cos_cache", 2, 2)
        ops.require(total, "le", cosines.shape[0], "cos_cache is too short for ", total, " tokens")
        positions = Paging.consecutive(start, length, total).positions
        if position_ids:
            is_prompt = ops.equal(ops.scalar(length), -1 if query_lengths else total)
            given = _given_positions(position_ids, (batch, length), is_prompt)
            positions = ops.checked_within(given, cosines.shape[0] - 1, "position_ids")
        turn = _rotation(cosines, sines, positions, size, rotary_interleaved)
        q, k = turn(q), turn(k)

    capacity, first_row = ix.maximum(room, total), start
    if sliding_window_cache:
        if not window:
            raise ModelError("it has sliding_window_cache, and so needs a local_window_size")
        ops.require(window, "le", room, "a cache of ", room, f" cannot hold a window of {window}")
        capacity, first_row = room + length, ops.sub(start, _evicted(start, room, window))
    where = Paging.consecutive(first_row, length, capacity)
    presents = [
        where.append(ops.with_length(past, 2, capacity, ops.scalar(0, past.dtype)), new)
        for past, new in zip(pasts, (k, v), strict=True)
    ]
    op = g.CachedAttention(scale or 1 / math.sqrt(size), window, softcap if softcap > 0 else None)
    extras: list[Value] = []
    if attention_bias or head_sink or smooth_softmax == 1 or qk_output or not causal:
        # No kernel over a cache has these.
        if sliding_window_cache and (attention_bias or qk_output):
            raise unsupported("attention_bias or output_qk beside a sliding_window_cache")
        count = capacity if sliding_window_cache else total
        rows = ops.reshape(where.positions, (batch, 1, length, 1))
        last = rows if causal else ops.reshape(ops.sub(stop, 1), (batch, 1, 1, 1))
        sinks = head_sink or (ops.full((num_heads,), 0, DType.f32) if smooth_softmax == 1 else None)
        keys, values = (ops.slice_axis(each, 2, 0, count) for each in presents)
        y, *scores = _spelled_out(op, q, keys, values, last, length, attention_bias, sinks)
        extras += [ops.cast(scores[qk_output - 1], query.dtype)] if qk_output else []
    else:
        y = where.attention(op, q, *presents)
    y = ops.reshape(y, (batch, length, num_heads * size))
    if sliding_window_cache and window:
        dropped = ops.sub(_evicted(stop, room, window), _evicted(start, room, window))
        presents = [_rows_from(each, dropped, room) for each in presents]
    return ops.cast(y, query.dtype), *presents, *extras


def _given_positions(ids: Value, shape: tuple[Index, Index], is_prompt: Value) -> Value:
    """All the sequences of a first prompt count on from the very first number."""
    ids = ops.cast(ops.with_shape(ids, shape, "position_ids"), DType.i64)
    flat = ops.reshape(ids, [ix.product(shape)])
    first = ops.with_length(flat, 0, 1, ops.scalar(0))
    return ops.reshape(ops.where(is_prompt, ops.add(first, ops.iota(shape[1])), ids), flat.shape)


def _spelled_out(
    op: g.CachedAttention,
    q: Value,
    keys: Value,
    values: Value,
    last: Value,
    length: Index,
    bias: Value | None,
    sinks: Value | None,
) -> tuple[Value, Value, Value]:
    """The result, the scores and their softmax. A query sees the keys up to its `last`.

    A head's sink is the score of one more key, whose value is zero.
    """
    (batch, groups, count, size), heads = keys.shape, q.shape[1]
    grouped, shape = (batch, groups, heads // groups * length), (batch, heads, length, count)
    q = ops.swap_axes(ops.reshape(q, (batch, length, heads, size)), 1, 2)
    keys, values = (ops.cast(each, DType.f32) for each in (keys, values))
    products = ops.matmul(ops.reshape(q, (*grouped, size)), ops.swap_axes(keys, 2, 3))
    scores = ops.mul(ops.reshape(products, shape), op.scale)
    if op.cap:
        scores = ops.mul(ops.elementwise("tanh", ops.div(scores, op.cap)), op.cap)
    if bias:
        ops.check_rank(bias, "attention_bias", 4, 4)
        scores = ops.add(scores, ops.broadcast_to(ops.cast(bias, DType.f32), shape))
    keep = ops.less_equal(ops.iota(count), last)
    if op.window:
        keep = ops.both(keep, ops.less(ops.sub(last, op.window), ops.iota(count)))
    seen = ops.where(keep, scores, -math.inf)
    if sinks:
        sinks = ops.cast(ops.with_shape(sinks, (heads,), "head_sink"), DType.f32)
        seen = ops.concat(
            [seen, ops.broadcast_to(ops.unsqueeze(sinks, [1, 2]), (*shape[:3], 1))], 3
        )
    weights = ops.slice_axis(ops.softmax(seen), 3, 0, count)
    y = ops.matmul(ops.reshape(weights, (*grouped, count)), values)
    y = ops.swap_axes(ops.reshape(y, (batch, heads, length, size)), 1, 2)
    return y, ops.where(keep, scores, 0), weights


def _heads(
    query: Value, key: Value | None, value: Value | None, heads: int, kv_heads: int
) -> list[Value]:
    """Queries, keys and values as f32 [tokens, heads, size]. The first may hold all three."""
    ops.check_extents("the numbers of heads", [heads, kv_heads])
    ops.check_rank(query, "the query", 3, 3)
    ops.common_dtype([x for x in (query, key, value) if x], _FLOATS, "attention")
    if bool(key) != bool(value):
        raise ModelError("it has only one of key and value")
    counts, (batch, length, width) = (heads, kv_heads, kv_heads), query.shape
    size = _fixed(width // (heads if key else sum(counts)))

    def split(x: Value, count: int, what: str) -> Value:
        x = ops.with_shape(x, (batch, length, count * size), what)
        return ops.reshape(ops.cast(x, DType.f32), (batch * length, count, size))

    if key and value:
        return [*map(split, (query, key, value), counts, ("the query", "the key", "the value"))]
    whole = split(query, sum(counts), "the packed query")
    return [ops.slice_axis(whole, 1, sum(counts[:n]), count) for n, count in enumerate(counts)]


def _pasts(key: Value | None, value: Value | None, dtype: DType, empty: ix.Shape) -> list[Value]:
    if not (key and value):
        if key or value:
            raise ModelError("it has only one of past_key and past_value")
        return [ops.full(empty, 0, dtype)] * 2
    ops.common_dtype([key, value], _FLOATS, "a cache")
    ops.check_rank(key, "past_key", 4, 4)
    shape = ops.replaced(empty, 2, key.shape[2])
    return [ops.with_shape(key, shape, "past_key"), ops.with_shape(value, shape, "past_value")]


def _checked_lengths(last_positions: Value, most: Index) -> Value:
    """A GPU may check them late. Till then a wrong one must not replace the rows of the past."""
    last = ops.checked_within(last_positions, most - 1, "seqlens_k")
    return ops.where(ops.less(last, 0), most, ops.add(ops.minimum(last, most - 1), 1))


def _normalized(x: Value, gains: Value | None, epsilon: float) -> Value:
    if not gains:
        return x
    gains = ops.with_shape(ops.cast(gains, x.dtype), x.shape[2:], "the weight of a head's norm")
    return ops.mul(ops.normalize(x, 2, epsilon, centered=False), gains)


def _rotation(
    cosines: Value, sines: Value, positions: Value, size: int, interleaved: int, width: int = 0
) -> Rotation:
    sines, pairs = ops.with_shape(sines, cosines.shape, "sin_cache"), cosines.shape[1]
    ops.require(width // 2, "le", pairs, "cos_cache ", cosines.shape, f" cannot rotate {width}")
    cos, sin = (
        ops.cast(ops.take(ops.slice_axis(x, 1, 0, width // 2 or pairs), positions, 0), DType.f32)
        for x in (cosines, sines)
    )
    return Rotation.of(cos, sin, size, interleaved=bool(interleaved))


def _evicted(tokens: Value, room: Index, window: int) -> Value:
    """How many of so many tokens have left a cache, which drops all that it can when it is full."""
    step = room - window + 1
    return ops.mul(ops.div(ops.add(ops.maximum(ops.sub(tokens, room), 0), step - 1), step), step)


def _rows_from(cache: Value, first: Value, count: Index) -> Value:
    batch, heads, capacity, size = cache.shape
    rows = ops.minimum(ops.add(ops.unsqueeze(first, [1, 2]), ops.iota(count)), capacity - 1)
    at = ops.ravel([ops.iota(batch, 0, 3), ops.iota(heads, 1, 3), rows], cache.shape[:3])
    return ops.take(ops.reshape(cache, (batch * heads * capacity, size)), at, 0)


def _fixed(size: Index) -> int:
    if not isinstance(size, int) or size < 1:
        raise ModelError(f"its heads must have a fixed, positive number and size, not {size}")
    return size
