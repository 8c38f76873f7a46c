"""Rewrites that spell a graph in what a target's kernels can do."""

from collections.abc import Callable, Sequence

from treadle.graph import match, ops
from treadle.graph.formulas.normalization import log_softmax_by_reductions
from treadle.graph.liveness import subgraphs
from treadle.graph.nodes import (
    Attention,
    Graph,
    LogSoftmax,
    Node,
    Normalize,
    Scatter,
    Softmax,
    Suppress,
    TruePositions,
    Value,
)
from treadle.graph.rewrite import rewrite
from treadle.ir.dtypes import DType
from treadle.ir.index import Index

_COMPOSITES = (Softmax, LogSoftmax, Normalize, Attention, Suppress, TruePositions)


def decompose(graph: Graph, keep: Callable[[Node], bool]) -> Graph:
    """Spells out each composite node, such as a softmax, unless `keep(node)`.

    `keep` is also asked about the softmax inside an attention that is spelled out.
    """

    def rule(node: Node) -> Value | None:
        return _spell(node, keep) if isinstance(node.op, _COMPOSITES) and not keep(node) else None

    return rewrite(graph, rule)


def _spell(node: Node, keep: Callable[[Node], bool]) -> Value:
    x = node.inputs[0]
    match node.op:
        case Suppress():
            return _suppress(node)
        case TruePositions():
            return _true_positions(x, *node.outputs[0].shape)
        case LogSoftmax():
            return log_softmax_by_reductions(x)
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


def _true_positions(mask: Value, count: Index) -> Value:
    """Each true element goes to its rank among them, and every false one to a spare last row."""
    rows = ops.where(mask, ops.add(ops.scan(ops.cast(mask, DType.i64), "add", 0), -1), count)
    blank, op = ops.full((count + 1, 1), 0, DType.i64), Scatter(None, has_spare_row=True)
    table = ops.emit(op, [blank, rows, ops.iota(mask.shape[0], 0, 2)], blank.dtype, blank.shape)
    return ops.reshape(ops.slice_axis(table, 0, 0, count), [count])


def _suppress(node: Node) -> Value:
    """Each step keeps the first remaining box of every row at once."""
    *edges, candidates, threshold = node.inputs
    (rows, count), most = candidates.shape, node.outputs[0].shape[1]

    def goes_on(step: Value, remains: Value) -> Value:
        return ops.both(ops.less(step, most), ops.reduce_all(remains, "max"))

    def keep_first(state: Sequence[Value]) -> list[Value]:
        _, step, remains = state
        first = ops.reduce(ops.where(remains, ops.iota(count), count), "min", [1])
        box = [ops.take_in_rows(edge, ops.minimum(first, count - 1)) for edge in edges]
        is_out = ops.either(
            ops.less(threshold, _overlap(box, edges)), ops.equal(ops.iota(count), first)
        )
        step, remains = ops.add(step, 1), ops.both(remains, ops.invert(is_out))
        return [goes_on(step, remains), step, remains, ops.reshape(first, [rows])]

    start = ops.scalar(0)
    kept = ops.loop([goes_on(start, candidates), start, candidates], keep_first)[3]
    kept = ops.with_length(ops.swap_axes(kept, 0, 1), 1, most, ops.scalar(count))
    return ops.with_shape(kept, (rows, most), "the boxes that are kept")


def _overlap(ours: Sequence[Value], theirs: Sequence[Value]) -> Value:
    """Intersection over union."""

    def side(low: int) -> Value:
        start, stop = (
            ops.maximum(ours[low], theirs[low]),
            ops.minimum(ours[low + 1], theirs[low + 1]),
        )
        return ops.maximum(ops.sub(stop, start), 0)

    areas = (ops.mul(ops.sub(box[1], box[0]), ops.sub(box[3], box[2])) for box in (ours, theirs))
    shared = ops.mul(side(0), side(2))
    return ops.div(shared, ops.sub(ops.add(*areas), shared))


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
