"""Moves the checks of indices to where the host must wait for a GPU anyway, or to the end.

Until then the gathers clip their indices, so a run that is going to fail stays inside its tensors.
"""

from __future__ import annotations

from treadle.graph import nodes as g
from treadle.graph import ops
from treadle.graph.bounds import bounds_of
from treadle.graph.builder import building, current
from treadle.graph.liveness import used_symbols
from treadle.graph.nodes import Graph, Node, Value
from treadle.graph.rewrite import replay
from treadle.ir import index as ix

#: No element of an integer operand becomes an address in these.
_HARMLESS = (
    *(g.Elementwise, g.Cast, g.Reinterpret, g.Reshape, g.Transpose, g.Slice, g.Broadcast),
    *(g.Pad, g.Concat, g.Scan, g.Reduce, g.MatMul, g.Conv, g.Pool),
)


def check_late(graph: Graph) -> Graph:
    if not (checks := _checks(graph)):
        return graph
    # What is held back is used by nothing else, so any later place is as good.
    order: list[Node] = []
    held: list[Node] = []
    unguarded: set[Node] = set()
    for node in graph.nodes:
        if node in checks:
            held.append(node)
            continue
        if held and _can_clip(node):
            unguarded.add(node)
        elif held and _relies_on_checks(node):
            order += held
            held = []
        order.append(node)
    with building() as builder:
        values = {value: value for value in graph.inputs}
        for node in (*order, *held):
            if node in unguarded:
                _gather_clipped(node, values)
            else:
                replay(Graph((), (node,), ()), values)
        return builder.finish(graph.inputs, [values[value] for value in graph.outputs])


def _checks(graph: Graph) -> set[Node]:
    """The reads of numbers that are only checked, and those checks."""
    reads = {node.op.symbol: node for node in graph.nodes if isinstance(node.op, g.ReadSize)}
    if not reads:
        return set()
    uses = {node: used_symbols(node) & reads.keys() for node in graph.nodes}
    for node, symbols in uses.items():
        if not isinstance(node.op, g.Require) or len(symbols) > 1:
            reads = {symbol: read for symbol, read in reads.items() if symbol not in symbols}
    return {*reads.values(), *(node for node, symbols in uses.items() if symbols & reads.keys())}


def _can_clip(node: Node) -> bool:
    return isinstance(node.op, g.Gather) and ix.at_most(1, node.inputs[0].shape[node.op.axis])


def _relies_on_checks(node: Node) -> bool:
    if isinstance(node.op, g.If | g.Loop):
        return True
    return not isinstance(node.op, _HARMLESS) and any(x.dtype.is_integer for x in node.inputs)


def _gather_clipped(node: Node, values: dict[Value, Value]) -> None:
    assert isinstance(node.op, g.Gather)
    x, indices = (values[each] for each in node.inputs)
    last, bounds = x.shape[node.op.axis] - 1, bounds_of(indices)
    current().sources = node.sources
    if not (bounds and ix.at_most(0, bounds[0]) and ix.at_most(bounds[1], last)):
        indices = ops.clip(indices, 0, last)
    values[node.outputs[0]] = ops.take(x, indices, node.op.axis, is_thorough=node.op.is_thorough)
