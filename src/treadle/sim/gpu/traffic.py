"""Counts memory traffic, in loop IR.

Lanes run one after another, but a GPU issues an instruction for a whole wave. So accesses are
collected into requests, one for each site and loop iteration, and judged when the wave stops.
"""

from __future__ import annotations

import enum

from treadle.codegen.support.words import WORD, WordBuilder, eq, lt, ne, routine
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index
from treadle.sim.gpu.records import Core, Scope, Site, Tally, Thread
from treadle.sim.llvm.accesses import Kind

#: With more requests than this between two barriers, a wave's lanes are judged apart.
CAPACITY = 1 << 18
BUCKETS = 1 << 16

_MAX_LANES = 64
_BANKS, _BANK_BYTES, _WIDEST = 32, 4, 16


class Request(enum.IntEnum):
    SITE = 0
    ITERATION = 1
    SCOPE = 2
    #: The next one in its bucket of the hash table.
    NEXT = 3
    #: For each lane. It is 0 for those that take no part.
    ADDRESSES = 4
    WORDS = ADDRESSES + _MAX_LANES


#: AMD's `ds_read_b128` serves lanes 0-3 with 20-23, 4-7 with 16-19, and so on.
_AMD_FOURS = [half + four for half in (0, 32) for four in (0, 20, 4, 16, 8, 28, 12, 24)]
#: By the family's `pairs_distant_lanes`.
WIDE_LOAD_ORDERS = {
    True: [four + lane for four in _AMD_FOURS for lane in range(4)],
    False: list(range(_MAX_LANES)),
}


def note(
    b: WordBuilder, thread: Index, site: Index, scope: Index, address: Index, iteration: Index
) -> None:
    core = b.get(thread, Thread.CORE)
    buckets, bucket = b.get(core, Core.BUCKETS), _bucket(site, iteration)
    found = b.variable(ex.as_expr(0), "found")
    candidate = b.variable(ex.as_expr(b.get(buckets, bucket)), "candidate")
    with b.while_(ex.apply("and", ne(candidate, 0), eq(found, 0))):
        request = b.word(candidate)
        is_here = eq(b.get(request, Request.SITE), site)
        with b.if_(ex.both(is_here, eq(b.get(request, Request.ITERATION), iteration))):
            b.assign(found, request)
        b.assign(candidate, b.get(request, Request.NEXT))
    with b.if_(eq(found, 0)):
        with b.if_(eq(b.get(core, Core.REQUEST_COUNT), CAPACITY)):
            settle(b, core)
        count = b.get(core, Core.REQUEST_COUNT)
        request = _request(b, core, count)
        b.set(core, Core.REQUEST_COUNT, count + 1)
        b.set(request, Request.SITE, site)
        b.set(request, Request.ITERATION, iteration)
        b.set(request, Request.SCOPE, scope)
        b.set(request, Request.NEXT, b.get(buckets, bucket))
        b.set(buckets, bucket, request)
        b.assign(found, request)
    b.set(b.word(found), Request.ADDRESSES.value + b.get(thread, Thread.LANE), address)


def _bucket(site: Index, iteration: Index) -> Index:
    return (site + iteration * 40503) % BUCKETS


def _request(b: WordBuilder, core: Index, number: Index) -> Index:
    return b.get(core, Core.REQUESTS) + number * WORD * Request.WORDS.value


def _add(b: WordBuilder, record: Index, field: Index, amount: Index) -> None:
    b.set(record, field, b.get(record, field) + amount)


@routine("treadle_sim_settle")
def settle(b: WordBuilder, core: Index) -> None:
    """Counts the collected requests, and forgets them."""
    with b.loop("number", b.get(core, Core.REQUEST_COUNT)) as number:
        request = _request(b, core, number)
        site, addresses = b.get(request, Request.SITE), request + WORD * Request.ADDRESSES.value
        record = b.get(core, Core.SITES) + site * WORD * Site.WORDS.value
        with b.if_(eq(b.get(request, Request.SCOPE), Scope.SHARED.value)):
            _count_conflicts(b, core, record, addresses)
        with b.else_():
            _count_lines(b, core, record, addresses)
        b.call("memset", addresses, 0, WORD * _MAX_LANES)
        b.set(b.get(core, Core.BUCKETS), _bucket(site, b.get(request, Request.ITERATION)), 0)
    b.set(core, Core.REQUEST_COUNT, 0)


