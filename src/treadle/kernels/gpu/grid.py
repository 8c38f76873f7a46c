"""Hands the positions of a tensor to threads or to teams, neighbours in memory to neighbours."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.ir.sizes import Values, roots_of
from treadle.kernels.frame import Frame
from treadle.kernels.gpu.access import along, run_lanes, vector_width
from treadle.schedule.workgroup import Team

#: A whole number of waves on every chip, and small enough that several share a compute unit.
THREADS = 256
#: Neighbouring results that a workgroup takes when their terms lie side by side: a line of f32.
COLUMNS = 32
#: With this many threads at work, a GPU gains nothing from dividing each result among several.
ENOUGH_THREADS = 1 << 15
#: Stands in for a symbol where threads are laid out by a size. Any layout is correct.
USUAL_SIZE = 64


@frozen
class Job:
    """Work for some workgroups of `THREADS` threads."""

    workgroups: Index
    #: Takes the workgroup among these, and the thread.
    build: Callable[[Index, Index], object]


def launch(frame: Frame, *jobs: Job) -> None:
    """Makes the kernel whose workgroups do these jobs."""
    b, jobs = frame.b, tuple(job for job in jobs if job.workgroups != 0)
    task, thread = frame.split_into_workgroups(ix.total(job.workgroups for job in jobs), THREADS)
    if len(jobs) == 1:
        jobs[0].build(task, thread)
        return
    first: Index = 0
    for job in jobs:
        with b.if_(ex.within(task - first, job.workgroups)):
            job.build(b.symbol(task - first, "task", 0, job.workgroups - 1), thread)
        first += job.workgroups


def for_each(frame: Frame, shape: Shape, minor: int, body: Callable[[Shape], object]) -> Job:
    """Runs `body` at each position, in vectors along axis `minor` where the accesses allow."""
    lanes = vector_width(frame, shape, minor, body)
    if lanes == 1:
        return one_thread_each(frame, shape, minor, body)

    def run_vector(at: Shape) -> None:
        run_lanes(frame, lanes, at[minor] * lanes, lambda i: body(along(at, minor, i)))

    return one_thread_each(frame, along(shape, minor, shape[minor] // lanes), minor, run_vector)


def one_thread_each(frame: Frame, shape: Shape, minor: int, body: Callable[[Shape], object]) -> Job:
    count = ix.product(shape)

    def build(task: Index, thread: Index) -> None:
        flat = task * THREADS + thread
        with frame.b.if_(ex.less(flat, count)):
            body(unravel(frame.b.symbol(flat, "position", 0, count - 1), shape, minor))

    return Job(ix.ceildiv(count, THREADS), build)


def one_team_each(
    frame: Frame,
    shape: Shape,
    minor: int,
    layout: tuple[int, int],
    body: Callable[[Team, Shape, Expr | None], object],
) -> Job:
    """Runs `body(team, position, is_wanted)` in teams whose `layout` is their size and stride.

    A team past the end must still reach every barrier. It repeats the last position, with
    `is_wanted` false, and then must store nothing.
    """
    gpu, count, teams = frame.target.gpu, ix.product(shape), THREADS // layout[0]
    assert gpu

    def build(task: Index, thread: Index) -> None:
        team = Team(frame.b, thread, THREADS, gpu.wave_size, *layout)
        flat = task * teams + team.number
        if is_wanted := None if count % teams == 0 else ex.less(flat, count):
            flat = ix.minimum(flat, count - 1)
        position = unravel(frame.b.symbol(flat, "position", 0, count - 1), shape, minor)
        body(team, position, is_wanted)

    return Job(ix.ceildiv(count, teams), build)


def teams_along_rows(frame: Frame, rows: Index, length: Index) -> tuple[int, int]:
    """The layout for terms that lie side by side. A team within a wave needs no barrier."""
    assert frame.target.gpu
    wave_size, terms = frame.target.gpu.wave_size, estimate(length)
    is_wave_enough = terms <= 2 * wave_size or (
        terms <= 8 * wave_size and estimate(rows) * wave_size >= ENOUGH_THREADS // 8
    )
    return min(power_of_two(terms), wave_size if is_wave_enough else THREADS), 1


def teams_down_columns(columns: Index, length: Index) -> tuple[int, int]:
    """The layout for results whose terms lie beside those of the next result."""
    results, terms = estimate(columns), estimate(length)
    if results >= ENOUGH_THREADS or terms < 32:
        return 1, 1
    stride = min(power_of_two(results), COLUMNS)
    return min(THREADS // stride, power_of_two(terms // 4)), stride


def unravel(flat: Index, shape: Sequence[Index], minor: int) -> Shape:
    """The position that comes `flat`-th in memory, where axis `minor` is the contiguous one."""
    if not shape:
        return ()
    *outer, inner = ix.unravel(flat, [*shape[:minor], *shape[minor + 1 :], shape[minor]])
    return *outer[:minor], inner, *outer[minor:]


def estimate(size: Index) -> int:
    return max(ix.evaluate(size, Values(dict.fromkeys(roots_of(size), USUAL_SIZE))), 1)


def likely_length(lines: Index, length: Index) -> Index:
    """A few lines of unknown length are taken to be long, since idle threads then cost nothing."""
    is_open = not isinstance(length, int) and not ix.at_most(length, THREADS)
    return 4 * THREADS if is_open and ix.at_most(lines, COLUMNS) else length


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
