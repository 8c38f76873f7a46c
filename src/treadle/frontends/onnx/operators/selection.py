"""Operators that order elements, or choose the best of them."""

import math
from collections.abc import Sequence

from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.formulas import distinct
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import product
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
        firsts, old = ops.sort_by([firsts, ops.iota(count)], lambda a, b: ops.less(a[0], b[0]))
        counts, groups = (
            ops.take(counts, old, 0),
            ops.take(distinct.placed(old, ops.iota(count)), groups, 0),
        )
    return ops.take(x, firsts, axis), firsts, groups, counts


def _box_edges(boxes: Value, centred: int) -> list[tuple[Value, Value]]:
    """The low and the high edge of each box, along both axes."""
    edges = []
    for axis in (0, 1):
        a, b = ops.pick(boxes, -1, axis), ops.pick(boxes, -1, axis + 2)
        if centred:
            edges.append((ops.sub(a, ops.mul(b, 0.5)), ops.add(a, ops.mul(b, 0.5))))
        else:
            edges.append((ops.minimum(a, b), ops.maximum(a, b)))
    return edges


def _overlap(first: Value, second: Value, centred: int) -> Value:
    """Intersection over union."""
    ours, theirs = _box_edges(first, centred), _box_edges(second, centred)
    areas = [ops.mul(*(ops.sub(high, low) for low, high in edges)) for edges in (ours, theirs)]
    shared = ops.mul(
        *(
            ops.maximum(ops.sub(ops.minimum(a[1], b[1]), ops.maximum(a[0], b[0])), 0)
            for a, b in zip(ours, theirs, strict=True)
        )
    )
    return ops.div(shared, ops.sub(ops.add(*areas), shared))


def _packed_to_the_left(mask: Value) -> tuple[Value, Value]:
    """The flat positions of each row's true elements, and which entries of that table are used."""
    counts = ops.reduce(ops.cast(mask, DType.i64), "add", [1])
    width = ops.read_size(ops.maximum(ops.reduce_all(counts, "max"), 0), "width", 0, mask.shape[1])
    is_used = ops.less(ops.iota(width), counts)
    entries = ops.add(ops.sub(ops.scan(counts, "add", 0), counts), ops.iota(width))
    return ops.take(ops.true_positions(mask), ops.where(is_used, entries, 0), 0), is_used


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
    """Each step keeps the best remaining box of every image and class at once."""
    ops.check_choice("center_point_box", center_point_box, (0, 1))
    dtype = ops.common_dtype([boxes, scores], FLOATS, "NonMaxSuppression")
    ops.check_rank(scores, "the tensor of scores", 3, 3)
    batch, classes, count = scores.shape
    boxes = ops.flatten(ops.with_shape(boxes, (batch, count, 4), "the tensor of boxes"), 2)
    limit = ops.reshape(most, ()) if most else ops.scalar(0)
    threshold = ops.reshape(iou_threshold, ()) if iou_threshold else ops.scalar(0, dtype)
    table, rows = ops.flatten(scores, 2), batch * classes
    passes = (
        ops.less(ops.reshape(score_threshold, ()), table)
        if score_threshold
        else ops.equal(table, table)
    )
    # Few boxes pass the threshold as a rule, and the steps look only at those.
    flat, is_candidate = _packed_to_the_left(passes)
    numbers = ops.sub(flat, ops.mul(ops.iota(rows, 0, 2), count))
    first_boxes = ops.mul(ops.div(ops.iota(rows, 0, 2), classes), count)
    own_scores = ops.take(ops.reshape(scores, [rows * count]), flat, 0)
    own_boxes = ops.take(boxes, ops.where(is_candidate, ops.add(first_boxes, numbers), 0), 0)

    def goes_on(step: Value, remains: Value) -> Value:
        return ops.both(ops.less(step, limit), ops.reduce_all(remains, "max"))

    def keep_best(state: Sequence[Value]) -> list[Value]:
        _, step, remains = state
        best = ops.reduce(ops.where(remains, own_scores, -math.inf), "max", [1])
        is_best = ops.both(remains, ops.equal(own_scores, best))
        number = ops.reduce(ops.where(is_best, numbers, count), "min", [1])
        box = ops.take(boxes, ops.add(first_boxes, ops.minimum(number, count - 1)), 0)
        overlaps = ops.less(threshold, _overlap(box, own_boxes, center_point_box))
        remains = ops.both(remains, ops.invert(ops.either(overlaps, ops.equal(numbers, number))))
        step = ops.add(step, 1)
        return [goes_on(step, remains), step, remains, ops.reshape(number, [rows])]

    start = ops.scalar(0)
    kept = ops.swap_axes(
        ops.loop([goes_on(start, is_candidate), start, is_candidate], keep_best)[3], 0, 1
    )
    chosen = ops.true_positions(ops.less(kept, count))
    row = ops.div(chosen, kept.shape[1])
    number = ops.take(ops.reshape(kept, [product(kept.shape)]), chosen, 0)
    return ops.stack([ops.div(row, classes), ops.elementwise("rem", row, classes), number], 1)
