"""Rewrites that spell a graph in what a target's kernels can do."""

from collections.abc import Callable

from treadle.graph import match, ops
from treadle.graph.liveness import subgraphs
from treadle.graph.nodes import Attention, Graph, Node, Normalize, Softmax, Value
from treadle.graph.rewrite import rewrite
from treadle.ir.dtypes import DType

_COMPOSITES = (Softmax, Normalize, Attention)


def decompose(graph: Graph, keep: Callable[[Node], bool]) -> Graph:
    """Spells out each Softmax, Normalize and Attention node unless `keep(node)`.

    `keep` is also asked about the softmax inside an attention that is spelled out.
    """

    def rule(node: Node) -> Value | None:
        return _spell(node, keep) if isinstance(node.op, _COMPOSITES) and not keep(node) else None

    return rewrite(graph, rule)


def _spell(node: Node, keep: Callable[[Node], bool]) -> Value:
    x = node.inputs[0]
    match node.op:
        case Normalize(epsilon, centered):
            y = ops.sub(x, ops.mean(x, [-1])) if centered else x
            deviation = ops.sqrt(ops.add(ops.mean(ops.square(y), [-1]), epsilon))
            return ops.mul(y, ops.div(1, deviation))
        case Attention(scale, has_bias, fill, zero_nan, zero_masked):
            scores = ops.mul(ops.matmul(x, node.inputs[1]), scale)
            if fill is not None:
                scores = ops.where(node.inputs[-1], scores, fill)
            scores = ops.add(scores, node.inputs[3]) if has_bias else scores
            weights = ops.softmax(scores)
            if weights.node and isinstance(weights.node.op, Softmax) and not keep(weights.node):
                weights = _spell(weights.node, keep)
            if zero_masked:
                is_masked = ops.equal(ops.reduce(scores, "max", [-1]), scores.dtype.lowest)
                weights = ops.where(is_masked, 0, weights)
            if zero_nan:
                weights = ops.where(ops.is_nan(weights), 0, weights)
            return ops.matmul(weights, node.inputs[2])
    powers = ops.elementwise("exp_flush", ops.sub(x, ops.reduce(x, "max", [-1])))
    return ops.mul(powers, ops.div(1, ops.reduce(powers, "add", [-1])))


def unpack_results(graph: Graph) -> Graph:
    """Only kernels read packed weights, so one decodes those that are an output or a state."""

    def exposed(each: Graph) -> set[Node]:
        state = (x for node in each.nodes if subgraphs(node.op) for x in node.inputs)
        return {x.node for x in (*each.outputs, *state) if x.node and match.packed(x)}

    def others(each: Graph) -> set[Node]:
        return {node for node in each.nodes if not subgraphs(node.op)} - exposed(each)

    def copied(node: Node) -> Value:
        """The maximum of a number and itself is a copy that no rewrite removes."""
        weights = ops.emit(node.op, (), DType.f32, node.outputs[0].shape)
        return ops.maximum(weights, weights)

    def is_needed(each: Graph) -> bool:
        inner = (body for node in each.nodes for body in subgraphs(node.op))
        return bool(exposed(each)) or any(map(is_needed, inner))

    return rewrite(graph, copied, spare=others) if is_needed(graph) else graph
