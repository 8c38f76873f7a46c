"""Cuts a kernel into tasks that keep any number of threads equally busy."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Function, Var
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
    tasks = count if isinstance(count, int) else frame.argument(count, "tasks", 1)
    number, task = (0, task) if batch == 1 else ix.unravel(task, (batch, tasks))
    number, task = named(b, number, "part"), named(b, task, "part")
    if rows.cells == 1 or columns.cells == 1:
        # The tasks are no more than the cells, and all lie along one side.
        run = Runs.of(b, rows.cells * columns.cells, tasks).span(b, task)
        return (number, (0, 1), run) if rows.cells == 1 else (number, run, (0, 1))
    spans = b.allocate(DType.i64, [4], "spans")
    runs = frame.argument(rows.fewest, "fewest"), frame.argument(columns.fewest, "fewest")
    sides = rows.cells, columns.cells, rows.setup, columns.setup
    is_idle = b.call_for(ir.I64, frame.callee(_cut()), spans.pointer, task, tasks, *runs, *sides)
    with b.if_(ex.apply("ne", is_idle, 0)):
        b.return_()
    top, height, left, width = (b.symbol(spans.load(n), "span") for n in range(4))
    return number, (top, height), (left, width)


@cache
def _cut() -> Function:
    """Cuts a grid so that the largest of up to `tasks` costs least, and stores one task's spans.

    Gives 1 for a task that is left over.
    """
    spans, task = Var(ir.pointer_to(DType.i64, "private"), "spans"), Symbol("task")
    names = "tasks", "least", "least_groups", "rows", "columns", "row_setup", "column_setup"
    sizes = tuple(Symbol(name, 1) for name in names)
    tasks, least, least_groups, rows, columns, row_setup, column_setup = sizes
    b = Builder("cut_grid")
    most = b.symbol(ix.minimum(tasks // least_groups, rows), "most")
    best, lowest = b.variable(ex.as_expr(least), "best"), b.variable(ex.as_expr(1 << 62), "lowest")
    with b.if_(ex.less(least, most)), b.loop("blocks", most + 1, least) as tried:
        height = b.symbol(ix.ceildiv(rows, tried), "height")
        width = b.symbol(ix.ceildiv(columns, b.symbol(tasks // tried, "groups", 1)), "width")
        cost = b.symbol(CELL * height * width + row_setup * height + column_setup * width, "cost")
        with b.if_(ex.apply("lt", cost, lowest)):
            b.assign(best, tried)
            b.assign(lowest, cost)
    blocks = b.symbol(best, "blocks", 1)
    groups = named(b, ix.minimum(tasks // blocks, columns), "groups")
    block = named(b, task // groups, "block")
    with b.if_(ex.less(blocks - 1, block)):
        b.return_(1)
    down = Runs.of(b, rows, blocks).span(b, block)
    across = Runs.of(b, columns, groups).span(b, task - block * groups)
    for n, each in enumerate((*down, *across)):
        b.store(spans, n, each)
    b.return_(0)
    return Function("cut_grid", (spans, task, *sizes), b.finish(), ir.I64)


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
