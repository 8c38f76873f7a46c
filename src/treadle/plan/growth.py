"""Adds to a loop's state where it lies. A copy in each step would take quadratic time."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.graph import match
from treadle.graph import nodes as g
from treadle.graph.builder import current
from treadle.graph.liveness import all_nodes
from treadle.graph.nodes import Graph, Node, Value
from treadle.graph.rewrite import rewrite
from treadle.ir.index import Symbol, product
from treadle.ir.sizes import roots_of
from treadle.kernels.group import Group


def find_extensions(graph: Graph) -> Graph:
    if not (growing := _growing_sizes(graph)):
        return graph

    def as_extension(node: Node) -> Value | None:
        if not isinstance(node.op, g.Concat) or len(node.inputs) == 1:
            return None
        (first, *rest), (result,) = node.inputs, node.outputs
        (first,) = match.made_by(first, g.Reshape) or (first,)
        is_carried = first.node is None or isinstance(first.node.op, g.If | g.Loop | g.Extend)
        is_at_end = product(result.shape[: node.op.axis]) == 1
        if not (is_carried and is_at_end and roots_of(*first.shape) & growing):
            return None
        return current().append(g.Extend(), [first, *rest], [(result.dtype, result.shape)])[0]

    return rewrite(graph, as_extension)


def _growing_sizes(graph: Graph) -> set[Symbol]:
    """Those of loops' state, and of what the branches and loops inside them make of it."""
    sizes: set[Symbol] = set()
    for node in all_nodes(graph):
        if isinstance(node.op, g.Loop) and node.op.varying:
            inner = (each.op for each in all_nodes(node.op.body))
            defined = (op.defines for op in inner if isinstance(op, g.If | g.Loop))
            sizes.update(node.op.varying, *defined)
    return sizes


def postpone_extensions(parts: Sequence[Group | Node]) -> list[Group | Node]:
    """Each comes just before its result is needed, when most likely nothing else reads the old."""
    ordered: list[Group | Node] = []
    waiting: dict[Value, Node] = {}

    def add(part: Group | Node) -> None:
        for value in part.inputs:
            if value in waiting:
                add(waiting.pop(value))
        ordered.append(part)

    for part in parts:
        if isinstance(part, Node) and isinstance(part.op, g.Extend):
            waiting[part.outputs[0]] = part
        else:
            add(part)
    return [*ordered, *waiting.values()]
