"""Merge sort of i64 rows: the step that every target takes, and a whole row in one task."""

from __future__ import annotations

from collections.abc import Callable

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.frame import Frame


def merge(
    b: Builder,
    load: Callable[[Index], Expr],
    store: Callable[[Index, Expr], object],
    runs: tuple[tuple[Index, Index], tuple[Index, Index]],
    results: tuple[Index, Index],
) -> None:
    """Merges what is left of two sorted runs, with no branch. Each range is a start and a stop."""
    left, right = (b.variable(ex.as_expr(start), "next") for start, _ in runs)
    (_, middle), (_, end) = runs
    with b.loop("position", results[1], results[0]) as position:
        first = b.let(load(b.symbol(ex.apply("min", left, middle - 1), "left")))
        second = b.let(load(b.symbol(ex.apply("min", right, end - 1), "right")))
        is_less = ex.apply("and", ex.apply("lt", left, middle), ex.apply("le", first, second))
        is_left = b.let(ex.apply("or", is_less, ex.apply("le", end, right)), "is_left")
        store(position, ex.select(is_left, first, second))
        b.assign(left, ex.select(is_left, ex.add(left, 1), left))
        b.assign(right, ex.select(is_left, right, ex.add(right, 1)))


def sort_rows(frame: Frame) -> None:
    """Runs double in length, from one half of the scratch memory to the other."""
    b, (x,) = frame.b, frame.node.inputs
    row, length = frame.split_into(x.shape[0]), x.shape[1]
    halves = frame.scratch("halves", (2, length), DType.i64)
    with b.loop("position", length) as position:
        b.write(halves, (0, position), frame.read(x, (row, position)))
    sorted_length, half = b.variable(ex.as_expr(1), "run"), b.variable(ex.as_expr(0), "half")
    with b.while_(ex.apply("lt", sorted_length, length)):
        run, old = b.symbol(sorted_length, "run", 1), b.symbol(half, "old", 0, 1)
        with b.loop("pair", ix.ceildiv(length, 2 * run)) as pair:
            start = b.symbol(2 * run * pair, "start")
            middle, end = (b.symbol(ix.minimum(start + n * run, length), "end") for n in (1, 2))
            merge(
                b,
                lambda at: halves.load(old, at),
                lambda at, element: b.write(halves, (1 - old, at), element),
                ((start, middle), (middle, end)),
                (start, end),
            )
        b.assign(sorted_length, 2 * run)
        b.assign(half, 1 - old)
    last = b.symbol(half, "last", 0, 1)
    with b.loop("position", length) as position:
        frame.write((row, position), halves.load(last, position))
