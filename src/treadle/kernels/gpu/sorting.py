"""Sorting on a GPU: runs by a bitonic network in shared memory, then a launch for each merge."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.graph import nodes as g
from treadle.graph import ops
from treadle.graph.nodes import Graph, Node, Value
from treadle.graph.rewrite import rewrite
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels.frame import Frame
from treadle.kernels.gpu import grid
from treadle.kernels.gpu.grid import THREADS, Job
from treadle.kernels.sorting import merge

#: The longest run that a workgroup sorts has 2 ** LEVELS elements, in 16 KiB.
LEVELS = 11
RUN = 1 << LEVELS
#: The results of a merge that one thread makes, after one search for where they come from.
SHARE = 8


def divide_sorts(graph: Graph) -> Graph:
    return rewrite(graph, _in_runs)


def _in_runs(node: Node) -> Value | None:
    if node.op != g.Sort():
        return None
    (x,), length = node.inputs, node.inputs[0].shape[1]
    x = ops.emit(g.Sort(RUN), [x], x.dtype, x.shape)

    def merged(runs: Value, run: Value) -> Value:
        return ops.emit(g.Merge(), [runs, run], runs.dtype, runs.shape)

    def double(state: Sequence[Value]) -> list[Value]:
        _, run, runs = state
        return [ops.less(ops.mul(run, 2), length), ops.mul(run, 2), merged(runs, run)]

    if isinstance(length, int):
        for level in range(LEVELS, max(length - 1, 0).bit_length()):
            x = merged(x, ops.scalar(1 << level))
        return x
    if ix.at_most(length, RUN):
        return x
    return ops.loop([ops.less(RUN, ops.scalar(length)), ops.scalar(RUN), x], double)[2]


def sort_runs(frame: Frame) -> Job:
    """Rows are padded to whole runs, of a power of two. A workgroup takes several short ones."""
    b, (x,) = frame.b, frame.node.inputs
    rows, length = x.shape
    is_above = [ix.minimum(ix.maximum(length - (1 << level), 0), 1) for level in range(LEVELS)]
    run = 1 + ix.total(each * (1 << level) for level, each in enumerate(is_above))
    width = ix.ceildiv(length, run) * run
    held = max(run, 2 * THREADS) if isinstance(run, int) else RUN

    def build(task: Index, thread: Index) -> None:
        tile = b.allocate(DType.i64, (held,), "tile", "shared")
        padded = width if isinstance(width, int) else b.symbol(width, "width", 1)

        def place(slot: Index) -> tuple[Shape, Expr | None]:
            row, column = (task * held + slot) // padded, (task * held + slot) % padded
            return (row, column), ex.both(ex.less(row, rows), ex.less(column, length))

        with b.loop("turn", held // THREADS) as turn:
            slot = turn * THREADS + thread
            b.write(tile, (slot,), frame.read_or(x, *place(slot), DType.i64.highest))
        b.barrier()
        _sort_in_shared_memory(b, tile, held, thread, ix.total(is_above))
        with b.loop("turn", held // THREADS) as turn:
            slot = turn * THREADS + thread
            at, is_inside = place(slot)
            with b.if_(is_inside):
                frame.write(at, tile.load(slot))

    return Job(ix.ceildiv(rows * width, held), build)


def _sort_in_shared_memory(
    b: Builder, tile: Buffer, held: int, thread: Index, levels: Index
) -> None:
    """Each merge starts with mirrored partners, so that every exchange has the same direction."""
    with b.loop("level", levels) as level, b.loop("step", level + 1) as step:
        stride = b.let(ex.apply("shl", ex.as_expr(1), level - step), "stride")
        flipped = b.let(ex.select(ex.less(step, 1), ex.sub(ex.mul(stride, 2), 1), stride))
        with b.loop("turn", held // 2 // THREADS) as turn:
            pair = turn * THREADS + thread
            below = ex.sub(2 * pair, ex.apply("and", ex.sub(stride, 1), pair))
            low = b.symbol(below, "low", 0, held - 1)
            high = b.symbol(ex.apply("xor", flipped, low), "high", 0, held - 1)
            first, second = b.let(tile.load(low)), b.let(tile.load(high))
            b.write(tile, (low,), ex.apply("min", first, second))
            b.write(tile, (high,), ex.apply("max", first, second))
        b.barrier()


def merge_runs(frame: Frame) -> Job:
    """A thread finds by bisection how many of the results before its own each run supplies."""
    b, (x, run_length) = frame.b, frame.node.inputs
    rows, length = x.shape

    def merge_share(at: Shape) -> None:
        row, first = at[0], at[1] * SHARE

        def load(column: Index) -> Expr:
            return frame.read(x, (row, column))

        run = b.symbol(frame.read(run_length, ()), "run", RUN)
        start = b.symbol(first // (2 * run) * (2 * run), "start")
        middle, end = (b.symbol(ix.minimum(start + n * run, length), "end") for n in (1, 2))
        low = b.variable(ex.as_expr(ix.maximum(start, first + middle - end)), "low")
        high = b.variable(ex.as_expr(ix.minimum(first, middle)), "high")
        with b.while_(ex.apply("lt", low, high)):
            probe = b.symbol(ex.apply("shr", ex.add(low, high), 1), "probe")
            is_taken = b.let(ex.apply("le", load(probe), load(middle + first - probe - 1)))
            b.assign(low, ex.select(is_taken, ex.as_expr(probe + 1), low))
            b.assign(high, ex.select(is_taken, high, probe))
        left = b.symbol(low, "left")
        merge(
            b,
            load,
            lambda column, element: frame.write((row, column), element),
            ((left, middle), (middle + first - left, end)),
            (first, ix.minimum(first + SHARE, length)),
        )

    return grid.one_thread_each(frame, (rows, ix.ceildiv(length, SHARE)), 1, merge_share)
