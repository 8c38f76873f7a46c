"""Runs workgroups, in loop IR.

A thread is a coroutine that runs until it needs others. At a shuffle or a matrix instruction it
hands over to the next lane of its wave, and at a barrier to the next thread of its workgroup. So
one wave runs at a time, and when a thread is resumed all that it waited for have arrived.
"""

from __future__ import annotations

from treadle.codegen.support.words import WORD, WordBuilder, eq, lt, ne, routine
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index
from treadle.sim.gpu.records import EXIT, MAILBOX_BYTES, Cause, Core, Fault, Region, Thread
from treadle.sim.llvm import stacks
from treadle.sim.llvm.rewriter import POISON

_THREAD_BYTES = WORD * Thread.WORDS.value


@routine("treadle_sim_run")
def run(b: WordBuilder, core: Index) -> None:
    """Takes workgroups until none is left, or one of them fails."""
    _create_threads(b, core)
    tickets, workgroups = b.get(core, Core.TICKETS), b.get(core, Core.WORKGROUPS)
    with b.forever():
        workgroup = b.atomic("add", tickets, 0, 1)
        b.return_if(lt(workgroups - 1, workgroup))
        epoch = b.get(core, Core.EPOCH) + 1
        b.set(core, Core.WORKGROUP, workgroup)
        b.set(core, Core.EPOCH, epoch)
        b.set(core, Core.FIRST_EPOCH, epoch)
        with b.if_(ne(b.get(core, Core.FIRST_EPOCHS), 0)):
            b.set(b.get(core, Core.FIRST_EPOCHS), workgroup, epoch)
        b.call("memset", b.get(core, Core.SHARED), POISON, b.get(core, Core.SHARED_BYTES))
        b.call(stacks.SWITCH, core, b.get(core, Core.FIRST_THREAD))
        with b.if_(ne(b.get(b.get(core, Core.FAULT), Fault.CAUSE), 0)):
            b.atomic("exchange", tickets, 0, workgroups)


def _create_threads(b: WordBuilder, core: Index) -> None:
    threads, wave_size = b.get(core, Core.THREADS), b.get(core, Core.WAVE_SIZE)
    mailboxes, frame = b.get(core, Core.MAILBOXES), stacks.frame()
    with b.loop("number", threads) as number:
        thread = b.get(core, Core.FIRST_THREAD) + number * _THREAD_BYTES
        lane = b.word(ex.apply("rem", number, wave_size))
        lanes = ix.minimum(wave_size, threads - number + lane)
        next_lane = b.word(ex.apply("rem", lane + 1, lanes))
        top = b.get(core, Core.STACKS) + (number + 1) * b.get(core, Core.STACK_BYTES)
        b.set(top - WORD * frame.words, frame.resume, _live.address)
        for field, value in {
            Thread.STACK_POINTER: top - WORD * frame.words,
            Thread.CORE: core,
            Thread.NUMBER: number,
            Thread.LANE: lane,
            Thread.LANES: lanes,
            Thread.NEXT_LANE: thread + (next_lane - lane) * _THREAD_BYTES,
            Thread.MAILBOX: mailboxes,
            Thread.OTHER_MAILBOX: mailboxes + MAILBOX_BYTES,
        }.items():
            b.set(thread, field, value)


@routine("treadle_sim_live")
def _live(b: WordBuilder, thread: Index) -> None:
    """One coroutine serves the same thread of every workgroup that its core takes."""
    kernel = ex.as_expr(b.get(b.get(thread, Thread.CORE), Core.KERNEL))
    with b.forever():
        b.call(kernel, thread)
        barrier(b, thread, EXIT)


