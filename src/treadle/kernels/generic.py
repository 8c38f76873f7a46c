"""Kernels for any group in any dtype: loops in memory order, vectors, and tasks of equal work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from treadle.graph import nodes as g
from treadle.graph.nodes import Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.ir.operations import identity
from treadle.kernels import decoding, folds, forest, nests, sorting
from treadle.kernels.axes import Axes, Usage, memory_order
from treadle.kernels.frame import Frame
from treadle.kernels.nests import Nest
from treadle.kernels.windows import read_padded, skip_padding, under_tap, useful_taps
from treadle.loops.vectorize import vector_for
from treadle.schedule.compute import Compute, Reduction

#: A family's better loops, if it has any, for elements that are no reduction.
Better: TypeAlias = Callable[[Frame, Compute, Usage, Axes], Nest | None]


def build(frame: Frame, better: Better = lambda *_: None) -> None:
    def run(computes: Sequence[Compute]) -> None:
        nests.run(frame, [_nest(frame, compute, better) for compute in computes])

    match frame.node.op:
        case g.Scan():
            nests.run(frame, [folds.scan(frame, frame.node.op)])
        case g.Scatter():
            x = frame.node.inputs[0]
            copy = Compute(x.shape, lambda i, _: frame.read(x, i), frame.write)
            nests.run_share(frame.b, _nest(frame, copy, better), 0, 1)
            _scatter(frame, frame.node.op)
        case g.Overwrite():
            _scatter(frame, frame.node.op)
        case g.Sort():
            sorting.sort_rows(frame)
        case g.Forest():
            forest.build(frame, frame.node.op)
        case g.Concat(axis):
            run(concat_parts(frame, axis))
        case g.Pad(before):
            run(_pad_parts(frame, before))
        case g.Append():
            run(decoding.appended_parts(frame))
        case g.MergeAttention():
            run([decoding.merged(frame)])
        case g.CachedAttention():
            rows = frame.result.shape[:-1]
            decoding.attend_alone(frame, ix.unravel(frame.split_into(ix.product(rows)), rows))
        case _:
            run([describe(frame)])


def describe(frame: Frame) -> Compute:
    node, result = frame.node, frame.result

    def reducing(operation: str, shape: Sequence[Index]) -> Reduction:
        return Reduction(operation, result.dtype, tuple(shape))

    match node.op:
        case g.Reduce(reducer, axes):

            def term(i: Shape, r: Shape) -> Expr:
                indices = tuple(r[axes.index(a)] if a in axes else i[a] for a in range(len(i)))
                return frame.read(node.inputs[0], indices)

            reduction = reducing(reducer, [node.inputs[0].shape[axis] for axis in axes])
        case g.MatMul():
            left, right = node.inputs

            def term(i: Shape, r: Shape) -> Expr:
                batch = i[: len(right.shape) - 2]
                a = frame.read(left, (*i[:-1], r[0]))
                return ex.mul(a, frame.read(right, (*batch, r[0], i[-1])))

            reduction = reducing("add", left.shape[-1:])
        case g.Conv(window, groups):
            x, weights = node.inputs

            def term(i: Shape, r: Shape) -> Expr:
                channel = i[1] // (result.shape[1] // groups) * weights.shape[1] + r[0]
                tap = read_padded(frame, x, under_tap(window, (i[0], channel, *i[2:]), r[1:]), 0)
                return ex.mul(tap, frame.read(weights, (i[1], *r)))

            reduction = reducing("add", weights.shape[1:])
        case g.Pool(reducer, window):
            (x,) = node.inputs

            def term(i: Shape, r: Shape) -> Expr:
                at = under_tap(window, i, skip_padding(window, x, i, r))
                return read_padded(frame, x, at, identity(reducer, x.dtype))

            reduction = reducing(reducer, useful_taps(window, x))
        case g.Forest(reducer):

            def term(i: Shape, r: Shape) -> Expr:
                return forest.share_of_group(frame, reducer, r[0], i[0], i[1])

            reduction = reducing(reducer, node.inputs[2].shape[:1])
        case _:
            return Compute(
                result.shape, lambda i, _: frame.elements().compute(node, i), frame.write
            )
    return Compute(result.shape, term, frame.write, reduction)


def concat_parts(frame: Frame, axis: int) -> list[Compute]:
    def part(x: Value, start: Index) -> Compute:
        def store(i: Shape, element: Expr) -> None:
            frame.write((*i[:axis], i[axis] + start, *i[axis + 1 :]), element)

        return Compute(x.shape, lambda i, _: frame.read(x, i), store)

    sizes = [x.shape[axis] for x in frame.node.inputs]
    return [part(x, ix.total(sizes[:n])) for n, x in enumerate(frame.node.inputs)]


def _pad_parts(frame: Frame, before: Shape) -> list[Compute]:
    """The operand is copied and its borders are filled, so no element needs a test."""
    (x, fill), shape = frame.node.inputs, frame.result.shape
    corner: list[Index] = [0] * len(shape)
    sizes, parts = list(shape), []

    def add(value: Value) -> None:
        start, is_fill = tuple(corner), value is fill

        def term(i: Shape, _: Shape) -> Expr:
            moved = (n + at - skip for n, at, skip in zip(i, start, before, strict=True))
            return frame.read(value, () if is_fill else (*moved,))

        def store(i: Shape, element: Expr) -> None:
            frame.write(tuple(n + at for n, at in zip(i, start, strict=True)), element)

        if 0 not in sizes:
            parts.append(Compute(tuple(sizes), term, store))

    for axis, (skip, size, whole) in enumerate(zip(before, x.shape, shape, strict=True)):
        low = ix.minimum(ix.maximum(skip, 0), whole)
        high = ix.minimum(ix.maximum(skip + size, low), whole)
        for corner[axis], sizes[axis] in (0, low), (high, whole - high):
            add(fill)
        corner[axis], sizes[axis] = low, high - low
    add(x)
    return parts[::-1]


def _nest(frame: Frame, compute: Compute, better: Better) -> Nest:
    if compute.reduction:
        return folds.reduction(frame, compute)

    def element(i: Shape) -> None:
        compute.store(i, *compute.terms(i, ()))

    b, usage = frame.b, Usage(frame.b, compute.shape, element)
    axes = usage.loops(memory_order(len(compute.shape), frame.group.minor[frame.result]))
    return better(frame, compute, usage, axes) or nests.in_vectors(
        b,
        axes.extents,
        frame.machine.lanes(frame.result.dtype),
        1,
        lambda at: element(axes.element(at)),
        # The rows that a gather picks are quicker to copy one by one.
        packs_rows=not usage.gathers,
    )


def _scatter(frame: Frame, op: g.Scatter | g.Overwrite) -> None:
    """One task, because updates of the same row must land in order."""
    b, (_, rows, updates) = frame.b, frame.node.inputs
    with b.loop("update", rows.shape[0]) as update:
        target = b.symbol(frame.read(rows, (update,)), "row")
        write = partial(update_element, frame, op, update, target)
        if updates.shape[1] == 1:
            write(0)
        else:
            vector_for(b, updates.shape[1], frame.machine.lanes(updates.dtype), write)


def update_element(
    frame: Frame, op: g.Scatter | g.Overwrite, update: Index, row: Index, column: Index
) -> None:
    output, updates = frame.buffer(frame.result).pointer, frame.node.inputs[2]
    place, element = row * updates.shape[1] + column, frame.read(updates, (update, column))
    if op.reducer:
        element = ex.apply(op.reducer, ex.load(output, place), element)
    frame.b.store(output, place, element)
