"""Histograms, and the distinct elements of a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from treadle.frontends.torch.operators.ordering import bisect
from treadle.frontends.torch.registry import (
    Result,
    as_value,
    aten,
    require_all,
    with_an_axis,
)
from treadle.graph import ops
from treadle.graph.formulas import distinct
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, maximum, product


@aten("histc")
def histogram(result: Result, x: Value, bins: int = 100, min: float = 0, max: float = 0) -> Value:
    x = ops.reshape(ops.cast(x, result.wide), [product(x.shape)])
    low, high = (as_value(end, x.dtype) for end in (min, max))
    if min == max and x.shape != (0,):
        low, high = ops.reduce_all(x, "min"), ops.reduce_all(x, "max")
    spare = ops.cast(ops.equal(low, high), x.dtype)
    low, high = ops.sub(low, spare), ops.add(high, spare)
    places = ops.cast(ops.div(ops.mul(ops.sub(x, low), bins), ops.sub(high, low)), DType.i64)
    is_inside = ops.both(ops.less_equal(low, x), ops.less_equal(x, high))
    ones = ops.unsqueeze(ops.cast(is_inside, DType.i64), [1])
    counts = ops.scatter(
        ops.full((bins, 1), 0, DType.i64), ops.clip(places, 0, bins - 1), ones, "add"
    )
    return ops.reshape(counts, result.shape)


@aten("_histogramdd_from_bin_tensors")
def histogram_of_points(
    result: Result,
    x: Value,
    edges: Sequence[Value],
    weight: Value | None = None,
    density: bool = False,
) -> Value:
    """Along each axis, the last bin has both of its edges."""
    x, places, volumes = ops.flatten(x, -1), [], ops.scalar(1, DType.f64)
    terms = ops.cast(ops.flatten(weight, 0), DType.f64) if weight else ops.scalar(1, DType.f64)
    for axis, (own, bins) in enumerate(zip(edges, result.shape, strict=True)):
        at = ops.unsqueeze(ops.pick(x, 1, axis), [0])
        place = ops.sub(bisect(ops.unsqueeze(own, [0]), at, right=True), 1)
        is_inside = ops.both(ops.less_equal(0, place), ops.less_equal(at, ops.pick(own, 0, bins)))
        terms = ops.where(is_inside, terms, 0)
        places.append(ops.squeeze(ops.clip(place, 0, bins - 1), [0]))
        widths = ops.sub(*(ops.slice_axis(own, 0, start, bins) for start in (1, 0)))
        volumes = ops.mul(ops.unsqueeze(volumes, [-1]), ops.cast(widths, DType.f64))
    blank = ops.full((product(result.shape), 1), 0, DType.f64)
    sums = ops.scatter(blank, ops.ravel(places, result.shape), ops.swap_axes(terms, 0, 1), "add")
    sums = ops.reshape(sums, result.shape)
    return ops.div(ops.div(sums, ops.reduce_all(sums, "add")), volumes) if density else sums


@aten("histogram.bins_tensor")
def histogram_between(result: Result, x: Value, edges: Value, **named: Any) -> list[Value]:
    return [histogram_of_points(result, ops.unsqueeze(x, [-1]), [edges], **named), edges]


@aten("histogram.bin_ct")
def even_histogram(
    result: Result, x: Value, bins: Index = 100, range: Sequence[float] | None = None, **named: Any
) -> list[Value]:
    if range or 0 in x.shape:
        low, high = (as_value(end, x.dtype) for end in range or (0, 1))
    else:
        low, high = ops.reduce_all(x, "min"), ops.reduce_all(x, "max")
    spare = ops.mul(ops.cast(ops.equal(low, high), x.dtype), 0.5)
    low, high = ops.sub(low, spare), ops.add(high, spare)
    width, steps = ops.sub(high, low), ops.cast(ops.iota(bins + 1), x.dtype)
    require_all(ops.both(ops.less(0, width), ops.less(width, math.inf)), "the range is not finite")
    # As `linspace` does, from the nearer end.
    up, down = (ops.mul(ops.div(width, bins), n) for n in (steps, ops.sub(bins, steps)))
    edges = ops.where(ops.less(steps, (bins + 1) // 2), ops.add(low, up), ops.sub(high, down))
    return histogram_between(result, x, edges, **named)


@aten("bincount")
def bin_count(result: Result, x: Value, weights: Value | None = None, least: Index = 0) -> Value:
    x = ops.checked_within(x, 1 << 40, "the bins")
    end = ops.maximum(ops.add(ops.reduce_all(x, "max"), 1), maximum(least, 0))
    bins = ops.read_count(end, "the number of bins")
    terms = ops.broadcast_to(as_value(weights or 1, result.dtype), x.shape)
    counts = ops.scatter(ops.full((bins, 1), 0, terms.dtype), x, ops.unsqueeze(terms, [1]), "add")
    return ops.squeeze(counts, [1])


def _runs(x: Value, dim: int | None, *, sorts: bool) -> list[Value]:
    """The first slice of each run of equal ones, each slice's run, and their lengths."""
    slices, axis = (
        (ops.reshape(x, [product(x.shape)]), 0) if dim is None else (with_an_axis(x), dim)
    )
    axis = ops.checked_axis(axis, len(slices.shape))
    rows = ops.flatten(ops.move_axis(slices, axis, 0), 1)
    rows = ops.cast(rows, DType.u8) if rows.dtype is DType.bool_ else rows
    order = ops.iota(rows.shape[0])
    if sorts and dim is None:
        order = ops.top_k(ops.squeeze(rows, [1]), rows.shape[0], 0, largest=False)[1]
    elif sorts:
        order = distinct.lexical_order(rows)
    # Each NaN differs from every other.
    pairs = (ops.take(rows, each, 0) for each in (order, distinct.predecessors(order)))
    differs = ops.squeeze(ops.reduce(ops.elementwise("ne", *pairs), "max", [1]), [1])
    firsts, groups, counts = distinct.runs(order, differs)
    groups = ops.reshape(groups, x.shape) if dim is None else groups
    return [ops.take(slices, firsts, axis), groups, counts]


@aten("_unique", "_unique2")
def unique(result: Result, x: Value, *wanted: bool) -> list[Value]:
    return _runs(x, None, sorts=True)


@aten("unique_dim")
def unique_slices(result: Result, x: Value, dim: int, *wanted: bool) -> list[Value]:
    return _runs(x, dim, sorts=True)


@aten("unique_consecutive")
def unique_consecutive(
    result: Result, x: Value, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> list[Value]:
    return _runs(x, dim, sorts=False)
