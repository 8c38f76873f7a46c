"""Finds races and reads of unwritten shared memory, in loop IR.

Every few bytes of memory have a shadow cell, with a stamp for each kind of access: its epoch, and
up to two of the threads that made one in that epoch. Two are enough, since at least one of them
differs from any thread that comes later. Workgroups run one after another, so epochs only grow.
"""

from __future__ import annotations

from treadle.codegen.support.words import WORD, WordBuilder, eq, lt, ne, routine
from treadle.ir import expr as ex
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.sim.gpu import scheduler, traffic
from treadle.sim.gpu.records import Cause, Core, Fault, Region, Scope, Site, Thread
from treadle.sim.llvm.accesses import Kind

CELL_BYTES = WORD * len(Kind)

#: A stamp is three digits in this base: the epoch, one more than the second thread, the first.
_BASE = 2048

_CONFLICTS = {
    Kind.LOAD: (Kind.STORE, Kind.ATOMIC),
    Kind.STORE: (Kind.STORE, Kind.LOAD, Kind.ATOMIC),
    Kind.ATOMIC: (Kind.STORE, Kind.LOAD),
}


@routine("treadle_sim_observe")
def observe(
    b: WordBuilder,
    thread: Index,
    site: Index,
    number: Index,
    address: Index,
    iteration: Index,
    changes: Index,
) -> None:
    """Sees each access to region `number`. A store that `changes` nothing races with no other."""
    core = b.get(thread, Thread.CORE)
    region = b.get(core, Core.REGIONS) + number * WORD * Region.WORDS.value
    scope = b.get(region, Region.SCOPE)
    b.return_if(eq(scope, Scope.PRIVATE.value))
    traffic.note(b, thread, site, scope, address, iteration)

    cells = b.get(region, Region.CELLS)
    b.return_if(eq(cells, 0))
    record = b.get(core, Core.SITES) + site * WORD * Site.WORDS.value
    shift, start = b.get(region, Region.SHIFT), address - b.get(region, Region.ORIGIN)
    first = b.word(ex.apply("shr", start, shift))
    count = b.word(ex.apply("shr", b.get(record, Site.WIDTH), shift))
    for kind in Kind:
        with b.if_(eq(b.get(record, Site.KIND), kind.value)), b.loop("cell", count) as cell:
            cause = _visit(b, thread, cells + (first + cell) * CELL_BYTES, kind, scope, changes)
            with b.if_(ne(cause, Cause.NONE.value)):
                fault = b.get(core, Core.FAULT)
                offset = address - b.get(region, Region.BASE) + b.word(ex.apply("shl", cell, shift))
                b.set(fault, Fault.REGION, number)
                b.set(fault, Fault.OFFSET, offset)
                other = b.get(fault, Fault.OTHER_THREAD), b.get(fault, Fault.OTHER_ACTION)
                scheduler.fail(b, thread, cause, site, *other)


def _visit(
    b: WordBuilder, thread: Index, cell: Index, kind: Kind, scope: Index, changes: Index
) -> Index:
    """Stamps a cell. Gives the cause of a fault, having noted the other party to a race."""
    core, me = b.get(thread, Thread.CORE), b.get(thread, Thread.NUMBER)
    now, began = b.get(core, Core.EPOCH), b.get(core, Core.FIRST_EPOCH)
    is_global = eq(scope, Scope.GLOBAL.value)
    stamps = {each: b.get(cell, each) for each in Kind}
    epochs = {each: b.word(stamps[each] // _BASE**2) for each in Kind}
    cause = b.variable(ex.as_expr(Cause.NONE.value), "cause")

    def is_foreign(each: Kind) -> Expr:
        """Whether another workgroup made the stamp. No barrier orders what that one did."""
        is_earlier = ex.apply("and", lt(0, epochs[each]), lt(epochs[each], began))
        return ex.apply("and", is_global, is_earlier)

    if kind is not Kind.STORE:
        with b.if_(ex.both(ne(scope, Scope.GLOBAL.value), lt(epochs[Kind.STORE], began))):
            b.assign(cause, Cause.UNINITIALISED.value)
    for other in _CONFLICTS[kind]:
        with b.if_(ex.apply("or", eq(epochs[other], now), is_foreign(other))):
            first, second = stamps[other] % _BASE, stamps[other] // _BASE % _BASE - 1
            is_mine = ex.both(eq(epochs[other], now), eq(first, me))
            rival = b.word(ex.select(is_mine, ex.as_expr(second), first))
            matters = ne(changes, 0) if kind is other is Kind.STORE else None
            with b.if_(ex.both(lt(-1, rival), matters)):
                fault = b.get(core, Core.FAULT)
                b.assign(cause, Cause.RACE.value)
                b.set(fault, Fault.OTHER_THREAD, rival)
                b.set(fault, Fault.OTHER_ACTION, other.value)
                b.set(fault, Fault.OTHER_EPOCH, epochs[other])

    with b.if_(eq(epochs[kind], now)):
        first = stamps[kind] % _BASE
        with b.if_(ne(first, me)):
            b.set(cell, kind, (now * _BASE + me + 1) * _BASE + first)
    with b.else_(), b.if_(ex.apply("not", is_foreign(kind))):
        b.set(cell, kind, now * _BASE**2 + me)
    return b.word(cause)


ROUTINES = (observe,)
