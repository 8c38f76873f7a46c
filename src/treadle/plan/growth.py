"""Changes a loop's state where it lies. A copy in each step would take quadratic time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from treadle.graph import match, ops
from treadle.graph import nodes as g
from treadle.graph.builder import current
from treadle.graph.liveness import all_nodes, subgraphs
from treadle.graph.nodes import Graph, Node, Value
from treadle.graph.rewrite import rewrite
from treadle.ir.index import Symbol, product
from treadle.ir.sizes import roots_of
from treadle.kernels.group import Group


def change_in_place(graph: Graph, *, scatters: bool) -> Graph:
    loops = (node.op for node in all_nodes(graph) if isinstance(node.op, g.Loop))
    inside = (node for loop in loops for node in all_nodes(loop.body))
    repeated = {x for x in inside if isinstance(x.op, g.Concat) or (scatters and _is_scatter(x))}
    if not repeated:
        return graph

    def others(each: Graph) -> set[Node]:
        return {node for node in each.nodes if not subgraphs(node.op)} - repeated

    extension = partial(_as_extension, _growing_sizes(graph))
    return rewrite(graph, extension, _as_overwrite, spare=others)


def _is_scatter(node: Node) -> bool:
    return isinstance(node.op, g.Scatter)


def _carried(x: Value) -> Value | None:
    """What x is, perhaps in another shape, if that may be the loop's state."""
    (x,) = match.made_by(x, g.Reshape) or (x,)
    passing = g.If | g.Loop | g.Extend | g.Overwrite
    return x if x.node is None or isinstance(x.node.op, passing) else None


def _as_extension(growing: set[Symbol], node: Node) -> Value | None:
    if not isinstance(node.op, g.Concat) or len(node.inputs) == 1:
        return None
    state, (result,) = _carried(node.inputs[0]), node.outputs
    is_at_end = product(result.shape[: node.op.axis]) == 1
    if not (state and is_at_end and roots_of(*state.shape) & growing):
        return None
    return current().append(g.Extend(), [state, *node.inputs[1:]], [(result.dtype, result.shape)])[
        0
    ]


def _as_overwrite(node: Node) -> Value | None:
    if not isinstance(node.op, g.Scatter) or not (state := _carried(node.inputs[0])):
        return None
    op, (result,) = g.Overwrite(node.op.reducer), node.outputs
    (changed,) = current().append(op, [state, *node.inputs[1:]], [(state.dtype, state.shape)])
    return ops.emit(g.Reshape(), [changed], result.dtype, result.shape)


def _growing_sizes(graph: Graph) -> set[Symbol]:
    """Those of loops' state, and of what the branches and loops inside them make of it."""
    sizes: set[Symbol] = set()
    for node in all_nodes(graph):
        if isinstance(node.op, g.Loop) and node.op.varying:
            inner = (each.op for each in all_nodes(node.op.body))
            defined = (op.defines for op in inner if isinstance(op, g.If | g.Loop))
            sizes.update(node.op.varying, *defined)
    return sizes


def changing_state(loop: g.Loop) -> set[Value]:
    """The body's inputs whose memory is of more use to it than as a place for the next ones."""
    changing = {x for x in loop.body.inputs if any(size in loop.varying for size in x.shape)}
    for node in loop.body.nodes:
        if isinstance(node.op, g.If | g.Loop | g.InPlace):
            changing.update(node.inputs)
    return changing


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
