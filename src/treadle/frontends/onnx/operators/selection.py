"""Operators that order elements, or choose the best of them."""

from collections.abc import Sequence

from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.formulas import distinct
from treadle.graph.nodes import Suppress, Value
from treadle.ir.dtypes import DType
from treadle.ir.index import maximum, minimum, product
from treadle.ir.operations import FLOATS


@operator("TopK", since=1)
def top_k_by_attribute(x: Value, *, k: int, axis: int = -1) -> Sequence[Value]:
    return top_k(x, ops.scalar(k), axis=axis)


@operator("TopK", since=10)
def top_k(
    x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Sequence[Value]:
    """Without `sorted` any order will do, so it is sorted all the same."""
    return ops.top_k(x, ops.read_count(k, "k"), axis, largest=bool(largest))


@operator("Unique", since=11)
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> Sequence[Value]:
    ops.check_choice("sorted", sorted, (0, 1))
    if axis is None:
        x, axis = ops.reshape(x, [product(x.shape)]), 0
    axis = ops.checked_axis(axis, len(x.shape))
    order = distinct.lexical_order(rows := ops.flatten(ops.move_axis(x, axis, 0), 1))
    differs = ops.less(*distinct.first_differences(rows, distinct.predecessors(order), order))
    firsts, groups, counts = distinct.runs(order, differs)
    (count,) = firsts.shape
    if not sorted:
        firsts, old = ops.top_k(firsts, count, 0, largest=False)
        counts, groups = (
            ops.take(counts, old, 0),
            ops.take(distinct.placed(old, ops.iota(count)), groups, 0),
        )
    return ops.take(x, firsts, axis), firsts, groups, counts


def _box_edges(boxes: Value, centred: int) -> list[Value]:
    """The low and the high edge of each box, along one axis and then the other."""
    edges: list[Value] = []
    for axis in (0, 1):
        a, b = ops.pick(boxes, -1, axis), ops.pick(boxes, -1, axis + 2)
        if centred:
            edges += ops.sub(a, ops.mul(b, 0.5)), ops.add(a, ops.mul(b, 0.5))
        else:
            edges += ops.minimum(a, b), ops.maximum(a, b)
    return edges


@operator("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    ops.check_choice("center_point_box", center_point_box, (0, 1))
    dtype = ops.common_dtype([boxes, scores], FLOATS, "NonMaxSuppression")
    ops.check_rank(scores, "the tensor of scores", 3, 3)
    batch, classes, count = scores.shape
    boxes = ops.with_shape(boxes, (batch, count, 4), "the tensor of boxes")
    limit = ops.read_sizes(ops.reshape(most, ()), "max_output_boxes_per_class")[0] if most else 0
    threshold = ops.reshape(iou_threshold, ()) if iou_threshold else ops.scalar(0, dtype)
    rows = batch * classes

    def passes(x: Value) -> Value:
        return ops.less(ops.reshape(score_threshold, ()), x) if score_threshold else ops.equal(x, x)

    # Few boxes pass the threshold as a rule, and only those are sorted.
    counts = ops.reshape(ops.reduce(ops.cast(passes(scores), DType.i64), "add", [2]), (rows, 1))
    passing = ops.read_size(ops.maximum(ops.reduce_all(counts, "max"), 0), "passing", 0, count)
    room = minimum(maximum(limit, 0), passing)

    def suppress(state: Sequence[Value]) -> list[Value]:
        """Among the best so many of each row. If that leaves room, all are tried next."""
        width = ops.read_size(state[1], "width", 0, count)
        table = ops.flatten(scores, 2)
        numbers, is_candidate = ops.ranking(ops.cast(table, DType.f32), passes(table), width)
        numbers = ops.where(is_candidate, numbers, 0)
        first_boxes = ops.mul(ops.div(ops.iota(rows, 0, 2), classes), count)
        ranked = ops.take(ops.flatten(boxes, 2), ops.add(first_boxes, numbers), 0)
        operands = *_box_edges(ranked, center_point_box), is_candidate, ops.cast(threshold, dtype)
        ranks = ops.emit(Suppress(), operands, DType.i64, (rows, room))
        is_kept = ops.less(ranks, width)
        kept = ops.where(is_kept, ops.take_in_rows(numbers, ops.where(is_kept, ranks, 0)), -1)
        is_short = ops.both(ops.invert(is_kept), ops.less(width, counts))
        return [ops.reduce_all(is_short, "max"), ops.scalar(passing), kept]

    few = ops.where(ops.less(8 * room, ops.scalar(passing)), ops.scalar(2 * room), passing)
    start = ops.less(0, ops.scalar(room)), few, ops.full((rows, room), -1, DType.i64)
    kept = ops.reshape(ops.loop(start, suppress)[2], [rows * room])
    chosen = ops.true_positions(ops.less_equal(0, kept))
    row, number = ops.div(chosen, room), ops.take(kept, chosen, 0)
    return ops.stack([ops.div(row, classes), ops.elementwise("rem", row, classes), number], 1)
