"""Adds copies where a CPU's convolutions meet row-major tensors.

A vector of channels is one element from each of many planes there. Gathering or scattering it is
slow, and many times slower when the planes fall on the same cache sets. A copy is written as a
`Concat` of one tensor, along the axis that is to be contiguous.
"""

from __future__ import annotations

from dataclasses import replace

from treadle.graph import nodes as g
from treadle.graph import ops
from treadle.graph.builder import current
from treadle.graph.liveness import all_nodes, subgraphs
from treadle.graph.nodes import Graph, Node, Value
from treadle.graph.rewrite import rewrite
from treadle.ir import index as ix
from treadle.kernels.cpu import columns, conv
from treadle.kernels.cpu.relayout import DTYPES
from treadle.kernels.cpu.sliding import pixels
from treadle.plan.layout import choose_layouts, row_major

#: Along a shorter axis, most of a block's lanes would be idle.
_SHORTEST = 7
#: A smaller tensor stays in the first-level cache however it is read.
_FEWEST_ELEMENTS = 4096


def add_relayouts(graph: Graph) -> Graph:
    """This comes after every other rewrite, since a rewrite would drop the copies."""

    def unsuited(each: Graph) -> set[Node]:
        return {node for node in each.nodes if not subgraphs(node.op)} - _suited(each)

    inner = (each for node in all_nodes(graph) for each in subgraphs(node.op))
    if any(map(_suited, (graph, *inner))):
        graph = rewrite(graph, _with_channels_last, spare=unsuited)
    return _with_row_major_outputs(graph)


def _suited(graph: Graph) -> set[Node]:
    minor = choose_layouts(graph, pixels.suits, columns.suits)
    convs = [node for node in graph.nodes if isinstance(node.op, g.Conv)]
    for takes_as_it_is in (pixels.suits, conv.reads_planes):
        convs = [node for node in convs if not takes_as_it_is(node, minor[node.inputs[0]])]
    return {n for n in convs if _is_worth(n.inputs[0], minor[n.inputs[0]], 1)}


def _with_row_major_outputs(graph: Graph) -> Graph:
    natural = choose_layouts(replace(graph, outputs=()), pixels.suits, columns.suits)
    copies = {
        x: _copy(x, row_major(x.shape))
        for x in graph.outputs
        if _is_worth(x, natural[x], row_major(x.shape))
    }
    nodes = (*map(_with_copies_inside, graph.nodes), *copies.values())
    outputs = tuple(copies[x].outputs[0] if x in copies else x for x in graph.outputs)
    return Graph(graph.inputs, nodes, outputs)


def _with_copies_inside(node: Node) -> Node:
    if not (graphs := [*map(_with_row_major_outputs, subgraphs(node.op))]):
        return node
    if isinstance(node.op, g.Loop):
        node = replace(node, op=replace(node.op, body=graphs[0]))
    elif isinstance(node.op, g.If):
        node = replace(node, op=g.If(graphs[0], graphs[1], node.op.defines))
    for value in node.outputs:
        value.node = node
    return node


def _is_worth(x: Value, old: int, new: int) -> bool:
    if old == new or x.dtype not in DTYPES or ix.at_most(ix.product(x.shape), _FEWEST_ELEMENTS):
        return False
    return not any(ix.at_most(x.shape[axis] + 1, _SHORTEST) for axis in (old, new))


def _with_channels_last(node: Node) -> Value:
    (x, weights), (result,), builder = node.inputs, node.outputs, current()
    key = g.Concat(1), x
    if key not in builder.results:
        (builder.results[key],) = builder.append(g.Concat(1), [x], [(x.dtype, x.shape)])
    return ops.emit(node.op, [builder.results[key], weights], result.dtype, result.shape)


def _copy(x: Value, minor: int) -> Node:
    copy = Value(x.dtype, x.shape)
    copy.node = Node(g.Concat(minor), (x,), (copy,), x.node.sources if x.node else ())
    return copy.node
