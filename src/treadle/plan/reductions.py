"""Divides a long reduction in two, because on a GPU one result is the work of one workgroup."""

from __future__ import annotations

import math

from treadle.graph import match, ops
from treadle.graph import nodes as g
from treadle.graph.nodes import Graph, Node, Reducer, Value
from treadle.graph.rewrite import rewrite
from treadle.ir import index as ix
from treadle.ir.index import Index
from treadle.ir.operations import identity

#: A workgroup sums this many terms in less time than another launch takes.
TERMS_PER_PART = 8192
#: Enough results to keep every compute unit busy.
ENOUGH_RESULTS = 512
#: The terms in a part that may be the work of one wave.
SHORT_PART = 1024
#: With up to this many results, terms of an unknown number are likely to be many.
FEW_RESULTS = 16


def divide_long_reductions(graph: Graph) -> Graph:
    return rewrite(graph, _in_two_steps, _open_in_two_steps)


def neutral(reducer: Reducer, x: Value) -> Value:
    return ops.scalar(identity(reducer, x.dtype), x.dtype)


def in_parts(x: Value, axis: int, parts: Index, fill: Value) -> Value:
    """An axis as two: the parts, and the elements of each, of which there is at least one."""
    size = ix.maximum(ix.ceildiv(x.shape[axis], parts), 1)
    x = ops.with_length(x, axis, parts * size, fill)
    return ops.reshape(x, (*x.shape[:axis], parts, size, *x.shape[axis + 1 :]))


def _open_in_two_steps(node: Node) -> Value | None:
    if not isinstance(node.op, g.Reduce) or match.static(node.inputs[0].shape):
        return None
    (x,), (result,), reducer, axes = node.inputs, node.outputs, node.op.reducer, node.op.axes
    results, terms = ix.product(result.shape), ix.product(x.shape[axis] for axis in axes)
    if not ix.at_most(results, FEW_RESULTS) or ix.at_most(terms, 4 * TERMS_PER_PART):
        return None
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    rows = ops.reshape(ops.transpose(x, (*kept, *axes)), (results, terms))
    parts = in_parts(rows, 1, ix.maximum(ix.ceildiv(terms, SHORT_PART), 1), neutral(reducer, x))
    return ops.reshape(ops.reduce(ops.reduce(parts, reducer, [2]), reducer, [1]), result.shape)


def _in_two_steps(node: Node) -> Value | None:
    if not isinstance(node.op, g.Reduce) or not (shape := match.static(node.inputs[0].shape)):
        return None
    (x,), reducer, axes = node.inputs, node.op.reducer, node.op.axes
    terms = math.prod(shape[axis] for axis in axes)
    results = math.prod(size for axis, size in enumerate(shape) if axis not in axes)
    wanted = min(terms // TERMS_PER_PART, ENOUGH_RESULTS // max(results, 1))
    if wanted < 4:
        return None
    # An outer axis, if one is long enough, so that each part stays whole in memory.
    axis = max(axes, key=lambda axis: min(shape[axis], wanted))
    size = shape[axis]
    parts = next((n for n in range(wanted, wanted // 2, -1) if size % n == 0), min(wanted, size))
    x = in_parts(x, axis, parts, neutral(reducer, x))
    partials = ops.reduce(x, reducer, [other + (other >= axis) for other in axes])
    return ops.reshape(ops.reduce(partials, reducer, [axis]), node.outputs[0].shape)
