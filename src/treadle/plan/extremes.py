"""Finds both the least and the greatest element of a tensor in one pass, which threads share."""

from __future__ import annotations

from treadle.graph import nodes as g
from treadle.graph import ops
from treadle.graph.liveness import all_nodes
from treadle.graph.nodes import Graph, Node, Value
from treadle.graph.rewrite import rewrite
from treadle.ir import index as ix
from treadle.kernels.nests import TASK_ELEMENTS

_ROWS = "min", "max"
_MOST_PARTS = 256


def find_extremes(graph: Graph) -> Graph:
    nodes = [node for node in all_nodes(graph) if _is_extreme(node)]
    least, greatest = ({node.inputs[0] for node in nodes if _reducer(node) == r} for r in _ROWS)
    paired = least & greatest
    if not paired:
        return graph
    chosen = {node for node in nodes if node.inputs[0] in paired}
    return rewrite(graph, _from_parts, spare=lambda each: set(each.nodes) - chosen)


def _reducer(node: Node) -> str | None:
    return node.op.reducer if isinstance(node.op, g.Reduce) else None


def _is_extreme(node: Node) -> bool:
    if _reducer(node) not in _ROWS:
        return False
    before, after = (ix.product(x.shape) for x in (*node.inputs, *node.outputs))
    return after == 1 and not ix.at_most(before, TASK_ELEMENTS)


def _from_parts(node: Node) -> Value:
    assert isinstance(node.op, g.Reduce)
    (x,), reducer = node.inputs, node.op.reducer
    parts = ix.minimum(ix.product(x.shape) // TASK_ELEMENTS + 1, _MOST_PARTS)
    row = ops.pick(ops.emit(g.Extremes(), [x], x.dtype, (2, parts)), 0, _ROWS.index(reducer))
    return ops.reshape(ops.reduce_all(row, reducer), node.outputs[0].shape)