@routine("treadle_sim_count_lines")
def _count_lines(b: WordBuilder, core: Index, site: Index, addresses: Index) -> None:
    tally, line = b.get(core, Core.TALLY), b.get(core, Core.LINE_BYTES)
    width, writes = b.get(site, Site.WIDTH), ix.minimum(b.get(site, Site.KIND), 1)
    ordered, count = _sorted(b, addresses, b.get(core, Core.WAVE_SIZE))
    _add(b, tally, Tally.BYTES_LOADED.value + writes, count * width)
    covered, fetched = (b.variable(ex.as_expr(0), name) for name in ("covered", "fetched"))
    with b.loop("position", count) as position:
        start = b.get(ordered, position)
        lines_start = b.word(ex.apply("and", start, -line))
        lines_end = b.word(ex.apply("and", start + width + line - 1, -line))
        used = start + width - ix.maximum(start, b.word(covered))
        touched = lines_end - ix.maximum(lines_start, b.word(fetched))
        _add(b, tally, Tally.LOAD_BYTES_USED.value + writes, used)
        _add(b, tally, Tally.LOAD_LINE_BYTES.value + writes, touched)
        b.assign(covered, start + width)
        b.assign(fetched, lines_end)


def _sorted(b: WordBuilder, addresses: Index, lanes: Index) -> tuple[Index, Index]:
    """Those that are not 0, and their number. They are mostly in order, which suits insertion."""
    ordered = b.local(1 + _MAX_LANES) + WORD
    b.set(ordered, -1, 0)
    count = b.variable(ex.as_expr(0), "count")
    with b.loop("lane", lanes) as lane:
        address = b.get(addresses, lane)
        with b.if_(ne(address, 0)):
            place = b.variable(count, "place")
            before = b.variable(ex.as_expr(b.get(ordered, b.word(place) - 1)), "before")
            with b.while_(lt(address, before)):
                b.set(ordered, b.word(place), before)
                b.assign(place, ex.sub(place, 1))
                b.assign(before, b.get(ordered, b.word(place) - 1))
            b.set(ordered, b.word(place), address)
            b.assign(count, ex.add(count, 1))
    return ordered, b.word(count)


@routine("treadle_sim_count_conflicts")
def _count_conflicts(b: WordBuilder, core: Index, site: Index, addresses: Index) -> None:
    """An access is cut into aligned pieces. These are a constant apart, so they conflict alike."""
    width = b.get(site, Site.WIDTH)
    bits = ex.apply("or", ex.apply("or", width, b.get(site, Site.ALIGNMENT)), _WIDEST)
    piece = b.word(ex.apply("and", bits, ex.apply("neg", bits)))
    pieces = b.word(ex.apply("div", width, piece))
    for size in (_BANK_BYTES, 2 * _BANK_BYTES, _WIDEST):
        with b.if_(eq(ix.maximum(piece, _BANK_BYTES), size)):
            with b.loop("phase", b.get(core, Core.WAVE_SIZE) // _served(size)) as phase:
                ways = _ways(b, core, site, addresses, size, phase)
                tally = b.get(core, Core.TALLY)
                _add(b, tally, Tally.SHARED_PHASES, pieces * ix.minimum(ways, 1))
                _add(b, tally, Tally.SHARED_CYCLES, pieces * ways)
                worst = ix.maximum(b.get(tally, Tally.WORST_CONFLICT), ways)
                b.set(tally, Tally.WORST_CONFLICT, worst)


def _served(size: int) -> int:
    """The lanes in a phase: as many as the banks could serve at once."""
    return _BANKS * _BANK_BYTES // size


def _ways(
    b: WordBuilder, core: Index, site: Index, addresses: Index, size: int, phase: Index
) -> Index:
    """The most distinct words that the lanes of one phase ask of one bank."""
    served, serial = _served(size), b.get(core, Core.PHASE) + 1
    b.set(core, Core.PHASE, serial)
    last_phases, shared = b.get(core, Core.LAST_PHASES), b.get(core, Core.SHARED)
    queues, ways = b.local(served), b.variable(ex.as_expr(0), "ways")
    for bank in range(served):
        b.set(queues, bank, 0)
    with b.loop("position", served) as position:
        lane = phase * served + position
        if size == _WIDEST:
            reordered = ex.as_expr(b.get(b.get(core, Core.WIDE_LOAD_ORDER), lane))
            lane = b.word(ex.select(eq(b.get(site, Site.KIND), Kind.LOAD.value), reordered, lane))
        address = b.get(addresses, lane)
        with b.if_(ne(address, 0)):
            unit = b.word((address - shared) // size)
            with b.if_(ne(b.get(last_phases, unit), serial)):
                b.set(last_phases, unit, serial)
                _add(b, queues, unit % served, 1)
                b.assign(ways, ex.apply("max", ways, b.get(queues, unit % served)))
    return b.word(ways)


ROUTINES = (settle, _count_lines, _count_conflicts)
