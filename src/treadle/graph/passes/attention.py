"""Recognises softmax(q @ k) @ v, with the scales, masks and reshapes that exporters add."""

from __future__ import annotations

import math
from dataclasses import replace
from operator import or_

from treadle.frozen import frozen
from treadle.graph import match, ops
from treadle.graph.builder import current, sourced
from treadle.graph.nodes import (
    Attention,
    Broadcast,
    MatMul,
    Node,
    Reshape,
    Slice,
    Softmax,
    Transpose,
    Value,
)
from treadle.graph.rewrite import readers, sources_between

#: The most operations that may lie between the first product and the softmax.
_MAX_DEPTH = 8


@frozen
class _Scores:
    """where(keep, q @ k * scale, fill) + bias"""

    q: Value
    k: Value
    scale: float
    bias: Value | None = None
    keep: Value | None = None
    fill: float | None = None


def recognize_attention(node: Node) -> Value | None:
    if not isinstance(node.op, MatMul):
        return None
    (weights, v), (output,) = node.inputs, node.outputs
    plain = _before_respelling(weights)
    if not _is_activation(v, weights) or not (found := _softmax_input(plain)):
        return None
    logits, zero_nan = found
    scores = _scores(logits, _MAX_DEPTH)
    if scores is None or not 0 < scores.scale < math.inf or scores.q.dtype is not output.dtype:
        return None
    masks = [mask for mask in (scores.bias, scores.keep) if mask]
    # A reshape would hide that a mask is broadcast, so the other operands adapt to its shape.
    batch = (masks[0] if masks else scores.q).shape[:-2]
    with sourced(*sources_between(node, [scores.q, scores.k, v, *masks])):
        k = ops.broadcast_to(scores.k, (*scores.q.shape[:-2], *scores.k.shape[-2:]))
        v = ops.broadcast_to(v, (*weights.shape[:-2], *v.shape[-2:]))
        inputs = [scores.q, k, v, *masks]
        if plain is not weights:
            batch, (rows, keys) = weights.shape[:-2], weights.shape[-2:]
            ends = (rows, k.shape[-2]), (k.shape[-2], keys), (rows, keys), (rows, keys)
            q, k, *masks = (
                ops.broadcast_to(ops.reshape(x, (*plain.shape[:-2], *x.shape[-2:])), (*batch, *end))
                for x, end in zip((scores.q, k, *masks), ends, strict=False)
            )
            inputs = [q, k, v, *masks]
        inputs = [ops.reshape(x, (*batch, *x.shape[-2:])) for x in inputs]
        op = Attention(scores.scale, scores.bias is not None, scores.fill, zero_nan)
        result = ops.emit(op, inputs, output.dtype, (*batch, *output.shape[-2:]))
        return ops.reshape(result, output.shape)


def _is_activation(right: Value, left: Value) -> bool:
    """One matrix of a fixed size for a whole batch is taken for a layer's weights."""
    return len(right.shape) == len(left.shape) or match.static(right.shape) is None


def _before_respelling(value: Value) -> Value:
    """Inputs that name their sizes differently are broadcast and sliced to the same names."""
    op, proves = match.producer(value), current().proves
    if not value.node or not isinstance(op, Broadcast | Slice) or readers(value) > 1:
        return value
    (inner,) = value.node.inputs
    sizes = zip(inner.shape, value.shape, strict=True)
    is_kept = [proves(old, new) and proves(new, old) for old, new in sizes]
    if isinstance(op, Slice):
        is_alike = all(is_kept) and set(op.steps) == {1}
    else:
        is_open = [not isinstance(size, int) for size in inner.shape]
        is_alike = all(is_kept[-2:]) and all(map(or_, is_kept, is_open))
    return _before_respelling(inner) if is_alike else value


def _regrouped(value: Value) -> Value | None:
    """The input of a reshape that changes only the batch axes."""
    inner = match.made_by(value, Reshape)
    return inner[0] if inner and inner[0].shape[-2:] == value.shape[-2:] else None


def _softmax_input(weights: Value) -> tuple[Value, bool] | None:
    """The logits, if nothing else needs the weights, and whether their NaNs become zero."""
    if readers(weights) > 1:
        return None
    if inner := _regrouped(weights):
        return _softmax_input(inner)
    if logits := match.made_by(weights, Softmax):
        return logits[0], False
    if not (choice := match.operands(weights, "select")):
        return None
    is_nan, zero, raw = choice
    # The test for NaN reads the softmax twice, and the select once.
    if match.operands(is_nan, "ne") != (raw, raw) or readers(is_nan) > 1 or readers(raw) > 3:
        return None
    logits = match.made_by(raw, Softmax)
    return (logits[0], True) if logits and match.uniform(zero) == 0 else None


def _scores(value: Value, depth: int) -> _Scores | None:
    if depth == 0 or readers(value) > 1:
        return None
    if pair := match.made_by(value, MatMul):
        # A product with weights is a layer of its own, and has a better kernel.
        if not _is_activation(pair[1], pair[0]) or match.constant(pair[1]) is not None:
            return None
        (q, q_scale), (k, k_scale) = map(_unscaled, pair)
        return _Scores(q, k, q_scale * k_scale)
    if inner := _regrouped(value):
        return _scores(inner, depth - 1)
    if scaling := match.scaling(value):
        scores = _scores(scaling[0], depth - 1)
        return scores and _scaled(scores, scaling[1])
    for inner, bias in match.either_order(value, "add"):
        if scores := _scores(inner, depth - 1):
            return _biased(scores, bias)
    if pair := match.operands(value, "sub"):
        scores = _scores(pair[0], depth - 1)
        return scores and _biased(scores, ops.neg(pair[1]))
    if choice := match.operands(value, "select"):
        for inner, other in (choice[1:], choice[:0:-1]):
            fill = match.uniform(other)
            if fill is not None and (scores := _scores(inner, depth - 1)):
                keep = choice[0] if inner is choice[1] else ops.elementwise("not", choice[0])
                return _masked(scores, keep, float(fill))
    return None


def _unscaled(value: Value) -> tuple[Value, float]:
    """As `match.unscaled`, but also where the scale comes before a transpose."""
    value, outer = match.unscaled(value)
    if isinstance(op := match.producer(value), Transpose):
        x, inner = match.unscaled(match.made_by(value, Transpose)[0])
        return ops.transpose(x, op.order), outer * inner
    return value, outer


def _scaled(scores: _Scores, factor: float) -> _Scores:
    bias = scores.bias and ops.mul(scores.bias, factor)
    fill = None if scores.fill is None else scores.fill * factor
    return replace(scores, scale=scores.scale * factor, bias=bias, fill=fill)


def _biased(scores: _Scores, bias: Value) -> _Scores:
    if scores.bias:
        bias = ops.add(ops.reshape(scores.bias, bias.shape), bias)
    return replace(scores, bias=bias)


def _masked(scores: _Scores, keep: Value, fill: float) -> _Scores | None:
    # An earlier bias must not be added to this fill.
    bias = scores.bias and ops.where(keep, ops.reshape(scores.bias, keep.shape), 0)
    if scores.keep:
        if scores.fill != fill:
            return None
        keep = ops.both(keep, ops.reshape(scores.keep, keep.shape))
    return replace(scores, bias=bias, keep=keep, fill=fill)
