"""Calls of the driver. The first that fails stops the run, and is what the caller is told."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.codegen.support.gpu.layout import FUNCTIONS, Failure, Gpu, Queue
from treadle.codegen.support.words import WordBuilder, eq, ne, routine
from treadle.ir import expr as ex
from treadle.ir.abi import Context
from treadle.ir.expr import Operand
from treadle.ir.index import Index
from treadle.ir.nodes import Expr


def fact(b: WordBuilder, queue: Index, field: Index) -> Index:
    return b.get(b.get(queue, Queue.GPU), field)


def has(b: WordBuilder, queue: Index, name: str) -> Expr:
    return ne(_address(b, queue, name), 0)


def attempt(b: WordBuilder, queue: Index, name: str, *arguments: Operand) -> Index:
    """Gives the status, which the caller must `check`."""
    return b.int_result(ex.as_expr(_address(b, queue, name)), *arguments)


def check(b: WordBuilder, queue: Index, name: str, status: Index, site: Index = -1) -> None:
    with b.if_(ne(status, 0)):
        fail(b, queue, Failure.FIRST_FUNCTION + FUNCTIONS.index(name), status, site + 1)


def call(b: WordBuilder, queue: Index, name: str, *arguments: Operand, site: Index = -1) -> None:
    check(b, queue, name, attempt(b, queue, name, *arguments), site)


def make(b: WordBuilder, queue: Index, name: str, *arguments: Operand, site: Index = -1) -> Index:
    """What a function gives through its first parameter, or 0."""
    result = b.local(1)
    b.set(result, 0, 0)
    status = attempt(b, queue, name, result, *arguments)
    check(b, queue, name, status, site)
    return b.word(ex.select(eq(status, 0), ex.as_expr(b.get(result, 0)), 0))


def release(b: WordBuilder, queue: Index, name: str, record: Index, field: Index) -> None:
    """Calls a function on the handle in a field, if there is one, and clears the field."""
    handle = b.get(record, field)
    with b.if_(ne(handle, 0)):
        call(b, queue, name, handle)
        b.set(record, field, 0)


def enqueue(b: WordBuilder, queue: Index, name: str, *arguments: Operand) -> None:
    """Calls a function whose last parameter is the stream, unless the run has stopped."""
    with b.if_(is_going(b, queue)):
        b.set(queue, Queue.IS_BUSY, 1)
        call(b, queue, name, *arguments, b.get(queue, Queue.STREAM))


def is_going(b: WordBuilder, queue: Index) -> Expr:
    return eq(b.get(queue, Context.STOPPED), 0)


def is_stopped(b: WordBuilder, queue: Index) -> Expr:
    return ne(b.get(queue, Context.STOPPED), 0)


@contextmanager
def current(b: WordBuilder, queue: Index) -> Iterator[None]:
    """Makes the device this thread's current one, and then gives the caller's back."""
    b.set(queue, Context.STOPPED, 0)
    b.set(queue, Queue.FAILURE, Failure.NONE.value)
    before = _enter(b, queue)
    with b.if_(is_going(b, queue)):
        yield
        _leave(b, queue, before)


@routine("treadle_gpu_enter")
def _enter(b: WordBuilder, queue: Index) -> None:
    device = fact(b, queue, Gpu.DEVICE)
    with b.if_(has(b, queue, "CtxPushCurrent")):
        call(b, queue, "CtxPushCurrent", device)
        b.return_(0)
    before = make(b, queue, "GetDevice")
    with b.if_(ex.both(is_going(b, queue), ne(before, device))):
        call(b, queue, "SetDevice", device)
    b.return_(before)


@routine("treadle_gpu_leave")
def _leave(b: WordBuilder, queue: Index, before: Index) -> None:
    with b.if_(has(b, queue, "CtxPopCurrent")):
        make(b, queue, "CtxPopCurrent")
        b.return_(0)
    with b.if_(ne(before, fact(b, queue, Gpu.DEVICE))):
        call(b, queue, "SetDevice", before)


@routine("treadle_gpu_fail")
def fail(b: WordBuilder, queue: Index, failure: Index, number: Index, site: Index) -> None:
    b.set(queue, Context.STOPPED, 1)
    b.return_if(ne(b.get(queue, Queue.FAILURE), Failure.NONE.value))
    b.set(queue, Queue.FAILURE, failure)
    b.set(queue, Queue.FAILED_WITH, number)
    b.set(queue, Queue.FAILED_SITE, site)


def fail_for_memory(b: WordBuilder, queue: Index, address: Index) -> None:
    """Returns if an allocation gave 0."""
    with b.if_(eq(address, 0)):
        fail(b, queue, Failure.OUT_OF_MEMORY.value, 0, 0)
        b.return_(0)


@routine("treadle_gpu_wait")
def wait(b: WordBuilder, queue: Index) -> None:
    """For all that the queue has put on its stream."""
    b.return_if(eq(b.get(queue, Queue.IS_BUSY), 0))
    status = attempt(b, queue, "StreamSynchronize", b.get(queue, Queue.STREAM))
    check(b, queue, "StreamSynchronize", status)
    with b.if_(eq(status, 0)):
        b.set(queue, Queue.IS_BUSY, 0)
        b.set(queue, Queue.IS_STAGING, 0)


def _address(b: WordBuilder, queue: Index, name: str) -> Index:
    return fact(b, queue, Gpu.FIRST_FUNCTION + FUNCTIONS.index(name))


ROUTINES = (_enter, _leave, fail, wait)
