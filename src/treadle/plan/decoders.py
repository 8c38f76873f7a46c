"""Finds the attentions that read a decoder's past, so that a CPU need not repack it each time."""

from __future__ import annotations

import math

from treadle.graph import match, ops
from treadle.graph import nodes as g
from treadle.graph.liveness import all_nodes, subgraphs
from treadle.graph.nodes import Graph, Node, Value
from treadle.graph.rewrite import rewrite
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Shape, Symbol
from treadle.kernels.elements import view_indices
from treadle.plan.masks import ABSORBING


def find_cached_attentions(graph: Graph) -> Graph:
    """A merged decoder has its caches in the branches of an `If`."""
    graphs = graph, *(inner for node in all_nodes(graph) for inner in subgraphs(node.op))
    has_cache = any(_is_cache(x) for each in graphs for x in each.outputs)
    return rewrite(graph, _as_cached) if has_cache else graph


def _is_cache(x: Value) -> bool:
    """Whether it is the past with new tokens after it."""
    is_present = bool(match.made_by(x, g.Append))
    if match.producer(x) == g.Concat(2):
        past = match.made_by(x, g.Concat)[0]
        is_present = (match.made_by(past, g.Slice) or (past,))[0].node is None
    return is_present and len(x.shape) == 4 and not ix.symbols_of(*x.shape[1::2])


def _as_cached(node: Node) -> Value | None:
    if not isinstance(op := node.op, g.Attention) or len(node.outputs[0].shape) < 4:
        return None
    (q, k, v, *masks), (result,) = node.inputs, node.outputs
    (batch, *axes, length, _), total = q.shape, k.shape[-1]
    if result.dtype is not DType.f32 or ix.symbols_of(*axes):
        return None
    if op.fill is not None and not op.fill <= ABSORBING:
        return None
    heads, tokens = ix.product(axes), batch * length
    keys, values = _cache_behind(k, is_transposed=True), _cache_behind(v, is_transposed=False)
    masks = [match.unbroadcast(each) for each in masks]
    if not (keys and values) or keys.shape[:3] != values.shape[:3]:
        return None
    if any(size != 1 for mask in masks for size in mask.shape[1:-2]):
        return None
    ops.require(ix.minimum(tokens, 1), "le", total, "there are queries, but no keys")
    bias = masks[0] if op.has_bias else ops.full((1,) * len(q.shape), 0, DType.f32)
    if op.fill is not None:
        bias = ops.add(bias, ops.where(masks[-1], 0, ops.scalar(op.fill, DType.f32)))
    bias = ops.broadcast_to(bias, (batch, *[1] * len(axes), length, total))
    bias = ops.reshape(bias, (tokens, total))
    # The kernel skips the keys after the last that is visible, which are half of a prompt's.
    largest = ops.reduce(bias, "max", [1])
    is_hidden = ops.less(bias, ops.sub(largest, g.HIDDEN_BY))
    positions = ops.reshape(
        ops.reduce(ops.where(is_hidden, 0, ops.iota(total)), "max", [1]), [tokens]
    )
    sequences = ops.reshape(ops.broadcast_to(ops.iota(batch, 0, 2), (batch, length)), [tokens])
    rows = ops.reshape(ops.move_axis(q, -2, 1), (tokens, heads, q.shape[-1]))
    inputs = rows, keys, values, ops.iota(batch, 0, 2), sequences, positions, bias
    y = ops.emit(g.CachedAttention(op.scale), inputs, DType.f32, (tokens, heads, v.shape[-1]))
    if op.zero_masked:
        y = ops.where(ops.unsqueeze(ops.equal(largest, -math.inf), [1]), 0, y)
    if op.zero_nan:
        y = ops.where(ops.is_nan(y), 0, y)
    return ops.move_axis(ops.reshape(y, (batch, length, *axes, v.shape[-1])), 1, -2)


def _cache_behind(operand: Value, *, is_transposed: bool) -> Value | None:
    """The cache that an operand is a view of, if that only repeats each head for its group."""
    at = tuple(Symbol("i", 0, size - 1) for size in operand.shape)
    x, indices = operand, _plain(at, operand.shape)
    while not _is_cache(x):
        if x.node is None:
            return None
        is_exact = isinstance(x.node.op, g.Cast) and x.dtype is DType.f32
        viewed = indices if is_exact else view_indices(x.node, indices)
        if viewed is None:
            return None
        x, indices = x.node.inputs[0], viewed
    sequence, *head, row, column = _plain(at, operand.shape)
    heads, size = ix.product(operand.shape[1:-2]), operand.shape[-2 if is_transposed else -1]
    if (
        x.dtype not in (DType.f32, DType.f16, DType.bf16)
        or x.shape[3] != size
        or heads % x.shape[1]
    ):
        return None
    lengths = operand.shape[0], operand.shape[-1 if is_transposed else -2]
    if any(own == 1 != seen for own, seen in zip(x.shape[::2], lengths, strict=True)):
        return None
    group = ix.ravel(head, operand.shape[1:-2]) // (heads // x.shape[1])
    wanted = sequence, group, *((column, row) if is_transposed else (row, column))
    return x if _plain(indices, x.shape) == _plain(wanted, x.shape) else None


def _plain(indices: Shape, shape: Shape) -> Shape:
    return tuple(0 if size == 1 else i for i, size in zip(indices, shape, strict=True))
