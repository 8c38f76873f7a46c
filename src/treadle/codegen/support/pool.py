"""The launch of a kernel on the pool's threads.

A launch deals each thread of its team a contiguous share of the tasks. A thread takes its own from
the front, so that it stays on the data that it produced in the last launch and its prefetches are
for its own next task. Then it steals from the back of the others'. The caller is thread 0, and can
finish a launch alone: it waits only for tasks that a worker has claimed. A worker that is in
several teams takes a task from each in turn.

A claim is one compare-and-exchange of a share's word. The word holds all that makes the claim
valid, so a worker that was descheduled for any number of launches cannot make a wrong one. It
reads the kernel only after a claim, when the launch cannot end without it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.codegen.support import linux, teams
from treadle.codegen.support.layout import LINE, Call, Pool, Share, Team, Worker
from treadle.codegen.support.signals import poll
from treadle.codegen.support.teams import team_at, worker_at
from treadle.codegen.support.words import WORD, WordBuilder, eq, lt, ne, routine
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index
from treadle.ir.nodes import Expr

#: A share's word has these digits, each as its place and its base: the start and the end of the
#: unclaimed tasks, the number before that of the launch's first worker, and its count of workers.
_START, _END = (1, 1 << 20), (1 << 20, 1 << 20)
_BEFORE, _HELPERS = (1 << 40, abi.MAX_THREADS), (abi.MAX_THREADS << 40, abi.MAX_THREADS)
#: A launch with more tasks than a digit holds goes in rounds.
_ROUND = _START[1] - 1

#: A task that is not short polls by itself, and a poll takes as long as a few of the shortest.
_TASKS_PER_POLL = 32

#: Spans the serial work between two kernels, and Python's between two runs.
_WORKER_SPIN_NANOSECONDS = 1_000_000
#: Longer than the usual gap between the first thread to finish and the last.
_CALLER_SPIN_NANOSECONDS = 200_000
_SPINS_PER_CLOCK_READ = 256


@routine("treadle_parallel_for")
def parallel_for(
    b: WordBuilder, context: Index, kernel: Index, arguments: Index, tasks: Index, site: Index
) -> None:
    profile = b.get(context, Call.PROFILE)
    with b.if_(eq(profile, 0)):
        b.return_(_launch(b, context, kernel, arguments, tasks))
    start = linux.nanoseconds(b)
    _launch(b, context, kernel, arguments, tasks)
    b.set(profile, 2 * site, b.get(profile, 2 * site) + linux.nanoseconds(b) - start)
    b.set(profile, 2 * site + 1, b.get(profile, 2 * site + 1) + 1)


@routine("treadle_launch")
def _launch(b: WordBuilder, context: Index, kernel: Index, arguments: Index, tasks: Index) -> None:
    with b.if_(ex.apply("and", lt(1, b.get(context, abi.Context.THREADS)), lt(1, tasks))):
        with b.if_(eq(b.get(context, Call.TEAM), 0)):
            teams.gather(b, context, _worker.address)
        team = b.get(context, Call.TEAM)
        with b.if_(ne(team, 0)):
            b.set(team, Team.KERNEL, kernel)
            b.set(team, Team.ARGUMENTS, arguments)
            with _in_groups(b, context, tasks, _ROUND) as (first, count):
                b.set(team, Team.FIRST_TASK, first)
                _run_round(b, context, team, count)
            b.return_(0)
    with (
        _in_groups(b, context, tasks, _TASKS_PER_POLL) as (first, count),
        b.loop("task", count) as task,
    ):
        b.call(ex.as_expr(kernel), arguments, first + task, 0)


@contextmanager
def _in_groups(
    b: WordBuilder, context: Index, tasks: Index, size: int
) -> Iterator[tuple[Index, Index]]:
    """Gives the first task and the count of each group, or returns if the run is stopped."""
    done = b.variable(ex.as_expr(0), "done")
    with b.while_(lt(done, tasks)):
        b.return_if(ne(poll(b, context), 0))
        first = b.word(done)
        count = b.word(ix.minimum(tasks - first, size))
        yield first, count
        b.assign(done, first + count)


def _run_round(b: WordBuilder, context: Index, team: Index, tasks: Index) -> None:
    most = b.get(team, Team.HELPERS)
    before, helpers = b.get(team, Team.LAST) - most, b.word(ix.minimum(most, tasks - 1))
    threads = b.symbol(helpers + 1, "threads", 1)
    b.atomic("exchange", team, Team.REMAINING, tasks)
    with b.loop("thread", threads) as thread:
        start, end = [ix.ceildiv(tasks * edge, threads) for edge in (thread, thread + 1)]
        digits = (_START, start), (_END, end), (_BEFORE, before), (_HELPERS, helpers)
        word = ix.total(place * digit for (place, _), digit in digits)
        b.atomic("exchange", _share(team, _unless_caller(b, thread, before)), Share.TASKS, word)
    with b.loop("thread", threads, 1) as thread:
        worker = worker_at(b.get(team, Team.POOL), before + thread)
        with b.if_(ne(b.atomic("load", worker, Worker.ASLEEP), 0)):
            teams.wake(b, worker)
    _work(b, team, 0, context)
    with b.if_(ne(b.atomic("load", team, Team.REMAINING), 0)):
        _wait_for_workers(b, context, team)


@routine("treadle_wait_for_workers")
def _wait_for_workers(b: WordBuilder, context: Index, team: Index) -> None:
    def return_if_done() -> None:
        b.return_if(eq(b.atomic("load", team, Team.REMAINING), 0))

    with _spinning(b, _CALLER_SPIN_NANOSECONDS):
        return_if_done()
    with b.forever():
        # The worker that is late may be waiting for this very processor.
        linux.yield_processor(b)
        return_if_done()
        poll(b, context)


@routine("treadle_work")
def _work(b: WordBuilder, team: Index, number: Index, home: Index) -> None:
    """Runs tasks until none is left to claim, or until another team's turn comes.

    `number` is the worker's, and `home` its pool. For the caller they are 0 and its context.
    """
    own = _share(team, number)
    b.set(own, Share.UNFINISHED, 0)
    dealt = b.atomic("load", own, Share.TASKS)
    before, threads = b.word(_digit(dealt, _BEFORE)), b.word(_digit(dealt, _HELPERS)) + 1
    thread = _unless_caller(b, number, -before)
    is_stopped, must_leave = (b.variable(ex.FALSE, name) for name in ("is_stopped", "must_leave"))
    with b.loop("distance", threads) as distance:
        share = _share(team, _unless_caller(b, b.word((thread + distance) % threads), before))
        is_own = eq(distance, 0)
        finished = b.variable(ex.as_expr(0), "finished")
        latest = b.variable(ex.as_expr(b.atomic("load", share, Share.TASKS)), "latest")
        with b.while_(ex.apply("and", _has_task_for(latest, number), ex.apply("not", must_leave))):
            word = b.word(latest)
            claimed = b.word(ex.select(is_own, ex.as_expr(word + _START[0]), word - _END[0]))
            b.assign(latest, b.atomic("compare_exchange", share, Share.TASKS, word, claimed))
            with b.if_(eq(latest, word)):
                # The caller of a run that is stopped claims tasks so that nobody runs them.
                with b.if_(ex.apply("not", is_stopped)):
                    place = b.word(ex.select(is_own, _digit(word, _START), _digit(claimed, _END)))
                    b.call(
                        ex.as_expr(b.get(team, Team.KERNEL)),
                        b.get(team, Team.ARGUMENTS),
                        b.get(team, Team.FIRST_TASK) + place,
                        _unless_caller(b, number, -b.word(_digit(word, _BEFORE))),
                    )
                b.assign(finished, ex.add(finished, 1))
                b.assign(latest, claimed)
                with b.if_(eq(number, 0)):
                    with b.if_(eq(ex.apply("and", finished, _TASKS_PER_POLL - 1), 0)):
                        b.assign(is_stopped, ne(poll(b, home), 0))
                with b.else_(), b.if_(lt(1, b.atomic("load", home, Pool.TEAMS))):
                    other = _next_team(b, home, number, team)
                    b.assign(must_leave, ex.apply("and", ne(other, 0), ne(other, team)))
        # Counting once for each share, not for each task, keeps this cache line quiet.
        with b.if_(ne(finished, 0)):
            remaining = b.atomic("add", team, Team.REMAINING, ex.apply("neg", finished))
            b.return_if(eq(remaining, finished))
        with b.if_(must_leave):
            b.set(own, Share.UNFINISHED, 1)
            b.return_(0)
        # If the next launch has begun, this thread's own share of it comes first.
        b.return_if(_has_task_for(b.atomic("load", own, Share.TASKS), number))


@routine("treadle_next_team")
def _next_team(b: WordBuilder, pool: Index, number: Index, last: Index) -> None:
    """The first team after `last`, in a ring that ends with it, to have work for a worker; or 0."""
    count = b.atomic("load", pool, Pool.TEAMS)
    team = b.variable(ex.as_expr(last), "team")
    with b.loop("turn", count):
        following = ex.add(team, Team.WORDS * WORD)
        b.assign(team, ex.select(lt(following, team_at(pool, count)), following, team_at(pool, 0)))
        own = _share(b.word(team), number)
        is_dealt = _has_task_for(b.atomic("load", own, Share.TASKS), number)
        b.return_if(ex.apply("or", is_dealt, ne(b.get(own, Share.UNFINISHED), 0)), team)


@routine("treadle_worker", is_cold=True)
def _worker(b: WordBuilder, worker: Index) -> None:
    pool, number = b.get(worker, Worker.POOL), b.get(worker, Worker.NUMBER)
    team = b.variable(ex.as_expr(team_at(pool, 0)), "team")
    with b.forever():
        b.assign(team, _wait_for_team(b, pool, number, team))
        b.return_if(eq(team, 0))
        _work(b, team, number, pool)


@routine("treadle_wait_for_team")
def _wait_for_team(b: WordBuilder, pool: Index, number: Index, last: Index) -> None:
    """Gives 0 if the pool is stopping."""
    worker = worker_at(pool, number)
    with b.forever():
        with _spinning(b, _WORKER_SPIN_NANOSECONDS):
            team = _next_team(b, pool, number, last)
            b.return_if(ne(team, 0), team)
        # Either a launch sees this flag, or this thread sees the launch's share.
        b.atomic("exchange", worker, Worker.ASLEEP, 1)
        b.return_if(ne(b.atomic("load", pool, Pool.STOPPING), 0))
        with b.if_(eq(_next_team(b, pool, number, last), 0)):
            linux.sleep_while(b, worker, Worker.ASLEEP, 1)
        b.atomic("exchange", worker, Worker.ASLEEP, 0)


@contextmanager
def _spinning(b: WordBuilder, nanoseconds: int) -> Iterator[None]:
    """Repeats a body for a time. The shortest waits end before the clock is first read."""
    start = b.variable(ex.as_expr(0), "start")
    now = b.variable(ex.as_expr(0), "now")
    with b.while_(lt(ex.sub(now, start), nanoseconds)):
        with b.loop("spin", _SPINS_PER_CLOCK_READ):
            yield
            linux.pause(b)
        b.assign(now, linux.nanoseconds(b))
        b.assign(start, ex.select(eq(start, 0), now, start))


def _share(team: Index, number: Index) -> Index:
    return team + (number * LINE + Team.FIRST_SHARE) * WORD


def _unless_caller(b: WordBuilder, thread: Index, shift: Index) -> Index:
    """Turns a number in a launch into one in the pool, or back. The caller's is 0 in both."""
    return b.word(ex.select(eq(thread, 0), ex.as_expr(0), thread + shift))


def _digit(word: Index | Expr, digit: tuple[int, int]) -> Expr:
    place, base = digit
    return ex.apply("and", ex.apply("shr", word, place.bit_length() - 1), base - 1)


def _has_task_for(word: Index | Expr, number: Index) -> Expr:
    thread = ex.sub(number, _digit(word, _BEFORE))
    is_helper = ex.apply("and", lt(0, thread), ex.apply("le", thread, _digit(word, _HELPERS)))
    is_left = lt(_digit(word, _START), _digit(word, _END))
    return ex.apply("and", is_left, ex.apply("or", eq(number, 0), is_helper))


ROUTINES = (parallel_for, _launch, _wait_for_workers, _work, _next_team, _worker, _wait_for_team)
