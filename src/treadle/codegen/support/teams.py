"""The pool's threads, and which of them help which call.

A call holds a team from its first parallel launch to its end: its own thread, and a range of the
workers. Calls get different workers while there are processors for them, and then the same ones.
"""

from __future__ import annotations

from treadle.codegen.support import linux
from treadle.codegen.support.layout import LINE, MOST_TEAMS, Call, Pool, Runtime, Team, Worker
from treadle.codegen.support.words import WORD, WordBuilder, eq, lt, ne, routine
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index


def team_at(pool: Index, number: Index) -> Index:
    return pool + (number * Team.WORDS.value + Pool.FIRST_TEAM) * WORD


def worker_at(pool: Index, number: Index) -> Index:
    return pool + (number * LINE + Pool.FIRST_WORKER) * WORD


@routine("treadle_current_pool")
def current_pool(b: WordBuilder, runtime: Index) -> None:
    """This process's pool, or 0. After a fork the parent's is abandoned, in whatever state."""
    process = linux.process_id(b)
    known = b.atomic("load", runtime, Runtime.POOL)
    with b.if_(ne(known, 0)):
        b.return_if(eq(b.get(known, Pool.PROCESS), process), known)
    fresh = linux.map_zeros(b, Pool.WORDS * WORD)
    b.return_if(eq(fresh, 0))
    b.set(fresh, Pool.PROCESS, process)
    winner = b.atomic("compare_exchange", runtime, Runtime.POOL, known, fresh)
    b.return_if(eq(winner, known), fresh)
    linux.unmap(b, fresh, Pool.WORDS * WORD)
    b.return_(winner)


@routine("treadle_gather")
def gather(b: WordBuilder, context: Index, program: Index) -> None:
    """Gives the call a team, if one is free. A new worker runs `program` on its record."""
    runtime = b.get(context, Call.RUNTIME)
    pool = current_pool(b, runtime)
    b.return_if(eq(pool, 0))
    taken = b.variable(ex.as_expr(0), "taken")
    with b.loop("team", MOST_TEAMS) as number:
        team = team_at(pool, number)
        with b.if_(eq(b.atomic("exchange", team, Team.BUSY, 1), 0)):
            wanted = b.get(context, abi.Context.THREADS) - 1
            # This caller and those before it have a processor each.
            room = b.get(runtime, Runtime.PROCESSORS) - number - 1
            last = b.word(ix.maximum(ix.minimum(b.word(taken) + wanted, room), wanted))
            last = b.word(ix.minimum(last, _grow(b, pool, number + 1, last, program)))
            b.set(team, Team.POOL, pool)
            b.set(team, Team.LAST, last)
            b.set(team, Team.HELPERS, ix.minimum(wanted, last))
            b.set(context, Call.TEAM, team)
            b.return_(0)
        b.assign(taken, b.get(team, Team.LAST))


def disband(b: WordBuilder, context: Index) -> None:
    team = b.get(context, Call.TEAM)
    with b.if_(ne(team, 0)):
        b.atomic("exchange", team, Team.BUSY, 0)
        b.set(context, Call.TEAM, 0)


def _grow(b: WordBuilder, pool: Index, teams: Index, workers: Index, program: Index) -> Index:
    """Gives how many workers there are, which is fewer than wanted if the system refused one."""
    counts = (Pool.TEAMS, teams), (Pool.WORKERS, workers)
    with b.if_(ex.apply("or", *(lt(b.atomic("load", pool, x), least) for x, least in counts))):
        is_held = b.variable(ex.as_expr(b.atomic("exchange", pool, Pool.GROWING, 1)), "is_held")
        with b.while_(ne(is_held, 0)):
            linux.yield_processor(b)
            b.assign(is_held, b.atomic("exchange", pool, Pool.GROWING, 1))
        b.atomic("exchange", pool, Pool.TEAMS, ix.maximum(b.get(pool, Pool.TEAMS), teams))
        with b.loop("worker", workers + 1, b.get(pool, Pool.WORKERS) + 1) as number:
            with b.if_(eq(b.get(pool, Pool.EXHAUSTED), 0)):
                worker = worker_at(pool, number)
                b.set(worker, Worker.POOL, pool)
                b.set(worker, Worker.NUMBER, number)
                with b.if_(linux.start_thread(b, program, worker, worker + Worker.HANDLE * WORD)):
                    b.atomic("exchange", pool, Pool.WORKERS, number)
                with b.else_():
                    b.set(pool, Pool.EXHAUSTED, 1)
        b.atomic("exchange", pool, Pool.GROWING, 0)
    return b.atomic("load", pool, Pool.WORKERS)


def wake(b: WordBuilder, worker: Index) -> None:
    b.atomic("exchange", worker, Worker.ASLEEP, 0)
    linux.wake(b, worker, Worker.ASLEEP)


def stop(b: WordBuilder, runtime: Index) -> None:
    """Ends the workers, waits until they have left this code, and frees the pool."""
    pool = b.get(runtime, Runtime.POOL)
    with b.if_(ne(pool, 0)):
        # The workers of a parent are not in the child of its fork.
        with b.if_(eq(b.get(pool, Pool.PROCESS), linux.process_id(b))):
            b.atomic("exchange", pool, Pool.STOPPING, 1)
            end = b.get(pool, Pool.WORKERS) + 1
            with b.loop("worker", end, 1) as number:
                wake(b, worker_at(pool, number))
            with b.loop("worker", end, 1) as number:
                linux.join_thread(b, b.get(worker_at(pool, number), Worker.HANDLE))
        linux.unmap(b, pool, Pool.WORDS * WORD)


ROUTINES = (current_pool, gather)
