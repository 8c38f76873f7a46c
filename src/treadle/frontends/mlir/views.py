"""Checks that a view lies within its source. An access then has only its indices to check."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from treadle.frontends.mlir.checks import is_below
from treadle.frontends.mlir.memrefs import Memref
from treadle.frontends.mlir.ranges import SAFE, magnitude, modular
from treadle.frontends.mlir.translator import Translator
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr


def checked_sizes(t: Translator, sizes: Sequence[Index], name: str) -> Shape:
    shape = tuple(map(t.exact, sizes))
    for size in shape:
        message = f"a size of %{name} is ", size, ". Use at least 0."
        t.require(ex.apply("le", 0, size), *message, rooms=[size])
    return shape


def check_slice(t: Translator, source: Memref, starts: Shape, sizes: Shape, steps: Shape) -> None:
    for axis, (start, size, step, limit) in enumerate(
        zip(starts, sizes, steps, source.shape, strict=True)
    ):
        taken = "the subview takes ", size, " elements from ", start, " on, in steps of ", step
        message = *taken, f", and axis {axis} has size ", limit, ". Keep it within that."
        _check_reach(t, start, (size,), (step,), limit, message)


def check_layout(t: Translator, view: Memref) -> None:
    message = "the view reaches outside its memory of ", view.capacity, " elements"
    start, remedy = view.base + view.offset, ". Correct its offset, sizes or strides."
    _check_reach(t, start, view.shape, view.strides, view.capacity, (*message, remedy))


def check_contiguous(t: Translator, source: Memref, outer: Shape, stride: Index, axis: int) -> None:
    """An axis is to be joined to some with the `outer` sizes, which go in steps of `stride`."""
    size, wanted = source.shape[axis], modular(source.shape[axis] * source.strides[axis])
    if stride != wanted:
        is_unused = [ex.apply("le", each, 1) for each in (size, modular(ix.product(outer)))]
        holds = _any([ex.apply("eq", modular(stride), wanted), *is_unused], source.shape)
        message = f"axis {axis} does not follow on from those before it in memory"
        t.require(holds, f"{message}. Copy the memref, and collapse the copy.")


def _check_reach(
    t: Translator,
    start: Index,
    sizes: Shape,
    steps: Shape,
    limit: Index,
    message: Sequence[str | Index],
) -> None:
    """Every position that the steps lead to must be from 0 to below the limit."""
    if not t.unit.checks_bounds:
        return
    ranges, lowest, highest, rooms = t.unit.ranges, start, start, []
    low = high = ex.as_expr(modular(start))
    distance = magnitude(modular(start))
    for size, step in zip(sizes, map(modular, steps), strict=True):
        if ranges.is_nonnegative(-step):
            lowest += (size - 1) * step
        else:
            highest += (size - 1) * step
            rooms.append(step)
        moved = ex.mul(ex.sub(size, 1), step)
        low, high = ex.add(low, ex.apply("min", moved, 0)), ex.add(high, ex.apply("max", moved, 0))
        distance = ex.add(distance, ex.mul(magnitude(size - 1), magnitude(step)))
    is_exact = ex.apply("lt", distance, float(SAFE))
    is_inside = ex.apply("and", is_below(low, limit), is_below(high, limit))
    holds = _any([ex.apply("and", is_exact, is_inside)], sizes)
    t.require(holds, *message, rooms=[*rooms, lowest, limit - 1 - highest])


def _any(conditions: Sequence[Expr], sizes: Shape) -> Expr:
    """A view with no elements is always sound."""
    is_empty = [ex.apply("eq", modular(size), 0) for size in sizes]
    return reduce(partial(ex.apply, "or"), [*conditions, *is_empty])
