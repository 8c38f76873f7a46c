"""What the native runtime asks of Linux and of the processor."""

from __future__ import annotations

from treadle.codegen.support.words import WORD, WordBuilder, eq
from treadle.ir import expr as ex
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.targets.processors import architecture_of

_FUTEX_WAIT_PRIVATE = 128
_FUTEX_WAKE_PRIVATE = 129
_CLOCK_MONOTONIC = 1
_CLOCK_MONOTONIC_COARSE = 6
_PROT_READ_WRITE = 0x3
_MAP_PRIVATE_ANONYMOUS = 0x22
_MAP_FAILED = -1
_MADV_HUGEPAGE = 14
_SIG_SETMASK = 2
_SIGSET_BYTES = 128
_CPU_SET_BYTES = 1024
_AARCH64_YIELD = 1


def map_zeros(b: WordBuilder, size: Index) -> Index:
    """New pages, or 0."""
    start = b.result("mmap", 0, size, _PROT_READ_WRITE, _MAP_PRIVATE_ANONYMOUS, -1, 0)
    return b.word(ex.apply("select", eq(start, _MAP_FAILED), ex.as_expr(0), start))


def unmap(b: WordBuilder, start: Index, size: Index) -> None:
    """An empty range is refused, which does no harm."""
    b.call("munmap", start, size)


def advise_huge_pages(b: WordBuilder, start: Index, size: Index) -> None:
    b.call("madvise", start, size, _MADV_HUGEPAGE)


def process_id(b: WordBuilder) -> Index:
    return b.int_result("getpid")


def this_thread(b: WordBuilder) -> Index:
    return b.result("pthread_self")


def nanoseconds(b: WordBuilder, *, is_coarse: bool = False) -> Index:
    """The coarse clock moves every few milliseconds, and is read several times sooner."""
    time = b.local(2)
    b.call("clock_gettime", _CLOCK_MONOTONIC_COARSE if is_coarse else _CLOCK_MONOTONIC, time)
    return b.get(time, 0) * 10**9 + b.get(time, 1)


def start_thread(b: WordBuilder, function: Index, argument: Index, handle: Index) -> Expr:
    """Starts a thread that leaves all signals to the program's own. True if it started.

    The word at `handle` gets what `join_thread` takes.
    """
    everything, previous = b.local(_SIGSET_BYTES // WORD), b.local(_SIGSET_BYTES // WORD)
    b.call("sigfillset", everything)
    b.call("pthread_sigmask", _SIG_SETMASK, everything, previous)
    error = b.int_result("pthread_create", handle, 0, function, argument)
    b.call("pthread_sigmask", _SIG_SETMASK, previous, 0)
    return eq(error, 0)


def join_thread(b: WordBuilder, handle: Index) -> None:
    b.call("pthread_join", handle, 0)


def processors(b: WordBuilder) -> Index:
    """How many this thread may run on."""
    allowed, count = b.local(_CPU_SET_BYTES // WORD), b.variable(ex.as_expr(0), "count")
    with b.if_(eq(b.int_result("sched_getaffinity", 0, _CPU_SET_BYTES, allowed), 0)):
        with b.loop("word", _CPU_SET_BYTES // WORD) as word, b.loop("bit", 8 * WORD) as bit:
            is_set = ex.apply("and", ex.apply("shr", b.get(allowed, word), bit), 1)
            b.assign(count, ex.add(count, is_set))
    return b.word(ex.apply("max", count, 1))


def sleep_while(b: WordBuilder, record: Index, field: int, value: int) -> None:
    """Sleeps until `wake`, if the field holds `value`. It may also return early."""
    _futex(b, record + field * WORD, _FUTEX_WAIT_PRIVATE, value)


def wake(b: WordBuilder, record: Index, field: int) -> None:
    _futex(b, record + field * WORD, _FUTEX_WAKE_PRIVATE, 1)


def yield_processor(b: WordBuilder) -> None:
    b.call("sched_yield")


def pause(b: WordBuilder) -> None:
    """Tells the core that this thread is spinning, where every core has a way to be told."""
    if _machine(b) == "x86_64":
        b.call("llvm.x86.sse2.pause")
    elif _machine(b) == "aarch64":
        b.call("llvm.aarch64.hint", ex.as_expr(_AARCH64_YIELD, DType.i32))


def _futex(b: WordBuilder, address: Index, operation: int, value: int) -> None:
    b.call("syscall", architecture_of(b.target).toolchain.futex_call, address, operation, value, 0)


def _machine(b: WordBuilder) -> str:
    return b.target.triple.partition("-")[0]
