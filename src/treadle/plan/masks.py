"""Lets a CPU's attention pass over the keys that its mask hides, and never store that mask."""

from __future__ import annotations

from dataclasses import replace

from treadle.graph import match, ops
from treadle.graph import nodes as g
from treadle.graph.liveness import all_nodes
from treadle.graph.nodes import Graph, Node, Value
from treadle.graph.rewrite import rewrite
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.operations import OPERATIONS

#: Among no more keys than this, there is too little to pass over.
_FEW_KEYS = 64
#: In f32, adding this to a score is the same as replacing the score.
ABSORBING = -1e30
#: A mask of more operations is stored.
_LONGEST_FORMULA = 24
_STEPS = g.Elementwise, g.Cast, g.Reshape, g.Transpose, g.Slice, g.Broadcast


def add_spans(graph: Graph) -> Graph:
    return rewrite(graph, _with_spans) if any(map(_masks_of, all_nodes(graph))) else graph


def _masks_of(node: Node) -> tuple[Value, ...]:
    if not isinstance(op := node.op, g.Attention):
        return ()
    return node.inputs[3:-1] if op.has_spans else node.inputs[3:]


def _with_spans(node: Node) -> Value | None:
    op, masks = node.op, [match.unbroadcast(each) for each in _masks_of(node)]
    if not isinstance(op, g.Attention) or not masks or op.has_spans:
        return None
    (result,), keys = node.outputs, node.inputs[1].shape[-1]
    if ix.at_most(keys, _FEW_KEYS) or all(mask.shape[-1] == 1 for mask in masks):
        return None
    # A bias that differs from head to head tells positions apart, and seldom hides any.
    if op.has_bias and any(size != 1 for size in masks[0].shape[1:-2]):
        return None
    if op.fill is not None and not op.fill <= (ABSORBING if op.has_bias else -2 * g.HIDDEN_BY):
        return None
    bias = masks[0] if op.has_bias else ops.scalar(0, DType.f32)
    if op.fill is not None:
        bias = ops.add(bias, ops.where(masks[-1], 0, ops.scalar(op.fill, DType.f32)))
    ops.require(keys, "le", int(DType.i32.highest), "an attention cannot have ", keys, " keys")
    bias = ops.broadcast_to(bias, (*bias.shape[:-1], keys))
    spans = ops.emit(g.KeySpans(), [bias], DType.i64, (*bias.shape[:-1], 3))
    inputs = *node.inputs, ops.emit(g.Broadcast(), [spans], spans.dtype, (*result.shape[:-1], 3))
    return ops.emit(replace(op, has_spans=True), inputs, result.dtype, result.shape)


def mask_formulas(graph: Graph) -> set[Value]:
    """The tensors of queries by keys that are cheap to make again from smaller ones.

    A causal mask is one: it compares two vectors of positions.
    """
    found: set[Value] = set()
    for mask in {mask for node in graph.nodes for mask in _masks_of(node)}:
        found |= _formula(mask)
    return found


def _formula(mask: Value) -> set[Value]:
    """Its steps, or none if it reads any tensor of queries by keys."""
    steps, pending = set[Value](), [mask]
    while pending:
        x = pending.pop()
        if x in steps or len(x.shape) < 2 or 1 in x.shape[-2:]:
            continue
        op = match.producer(x)
        is_costly = isinstance(op, g.Elementwise) and OPERATIONS[op.function].approximate
        if x.node is None or not isinstance(op, _STEPS) or is_costly:
            return set()
        steps.add(x)
        pending += x.node.inputs
    work = sum(isinstance(match.producer(x), g.Elementwise) for x in steps)
    return steps if work <= _LONGEST_FORMULA else set()