@routine("treadle_sim_barrier")
def barrier(b: WordBuilder, thread: Index, site: Index) -> None:
    core, number = b.get(thread, Thread.CORE), b.get(thread, Thread.NUMBER)
    _agree_with_wave(b, thread, site)
    with b.if_(eq(number, 0)):
        b.set(core, Core.BARRIER_SITE, site)
    expected = b.get(core, Core.BARRIER_SITE)
    with b.if_(ne(expected, site)):
        fail(b, thread, Cause.DIVERGENCE.value, site, 0, expected)
    after_wave = b.get(core, Core.AFTER_WAVE)
    is_last_lane = eq(b.get(thread, Thread.LANE) + 1, b.get(thread, Thread.LANES))
    with b.if_(ex.both(ne(after_wave, 0), is_last_lane)):
        b.call(ex.as_expr(after_wave), core)
    with b.if_(lt(number + 1, b.get(core, Core.THREADS))):
        b.call(stacks.SWITCH, thread, thread + _THREAD_BYTES)
    with b.else_():
        b.set(core, Core.EPOCH, b.get(core, Core.EPOCH) + 1)
        first = b.get(core, Core.FIRST_THREAD)
        b.call(stacks.SWITCH, thread, ex.select(eq(site, EXIT), ex.as_expr(core), first))


@routine("treadle_sim_meet")
def meet(b: WordBuilder, thread: Index, site: Index) -> None:
    """Returns when every lane of the wave has filled its part of the thread's mailbox."""
    _meet(b, thread, site)


@routine("treadle_sim_exchange")
def exchange(b: WordBuilder, thread: Index, site: Index, value: Index, lane: Index) -> None:
    """Gives the value of another lane."""
    with b.if_(lt(b.get(thread, Thread.LANES) - 1, lane)):
        fail(b, thread, Cause.ABSENT_LANE.value, site, lane, 0)
    mailbox = b.get(thread, Thread.MAILBOX)
    b.set(mailbox, b.get(thread, Thread.LANE), value)
    _meet(b, thread, site)
    b.return_(b.get(mailbox, lane))


def _meet(b: WordBuilder, thread: Index, site: Index) -> None:
    _agree_with_wave(b, thread, site)
    mailbox, other = b.get(thread, Thread.MAILBOX), b.get(thread, Thread.OTHER_MAILBOX)
    b.set(thread, Thread.MAILBOX, other)
    b.set(thread, Thread.OTHER_MAILBOX, mailbox)
    b.call(stacks.SWITCH, thread, b.get(thread, Thread.NEXT_LANE))


def _agree_with_wave(b: WordBuilder, thread: Index, site: Index) -> None:
    core, lane = b.get(thread, Thread.CORE), b.get(thread, Thread.LANE)
    with b.if_(eq(lane, 0)):
        b.set(core, Core.WAVE_SITE, site)
    expected = b.get(core, Core.WAVE_SITE)
    with b.if_(ne(expected, site)):
        first = b.get(thread, Thread.NUMBER) - lane
        fail(b, thread, Cause.DIVERGENCE.value, site, first, expected)


@routine("treadle_sim_fail")
def fail(
    b: WordBuilder, thread: Index, cause: Index, site: Index, other: Index, other_action: Index
) -> None:
    """Abandons the workgroup, and so never returns."""
    core = b.get(thread, Thread.CORE)
    fault = b.get(core, Core.FAULT)
    b.set(fault, Fault.CAUSE, cause)
    b.set(fault, Fault.THREAD, b.get(thread, Thread.NUMBER))
    b.set(fault, Fault.SITE, site)
    b.set(fault, Fault.OTHER_THREAD, other)
    b.set(fault, Fault.OTHER_ACTION, other_action)
    b.call(stacks.SWITCH, thread, core)


@routine("treadle_sim_fail_at")
def fail_at(b: WordBuilder, thread: Index, site: Index, region: Index, offset: Index) -> None:
    """For an access that is out of bounds or misaligned."""
    fault = b.get(b.get(thread, Thread.CORE), Core.FAULT)
    b.set(fault, Fault.REGION, region)
    b.set(fault, Fault.OFFSET, offset)
    fail(b, thread, Cause.BAD_ACCESS.value, site, 0, 0)


@routine("treadle_sim_find_pointee")
def find_pointee(b: WordBuilder, core: Index, address: Index) -> None:
    """The number of the region that starts at an address, or -1."""
    with b.loop("number", b.get(core, Core.REGION_COUNT), b.get(core, Core.FIRST_POINTEE)) as n:
        region = b.get(core, Core.REGIONS) + n * WORD * Region.WORDS.value
        b.return_if(eq(b.get(region, Region.BASE), address), n)
    b.return_(-1)


ROUTINES = (run, _live, barrier, meet, exchange, fail, fail_at, find_pointee)
