"""A queue's life, a run on it, and the functions that it offers to the entry."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.codegen.support import signals
from treadle.codegen.support.gpu import blocks, driver, graphs, launches
from treadle.codegen.support.gpu.layout import (
    GRAPHS,
    OWN_STREAM,
    STAGING_BYTES,
    Block,
    Failure,
    Launch,
    Move,
    Queue,
    Site,
)
from treadle.codegen.support.layout import Call
from treadle.codegen.support.words import WORD, WordBuilder, eq, lt, ne, routine
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.abi import Context
from treadle.ir.index import Index

#: The flag of a stream that does not wait for the default one.
_NON_BLOCKING = 1


@routine("treadle_gpu_create")
def create(b: WordBuilder, gpu: Index, stream: Index, interpreter: Index) -> None:
    """Gives a queue or 0. If it has a `FAILURE`, it is good only to be destroyed."""
    queue = b.result("calloc", int(Queue.WORDS), WORD)
    b.return_if(eq(queue, 0))
    for field, function in _TABLE.items():
        b.set(queue, field, function.address)
    b.set(queue, Context.THREADS, 1)
    b.set(queue, Call.INTERPRETER, interpreter)
    b.set(queue, Queue.GPU, gpu)
    b.set(queue, Queue.STREAM, stream)
    with driver.current(b, queue):
        with b.if_(eq(stream, OWN_STREAM)):
            own = driver.make(b, queue, "StreamCreate", _NON_BLOCKING)
            b.set(queue, Queue.STREAM, own)
            b.set(queue, Queue.OWNS_STREAM, 1)
        with b.else_():
            _refuse_capture(b, queue)
        with b.if_(driver.is_going(b, queue)):
            staging = driver.make(b, queue, "MemHostAlloc", STAGING_BYTES + WORD, 0)
            b.set(queue, Queue.STAGING, staging)
    b.return_(queue)


@routine("treadle_gpu_destroy")
def destroy(b: WordBuilder, queue: Index) -> None:
    """Waits for the whole device, because a caller's stream may have gone by now."""
    with driver.current(b, queue):
        with b.if_(ne(b.get(queue, Queue.IS_BUSY), 0)):
            driver.call(b, queue, "CtxSynchronize")
            b.set(queue, Queue.IS_BUSY, 0)
        with b.loop("graph", GRAPHS) as number:
            graphs.forget(b, queue, graphs.graph_at(queue, number))
        b.set(queue, Queue.RUNS, -1)
        blocks.free_spares(b, queue, Block.HELD.value)
        driver.release(b, queue, "MemFree", queue, Call.ARENA)
        driver.release(b, queue, "MemFreeHost", queue, Queue.STAGING)
        with b.if_(ne(b.get(queue, Queue.OWNS_STREAM), 0)):
            driver.release(b, queue, "StreamDestroy", queue, Queue.STREAM)
    b.call("free", b.get(queue, Queue.PENDING))
    b.call("free", queue)


@routine("treadle_gpu_run")
def run(
    b: WordBuilder,
    queue: Index,
    entry: Index,
    weights: Index,
    inputs: Index,
    outputs: Index,
    moves: Index,
    profile: Index,
) -> None:
    """As `abi.CALL`, but it waits for the device only if it fails. `abi.STOPPED` has a `FAILURE`.

    `moves` lists the inputs that the kernels cannot read where they are. The outputs last until
    the next run, unless they are handed over.
    """
    status = b.variable(ex.as_expr(abi.STOPPED), "status")
    with signals.without_lock(b, queue), driver.current(b, queue):
        b.set(queue, Call.PROFILE, profile)
        b.set(queue, Queue.RUNS, b.get(queue, Queue.RUNS) + 1)
        with b.if_(eq(b.get(queue, Queue.OWNS_STREAM), 0)):
            _refuse_capture(b, queue)
        _bring_in(b, queue, inputs, moves)
        with b.if_(driver.is_going(b, queue)):
            b.assign(status, b.result(ex.as_expr(entry), queue, weights, inputs, outputs))
        with b.if_(ne(status, abi.OK)):
            b.set(queue, Queue.COUNT, 0)
        graphs.submit(b, queue)
        has_failed = ex.apply("or", ne(status, abi.OK), driver.is_stopped(b, queue))
        may_wait = ne(b.get(queue, Queue.FAILURE), Failure.IS_CAPTURING.value)
        with b.if_(ex.both(has_failed, may_wait)):
            driver.wait(b, queue)
    b.return_if(driver.is_stopped(b, queue), abi.STOPPED)
    b.return_(status)


@routine("treadle_gpu_deliver")
def deliver(b: WordBuilder, queue: Index, moves: Index) -> None:
    """Copies any of the last run's outputs to the host, and waits for the stream."""
    with driver.current(b, queue):
        with _each_move(b, moves) as move, b.if_(ne(b.get(move, Move.BYTES), 0)):
            arguments = [b.get(move, field) for field in (Move.TO, Move.FROM, Move.BYTES)]
            driver.enqueue(b, queue, "MemcpyDtoHAsync", *arguments)
        driver.wait(b, queue)
    b.return_if(driver.is_stopped(b, queue), abi.STOPPED)


