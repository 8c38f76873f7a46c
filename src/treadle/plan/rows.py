"""Spells out a softmax or a normalization whose rows are no good for a CPU's vectors.

Its template takes a row at a time. Where rows are very short, or lie side by side as those of an
image's channels do, reductions with a row in each lane are many times quicker.
"""

from __future__ import annotations

from collections.abc import Mapping

from treadle.graph import match, ops
from treadle.graph import nodes as g
from treadle.graph.formulas.normalization import log_softmax_by_reductions
from treadle.graph.liveness import subgraphs
from treadle.graph.nodes import Graph, Node, Value
from treadle.graph.rewrite import rewrite
from treadle.ir import index as ix
from treadle.kernels.cpu import columns
from treadle.kernels.nests import SHORT_ROW
from treadle.kernels.rowwise import exponential
from treadle.plan.layout import choose_layouts
from treadle.targets.target import MathMode

#: A smaller tensor takes less time than further kernels take to start.
_FEWEST_ELEMENTS = 1024


def across_rows(graph: Graph, math: MathMode) -> Graph:
    def rule(node: Node) -> Value | None:
        match node.op:
            case g.Softmax():
                return _softmax(node.inputs[0], exponential(math))
            case g.LogSoftmax():
                return log_softmax_by_reductions(node.inputs[0])
            case g.Normalize():
                return _normalize(node.inputs[0], node.op)
        return None

    def others(each: Graph) -> set[Node]:
        return set(each.nodes) - _unsuited(each)

    def has_any(each: Graph) -> bool:
        inner = (body for node in each.nodes for body in subgraphs(node.op))
        return bool(_unsuited(each)) or any(map(has_any, inner))

    return rewrite(graph, rule, spare=others) if has_any(graph) else graph


def _unsuited(graph: Graph) -> set[Node]:
    nodes = [node for node in graph.nodes if isinstance(node.op, g.RowWise)]
    minor = choose_layouts(graph, None, columns.suits) if nodes else {}
    return {node for node in nodes if _is_unsuited(node, minor)}


def _is_unsuited(node: Node, minor: Mapping[Value, int]) -> bool:
    (x,) = node.inputs
    if ix.at_most(ix.product(x.shape), _FEWEST_ELEMENTS):
        return False
    if columns.suits(node, minor[x]) and minor[node.outputs[0]] == minor[x]:
        return False
    if isinstance(node.op, g.Normalize) and (image := _grouped(x)):
        return minor[image[0]] == 1
    return minor[x] != len(x.shape) - 1 or ix.at_most(x.shape[-1], SHORT_ROW)


def _grouped(x: Value) -> tuple[Value, int] | None:
    """An image and a number, if each row of x is all the pixels of that many of its channels."""
    for image in match.made_by(x, g.Reshape):
        pixels = ix.product(image.shape[2:])
        channels = x.shape[-1] // pixels
        is_whole = isinstance(channels, int) and channels > 0 and channels * pixels == x.shape[-1]
        if is_whole and pixels != 1 and image.shape[1] % channels == 0:
            assert isinstance(channels, int)
            return image, channels
    return None


def _softmax(x: Value, exponential: str) -> Value:
    powers = ops.elementwise(exponential, ops.sub(x, ops.reduce(x, "max", [-1])))
    return ops.mul(powers, ops.div(1, ops.reduce(powers, "add", [-1])))


def _normalize(rows: Value, op: g.Normalize) -> Value:
    """On the image itself, because its rows would take divisions to index."""
    image = _grouped(rows)
    x, channels = image or (rows, 1)

    def mean(y: Value) -> Value:
        sums = ops.reduce(y, "add", range(2, len(y.shape)) if image else [-1])
        groups = ix.product(sums.shape) // channels, channels
        totals = ops.broadcast_to(ops.reduce(ops.reshape(sums, groups), "add", [1]), groups)
        return ops.div(ops.reshape(totals, sums.shape), rows.shape[-1])

    y = ops.sub(x, mean(x)) if op.centered else x
    scale = ops.div(1, ops.sqrt(ops.add(mean(ops.square(y)), op.epsilon)))
    return ops.reshape(ops.mul(y, scale), rows.shape)
