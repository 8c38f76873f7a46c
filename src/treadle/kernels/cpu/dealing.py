"""Cuts a kernel into tasks that keep any number of threads equally busy."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Function
from treadle.kernels.cpu.tiling import Runs, named
from treadle.kernels.frame import Frame

#: So many multiply-adds take half a microsecond, as does handing them to another thread.
_LEAST_VECTORS_PER_THREAD = 4096
#: Work that is worth so many gets them all, which keeps the count of its tasks a short formula.
_AMPLE_THREADS = 12
#: What one cell of a grid costs, in the units of `Side.setup`.
CELL = 8


def threads_for(frame: Frame, multiply_adds: Index) -> Index:
    """The threads that so much work is worth."""
    worth = ix.maximum(multiply_adds // (_LEAST_VECTORS_PER_THREAD * frame.lanes), 1)
    threads = frame.machine.threads
    return threads if ix.at_most(_AMPLE_THREADS, worth) else ix.minimum(threads, worth)


@frozen
class Side:
    """One side of a grid of cells, such as a product's tiles of rows or its panels."""

    cells: Index
    #: The runs that the caches ask for.
    fewest: Index
    #: What a task pays for each cell of this side, however many it has of the other.
    setup: int

    def halved(self, threads: Index) -> Side:
        """Two threads divide this side between them, and not the other."""
        pair = ix.minimum(threads, 2)
        return replace(self, fewest=ix.minimum(ix.ceildiv(self.fewest, pair) * pair, self.cells))


def rectangle(
    frame: Frame, threads: Index, batch: Index, rows: Side, columns: Side
) -> tuple[Index, tuple[Index, Index], tuple[Index, Index]]:
    """Makes the kernel's tasks, which are as many for each thread, for a batch of grids.

    Gives this task's grid, and the first and the count of its cells along each side.
    """
    b = frame.b
    if batch != 1:
        # Where neither number divides the other, smaller tasks fill the threads' last round.
        is_uneven = ix.minimum(ix.minimum(threads % batch, batch % threads), 1)
        threads = ix.maximum((1 + 3 * is_uneven) * threads // batch, 1)
    fewest = rows.fewest * columns.fewest
    count = ix.minimum(ix.ceildiv(fewest, threads) * threads, rows.cells * columns.cells)
    task = frame.split_into(batch * count)
    count, least = named(b, count, "tasks"), named(b, rows.fewest, "fewest")
    number, task = (named(b, each, "part") for each in ix.unravel(task, (batch, count)))
    most = named(b, ix.minimum(count // columns.fewest, rows.cells), "most")
    if rows.cells == 1 or columns.cells == 1:
        blocks = most
    else:
        chosen = b.variable(ex.as_expr(least), "blocks")
        with b.if_(ex.less(least, most)):
            sides = rows.cells, columns.cells, rows.setup, columns.setup
            b.assign(
                chosen,
                b.call_for(ir.I64, frame.callee(_cheapest_cut()), count, least, most, *sides),
            )
        blocks = b.symbol(chosen, "blocks", 1)
    groups = named(b, ix.minimum(count // blocks, columns.cells), "groups")
    block = named(b, task // groups, "block")
    with b.if_(ex.less(blocks - 1, block)):
        b.return_()
    down = Runs.of(b, rows.cells, blocks).span(b, block)
    return number, down, Runs.of(b, columns.cells, groups).span(b, task - block * groups)


@cache
def _cheapest_cut() -> Function:
    """Into how many runs to cut the rows, so that the largest of up to `tasks` costs least."""
    names = "tasks", "least", "most", "rows", "columns", "row_setup", "column_setup"
    parameters = tuple(Symbol(name, 1) for name in names)
    tasks, least, most, rows, columns, row_setup, column_setup = parameters
    b = Builder("cheapest_cut")
    best, lowest = b.variable(ex.as_expr(least), "best"), b.variable(ex.as_expr(1 << 62), "lowest")
    with b.loop("blocks", most + 1, least) as blocks:
        height = b.symbol(ix.ceildiv(rows, blocks), "height")
        width = b.symbol(ix.ceildiv(columns, b.symbol(tasks // blocks, "groups", 1)), "width")
        cost = b.symbol(CELL * height * width + row_setup * height + column_setup * width, "cost")
        with b.if_(ex.apply("lt", cost, lowest)):
            b.assign(best, blocks)
            b.assign(lowest, cost)
    b.return_(best)
    return Function("cheapest_cut", parameters, b.finish(), ir.I64)


def dealt(
    frame: Frame, threads: Index, groups: Index, units: Index, most: Index
) -> tuple[Index, Index, Index]:
    """Makes the kernel's tasks. Gives this one's group, its first unit there, and how many it has.

    Every thread gets an equal run of all the units, however many groups there are. A run is cut
    into tasks where a group ends, or a block of up to `most` units. Some tasks may be empty.
    """
    b, parts = frame.b, ix.maximum(ix.ceildiv(units, most), 1)
    blocks, length = groups * parts, ix.ceildiv(units, parts)
    threads = ix.maximum(ix.minimum(threads, blocks * length), 1)
    each = ix.ceildiv(blocks, threads) + ix.minimum(blocks % threads, 1)
    task = frame.split_into(threads * each)
    parts, length, threads, each = (named(b, n, "count") for n in (parts, length, threads, each))
    thread, total = named(b, task // each, "thread"), groups * parts * length
    low, high = (named(b, total * n // threads, "unit") for n in (thread, thread + 1))
    block = named(b, low // length + task - thread * each, "block")
    group = named(b, block // parts, "group")
    skipped = group * parts * length
    first = b.symbol(ix.maximum(low, block * length) - skipped, "first")
    stop = ix.minimum(ix.minimum(high, (block + 1) * length) - skipped, units)
    count = b.symbol(ix.maximum(stop - first, 0), "units")
    with b.if_(ex.less(count, 1)):
        b.return_()
    return group, first, count
