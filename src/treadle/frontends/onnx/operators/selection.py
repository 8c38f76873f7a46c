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
    boxes = ops.flatten(ops.with_shape(boxes, (batch, count, 4), "the tensor of boxes"), 2)
    limit = ops.read_sizes(ops.reshape(most, ()), "max_output_boxes_per_class")[0] if most else 0
    threshold = ops.reshape(iou_threshold, ()) if iou_threshold else ops.scalar(0, dtype)
    table, rows = ops.flatten(scores, 2), batch * classes
    passes = (
        ops.less(ops.reshape(score_threshold, ()), table)
        if score_threshold
        else ops.equal(table, table)
    )
    # Few boxes pass the threshold as a rule, and only those are sorted.
    counts = ops.reduce(ops.cast(passes, DType.i64), "add", [1])
    width = ops.read_size(ops.maximum(ops.reduce_all(counts, "max"), 0), "width", 0, count)
    numbers, is_candidate = ops.ranking(ops.cast(table, DType.f32), passes, width)
    first_boxes = ops.mul(ops.div(ops.iota(rows, 0, 2), classes), count)
    ranked = ops.take(boxes, ops.add(first_boxes, ops.where(is_candidate, numbers, 0)), 0)
    operands = *_box_edges(ranked, center_point_box), is_candidate, ops.cast(threshold, dtype)
    room = minimum(maximum(limit, 0), width)
    kept = ops.emit(Suppress(), operands, DType.i64, (rows, room))
    chosen = ops.true_positions(ops.less(kept, width))
    row = ops.div(chosen, room)
    rank = ops.take(ops.reshape(kept, [rows * room]), chosen, 0)
    number = ops.take(
        ops.reshape(numbers, [rows * width]), ops.ravel([row, rank], (rows, width)), 0
    )
    return ops.stack([ops.div(row, classes), ops.elementwise("rem", row, classes), number], 1)