@routine("treadle_gpu_bring_in")
def _bring_in(b: WordBuilder, queue: Index, inputs: Index, moves: Index) -> None:
    """Puts the inputs side by side in one block. Small ones from the host take one copy in all."""
    b.return_if(ex.apply("or", eq(b.get(moves, 0), 0), driver.is_stopped(b, queue)))
    total, from_device = (b.variable(ex.as_expr(0), name) for name in ("total", "from_device"))
    with _each_move(b, moves) as move:
        b.assign(total, ex.add(total, _room(b, move)))
        b.assign(from_device, ex.add(from_device, b.get(move, Move.IS_ON_DEVICE)))
    block, staging = blocks.allocate(b, queue, total), b.get(queue, Queue.STAGING)
    driver.fail_for_memory(b, queue, block)
    is_staged = b.let(ex.apply("and", eq(from_device, 0), lt(total, STAGING_BYTES + 1)))
    with b.if_(ex.both(is_staged, ne(b.get(queue, Queue.IS_STAGING), 0))):
        driver.wait(b, queue)
    cursor = b.variable(ex.as_expr(0), "cursor")
    with _each_move(b, moves) as move:
        offset, source, size = b.word(cursor), b.get(move, Move.FROM), b.get(move, Move.BYTES)
        b.set(inputs, b.get(move, Move.TO), block + offset)
        b.assign(cursor, offset + _room(b, move))
        with b.if_(ne(size, 0)):
            with b.if_(is_staged):
                b.call("memmove", staging + offset, source, size)
            with b.else_():
                with b.if_(ne(b.get(move, Move.IS_ON_DEVICE), 0)):
                    driver.enqueue(b, queue, "MemcpyDtoDAsync", block + offset, source, size)
                with b.else_():
                    driver.enqueue(b, queue, "MemcpyHtoDAsync", block + offset, source, size)
    with b.if_(is_staged):
        driver.enqueue(b, queue, "MemcpyHtoDAsync", block, staging, total)
        b.set(queue, Queue.IS_STAGING, 1)
    # The caller may change its arrays as soon as the run returns.
    with b.else_(), b.if_(lt(from_device, b.get(moves, 0))):
        driver.wait(b, queue)


@routine("treadle_gpu_record")
def _record(
    b: WordBuilder, queue: Index, _: Index, arguments: Index, workgroups: Index, number: Index
) -> None:
    b.return_if(ex.apply("or", lt(workgroups, 1), driver.is_stopped(b, queue)))
    site = launches.site_of(b, queue, number)
    with b.if_(lt(b.get(site, Site.MOST_WORKGROUPS), workgroups)):
        b.return_(driver.fail(b, queue, Failure.TOO_MANY_WORKGROUPS.value, workgroups, number + 1))
    count = b.get(site, Site.ARGUMENTS)
    with b.if_(ne(b.get(site, Site.TAKES_TABLE), 0)):
        graphs.submit(b, queue)
        table, address = blocks.allocate(b, queue, count * WORD), b.local(1)
        driver.fail_for_memory(b, queue, table)
        driver.enqueue(b, queue, "MemcpyHtoDAsync", table, arguments, count * WORD)
        driver.wait(b, queue)
        b.set(address, 0, table)
        launches.launch(b, queue, number, workgroups, address, WORD)
        b.return_(blocks.free(b, queue, table))
    start = b.get(queue, Queue.LENGTH)
    end = start + count + int(Launch.FIRST_ARGUMENT)
    with b.if_(lt(b.get(queue, Queue.CAPACITY), end)):
        larger = b.result("realloc", b.get(queue, Queue.PENDING), 2 * end * WORD)
        driver.fail_for_memory(b, queue, larger)
        b.set(queue, Queue.PENDING, larger)
        b.set(queue, Queue.CAPACITY, 2 * end)
    launch = b.get(queue, Queue.PENDING) + start * WORD
    b.set(launch, Launch.SITE, number)
    b.set(launch, Launch.WORKGROUPS, workgroups)
    b.call("memmove", launch + Launch.FIRST_ARGUMENT * WORD, arguments, count * WORD)
    b.set(queue, Queue.LENGTH, end)
    b.set(queue, Queue.COUNT, b.get(queue, Queue.COUNT) + 1)


@routine("treadle_gpu_copy")
def _copy(b: WordBuilder, destination: Index, source: Index, size: Index, queue: Index) -> None:
    b.return_if(eq(size, 0))
    graphs.submit(b, queue)
    driver.enqueue(b, queue, "MemcpyDtoDAsync", destination, source, size)


@routine("treadle_gpu_read")
def _read(b: WordBuilder, queue: Index, address: Index, size: Index) -> None:
    graphs.submit(b, queue)
    word = b.get(queue, Queue.STAGING) + STAGING_BYTES
    b.set(word, 0, 0)
    driver.enqueue(b, queue, "MemcpyDtoHAsync", word, address, size)
    driver.wait(b, queue)
    b.return_(b.get(word, 0))


def _refuse_capture(b: WordBuilder, queue: Index) -> None:
    """A caller's graph would go on using memory that the queue takes to be free."""
    status = b.local(1)
    b.set(status, 0, 0)
    driver.call(b, queue, "StreamIsCapturing", b.get(queue, Queue.STREAM), status)
    with b.if_(ne(b.get(status, 0), 0)):
        driver.fail(b, queue, Failure.IS_CAPTURING.value, 0, 0)


@contextmanager
def _each_move(b: WordBuilder, moves: Index) -> Iterator[Index]:
    with b.loop("move", b.get(moves, 0)) as number:
        yield moves + (1 + number * int(Move.WORDS)) * WORD


def _room(b: WordBuilder, move: Index) -> Index:
    return ix.round_up(ix.maximum(b.get(move, Move.BYTES), 1), blocks.UNIT)


_TABLE = {
    Context.PARALLEL_FOR: _record,
    Context.RESERVE: blocks.reserve,
    Context.ALLOCATE: blocks.allocate,
    Context.FREE: blocks.free,
    Context.COPY: _copy,
    Context.READ: _read,
    Context.POLL: signals.poll,
}

ROUTINES = (create, destroy, run, deliver, _bring_in, _record, _copy, _read)
