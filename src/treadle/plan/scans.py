"""Divides a long scan in parts, because on a GPU one line is the work of one workgroup."""

from __future__ import annotations

from treadle.graph import nodes as g
from treadle.graph import ops
from treadle.graph.nodes import Graph, Node, Value
from treadle.graph.rewrite import rewrite
from treadle.ir import index as ix
from treadle.plan.reductions import ENOUGH_RESULTS, SHORT_PART, TERMS_PER_PART, in_parts, neutral


def divide_long_scans(graph: Graph) -> Graph:
    return rewrite(graph, _in_three_steps)


def _in_three_steps(node: Node) -> Value | None:
    """Each part is scanned, and then their totals. What reads the result adds the two."""
    if not isinstance(node.op, g.Scan):
        return None
    (x,), reducer, axis = node.inputs, node.op.reducer, node.op.axis
    length, lines = x.shape[axis], ix.product(ops.replaced(x.shape, axis, 1))
    if ix.at_most(length, TERMS_PER_PART) or ix.at_most(ENOUGH_RESULTS, lines):
        return None
    fill, parts = neutral(reducer, x), ix.maximum(ix.ceildiv(length, SHORT_PART), 1)
    within = ops.scan(in_parts(x, axis, parts, fill), reducer, axis + 1)
    size, none = within.shape[axis + 1], [0] * len(within.shape)
    totals = ops.slice_axis(within, axis + 1, size - 1, 1)
    earlier = ops.pad(totals, ops.replaced(none, axis, 1), ops.replaced(none, axis, -1), fill)
    whole = ops.elementwise(reducer, ops.scan(earlier, reducer, axis), within)
    whole = ops.reshape(whole, ops.replaced(x.shape, axis, parts * size))
    return ops.slice_axis(whole, axis, 0, length)
