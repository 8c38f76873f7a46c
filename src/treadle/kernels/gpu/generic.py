"""GPU kernels for any group in any dtype. Neighbouring threads touch neighbouring memory."""

from __future__ import annotations

from functools import partial

from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels import decoding
from treadle.kernels.folds import scan_line
from treadle.kernels.frame import Frame
from treadle.kernels.generic import concat_parts, describe
from treadle.kernels.gpu import grid, reduction, scatter, sorting
from treadle.kernels.gpu.access import along, contiguity
from treadle.kernels.gpu.grid import THREADS, Job
from treadle.kernels.sums import Totals
from treadle.loops.vectorize import accumulator
from treadle.schedule.compute import Compute
from treadle.schedule.workgroup import Team

#: The side of the square that a workgroup transposes.
TILE = 32


def build(frame: Frame) -> None:
    match frame.node.op:
        case g.Scan() as op:
            jobs = [_scan(frame, op)]
        case g.Scatter() as op:
            jobs = [scatter.by_owners(frame, op)]
        case g.Update() as op:
            jobs = [scatter.update(frame, op)]
        case g.Sort():
            jobs = [sorting.sort_runs(frame)]
        case g.Merge():
            jobs = [sorting.merge_runs(frame)]
        case g.Concat(axis):
            jobs = [_map(frame, part) for part in concat_parts(frame, axis)]
        case g.Append():
            jobs = [_map(frame, part) for part in decoding.appended_parts(frame)]
        case g.MergeAttention():
            jobs = [_map(frame, decoding.merged(frame))]
        case g.CachedAttention():
            rows = frame.result.shape[:-1]
            jobs = [grid.one_thread_each(frame, rows, 1, partial(decoding.attend_alone, frame))]
        case _:
            compute = describe(frame)
            jobs = [reduction.job(frame, compute) if compute.reduction else _map(frame, compute)]
    grid.launch(frame, *jobs)


def _map(frame: Frame, compute: Compute) -> Job:
    shape, minor = compute.shape, frame.group.minor[frame.result]
    scores = contiguity(frame, shape, lambda i: compute.term(i, ()))
    if shape and max(scores) > max(scores[minor], 0):
        read_axis = scores.index(max(scores))
        if min(grid.estimate(shape[axis]) for axis in (read_axis, minor)) >= TILE // 4:
            return _transpose(frame, compute, read_axis, minor)
    return grid.for_each(frame, shape, minor, lambda i: compute.store(i, compute.term(i, ())))


def _transpose(frame: Frame, compute: Compute, read_axis: int, write_axis: int) -> Job:
    """Computes a tile along one axis and stores it along another, through shared memory."""
    b, shape, axes = frame.b, compute.shape, (read_axis, write_axis)
    tiles = [ix.ceildiv(size, TILE) if axis in axes else size for axis, size in enumerate(shape)]

    def build(task: Index, thread: Index) -> None:
        corner = grid.unravel(task, tiles, write_axis)
        # The spare column puts the elements of a column in different banks.
        tile = b.allocate(frame.result.dtype, (TILE, TILE + 1), "tile", "shared")
        for is_reading in (True, False):
            with b.loop("turn", TILE * TILE // THREADS) as turn:
                slow, fast = ix.unravel(turn * THREADS + thread, (TILE, TILE))
                cell, at = (fast, slow) if is_reading else (slow, fast), corner
                for axis, offset in zip(axes, cell, strict=True):
                    at = along(at, axis, corner[axis] * TILE + offset)
                with b.if_(ex.both(*(ex.less(at[axis], shape[axis]) for axis in axes))):
                    if is_reading:
                        b.write(tile, cell, compute.terms(at, ())[0])
                    else:
                        compute.store(at, tile.load(*cell))
            if is_reading:
                b.barrier()

    return Job(ix.product(tiles), build)


def _scan(frame: Frame, op: g.Scan) -> Job:
    """A thread for each line where the lines lie side by side, and otherwise a team."""
    b, (x,), axis = frame.b, frame.node.inputs, op.axis
    lines, length, minor = along(x.shape, axis, 1), x.shape[axis], frame.group.minor[frame.result]

    def scan_alone(at: Shape) -> None:
        scan_line(frame, op, lambda position: along(at, axis, position))

    def scan_together(team: Team, at: Shape, is_wanted: Expr | None) -> None:
        carried, turns = accumulator(b, op.reducer, x.dtype), ix.ceildiv(length, team.size)
        totals = Totals(b, [carried], turns, op.reducer)
        with totals.loop("turn", turns) as turn:
            position = turn * team.size + team.member
            # What lies past the end comes after every result, so its value does not matter.
            indices = along(at, axis, b.symbol(ix.minimum(position, length - 1), "position"))
            running, total = team.scan(op.reducer, frame.read(x, indices))
            with b.if_(ex.both(is_wanted, ex.less(position, length))):
                frame.write(indices, totals.so_far(carried, ex.apply(op.reducer, carried, running)))
            b.assign(carried, ex.apply(op.reducer, carried, total))

    count = ix.product(lines)
    if length == 1 or (axis != minor and grid.estimate(count) >= grid.COLUMNS):
        return grid.for_each(frame, lines, minor, scan_alone)
    layout = grid.teams_along_rows(frame, count, grid.likely_length(count, length))
    return grid.one_team_each(frame, lines, minor, layout, scan_together)
