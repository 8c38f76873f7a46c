"""Lets the caller's interpreter handle its signals in mid-run, and so end the run.

The code asks, and nothing interrupts it. So no handler, timer or thread of Treadle's is involved,
and a signal whose handler raises nothing leaves the run as it was.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.codegen.support import linux
from treadle.codegen.support.layout import Call
from treadle.codegen.support.words import WordBuilder, eq, lt, ne, routine
from treadle.ir import expr as ex
from treadle.ir.abi import Context, Interpreter
from treadle.ir.index import Index

#: Python's lock takes 5 ms to get from a busy thread, which is then a small part of the time.
_INTERVAL_NANOSECONDS = 200_000_000


@contextmanager
def without_lock(b: WordBuilder, context: Index) -> Iterator[None]:
    """Surrounds a run."""
    interpreter = b.get(context, Call.INTERPRETER)
    with b.if_(ne(interpreter, 0)):
        b.set(context, Context.STOPPED, 0)
        b.set(context, Call.DEADLINE, 0)
        _unlock(b, context, interpreter)
    yield
    with b.if_(ne(interpreter, 0)):
        _lock(b, context, interpreter)


@routine("treadle_poll")
def poll(b: WordBuilder, context: Index) -> None:
    interpreter = b.get(context, Call.INTERPRETER)
    b.return_if(eq(interpreter, 0))
    b.return_if(ne(b.atomic("load", context, Context.STOPPED), 0), 1)
    b.return_if(ne(linux.this_thread(b), b.get(interpreter, Interpreter.THREAD)))
    deadline = b.get(context, Call.DEADLINE)
    with b.if_(ne(deadline, 0)):
        b.return_if(lt(linux.nanoseconds(b, is_coarse=True), deadline))
        _lock(b, context, interpreter)
        has_raised = b.int_result(ex.as_expr(b.get(interpreter, Interpreter.HANDLE_SIGNALS)))
        _unlock(b, context, interpreter)
        with b.if_(ne(has_raised, 0)):
            b.atomic("exchange", context, Context.STOPPED, 1)
            b.return_(1)
    b.set(context, Call.DEADLINE, linux.nanoseconds(b, is_coarse=True) + _INTERVAL_NANOSECONDS)


def _unlock(b: WordBuilder, context: Index, interpreter: Index) -> None:
    b.set(context, Call.TOKEN, b.result(ex.as_expr(b.get(interpreter, Interpreter.UNLOCK))))


def _lock(b: WordBuilder, context: Index, interpreter: Index) -> None:
    b.call(ex.as_expr(b.get(interpreter, Interpreter.LOCK)), b.get(context, Call.TOKEN))
