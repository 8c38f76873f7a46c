"""A queue's device memory.

A driver's allocator is slow and waits for the device, so blocks are kept. The first that fits is
taken, which gives a run the addresses that the last one had, and leaves its graph as it is.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.codegen.support.gpu import driver, graphs
from treadle.codegen.support.gpu.layout import Block, Queue
from treadle.codegen.support.layout import Call
from treadle.codegen.support.words import WORD, WordBuilder, eq, lt, ne, routine
from treadle.ir import expr as ex
from treadle.ir.index import Index
from treadle.targets.drivers import OUT_OF_MEMORY

#: What drivers align to.
UNIT = 256
#: A size is rounded up to at most this many steps, so that one which grows slowly keeps its block.
_STEPS = 32
#: Of blocks that this run has not used. Past this, they are freed before another is allocated.
_MOST_STALE_BYTES = 64 << 20
_MOST_BYTES = 1 << 56


@routine("treadle_gpu_reserve")
def reserve(b: WordBuilder, queue: Index, size: Index) -> None:
    arena = b.get(queue, Call.ARENA)
    b.return_if(ex.both(ne(arena, 0), lt(size, b.get(queue, Call.ARENA_BYTES) + 1)), arena)
    with b.if_(ne(arena, 0)):
        _drain(b, queue)
        driver.release(b, queue, "MemFree", queue, Call.ARENA)
    rounded = _rounded(b, size)
    b.set(queue, Call.ARENA, address := _new(b, queue, rounded))
    b.set(queue, Call.ARENA_BYTES, rounded)
    b.return_(address)


@routine("treadle_gpu_allocate")
def allocate(b: WordBuilder, queue: Index, size: Index) -> None:
    rounded, run = _rounded(b, size), b.get(queue, Queue.RUNS)
    stale = b.variable(ex.as_expr(0), "stale")
    with _each(b, queue) as (_, block), b.if_(ne(b.get(block, Block.HELD), run)):
        with b.if_(eq(b.get(block, Block.BYTES), rounded)):
            b.return_(_take(b, block, run))
        with b.if_(ne(b.get(block, Block.TAKEN), run)):
            b.assign(stale, ex.add(stale, b.get(block, Block.BYTES)))
    with b.if_(lt(_MOST_STALE_BYTES, stale)):
        free_spares(b, queue, Block.TAKEN.value)
    address = _new(b, queue, rounded)
    b.return_if(eq(address, 0))
    block = adopt(b, queue, address, size)
    with b.if_(eq(block, 0)):
        driver.call(b, queue, "MemFree", address)
        b.return_(0)
    b.return_(_take(b, block, run))


@routine("treadle_gpu_free")
def free(b: WordBuilder, queue: Index, address: Index) -> None:
    with _each(b, queue) as (_, block), b.if_(eq(b.get(block, Block.ADDRESS), address)):
        b.set(block, Block.HELD, 0)
        b.return_(0)


@routine("treadle_gpu_hand_over")
def hand_over(b: WordBuilder, queue: Index, address: Index) -> None:
    """Makes a block the caller's, to free or to give to `adopt`."""
    with _each(b, queue) as (link, block), b.if_(eq(b.get(block, Block.ADDRESS), address)):
        _unlink(b, link, block)
        b.return_(0)


@routine("treadle_gpu_adopt")
def adopt(b: WordBuilder, queue: Index, address: Index, size: Index) -> None:
    """Takes in a block that was allocated for this size, or gives 0. Only its stream may use it."""
    block = b.result("calloc", int(Block.WORDS), WORD)
    b.return_if(eq(block, 0))
    b.set(block, Block.ADDRESS, address)
    b.set(block, Block.BYTES, _rounded(b, size))
    end = b.variable(ex.as_expr(queue + Queue.BLOCKS * WORD), "end")
    with _each(b, queue) as (_, other):
        b.assign(end, other)
    b.set(b.word(end), Block.NEXT, block)
    b.return_(block)


@routine("treadle_gpu_free_spares")
def free_spares(b: WordBuilder, queue: Index, field: Index) -> None:
    """Frees the blocks in which this field does not name the present run."""
    _drain(b, queue)
    with _each(b, queue) as (link, block):
        with b.if_(ne(b.get(block, field), b.get(queue, Queue.RUNS))):
            driver.call(b, queue, "MemFree", b.get(block, Block.ADDRESS))
            _unlink(b, link, block)


@routine("treadle_gpu_new")
def _new(b: WordBuilder, queue: Index, size: Index) -> None:
    b.return_if(ex.apply("or", eq(size, 0), driver.is_stopped(b, queue)))
    result = b.local(1)
    with b.loop("attempt", 2) as attempt:
        status = driver.attempt(b, queue, "MemAlloc", result, size)
        b.return_if(eq(status, 0), b.get(result, 0))
        with b.if_(ne(status, OUT_OF_MEMORY)):
            driver.check(b, queue, "MemAlloc", status)
            b.return_(0)
        with b.if_(eq(attempt, 0)):
            free_spares(b, queue, Block.HELD.value)


@routine("treadle_gpu_rounded")
def _rounded(b: WordBuilder, size: Index) -> None:
    """Or 0, for a size that no device has."""
    b.return_if(ex.apply("or", lt(size, 0), lt(_MOST_BYTES, size)))
    step = b.variable(ex.as_expr(UNIT), "step")
    with b.while_(lt(ex.mul(step, _STEPS), size)):
        b.assign(step, ex.mul(step, 2))
    last = ex.apply("max", size - 1, 0)
    b.return_(ex.add(ex.apply("or", last, ex.sub(step, 1)), 1))


@contextmanager
def _each(b: WordBuilder, queue: Index) -> Iterator[tuple[Index, Index]]:
    """Each block, and the word that points to it. The body may unlink it."""
    cursor = b.variable(ex.as_expr(queue + Queue.BLOCKS * WORD), "cursor")
    following = b.variable(ex.as_expr(b.get(queue, Queue.BLOCKS)), "following")
    with b.while_(ne(following, 0)):
        link, block = b.word(cursor), b.word(following)
        b.assign(following, b.get(block, Block.NEXT))
        yield link, block
        with b.if_(eq(b.get(link, Block.NEXT), block)):
            b.assign(cursor, block)


def _take(b: WordBuilder, block: Index, run: Index) -> Index:
    b.set(block, Block.TAKEN, run)
    b.set(block, Block.HELD, run)
    return b.get(block, Block.ADDRESS)


def _unlink(b: WordBuilder, link: Index, block: Index) -> None:
    b.set(link, Block.NEXT, b.get(block, Block.NEXT))
    b.call("free", block)


def _drain(b: WordBuilder, queue: Index) -> None:
    """Memory may be freed only once nothing is left to use it."""
    graphs.submit(b, queue)
    driver.wait(b, queue)


ROUTINES = (reserve, allocate, free, hand_over, adopt, free_spares, _new, _rounded)
