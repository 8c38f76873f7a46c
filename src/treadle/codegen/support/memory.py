"""The arena and the blocks of a context.

A page fault costs more than the arithmetic that fills the page. So the arena lasts from run to
run, large regions get huge pages, and blocks of many pages are kept when they are freed.
The caller says when to give back what has gone unused.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.codegen.support import linux
from treadle.codegen.support.layout import SPARES, Block, Call, Runtime, Shelf
from treadle.codegen.support.words import WORD, WordBuilder, eq, lt, ne, routine
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index
from treadle.targets.processors import architecture_of

HEADER = abi.ALIGNMENT
_HUGE_PAGE = 2 << 20
#: A multiple of every page size.
_GRAIN = 64 << 10
_LARGEST_SPARE = 64 << 20
#: A block may have only so many of a shelf's places as would hold this much of its like.
_SPARE_BYTES = 4 * _LARGEST_SPARE
#: More than any machine has, and little enough that sums of sizes cannot overflow.
_TOO_LARGE = 1 << 56


@routine("treadle_map", is_cold=True)
def _map(b: WordBuilder, size: Index) -> None:
    """Maps a multiple of `_GRAIN` bytes from the start of a huge page, or gives 0."""
    if not architecture_of(b.target).toolchain.has_small_pages:
        # No part of this could be given back.
        b.return_(linux.map_zeros(b, size))
        return
    mapped = linux.map_zeros(b, size + _HUGE_PAGE)
    b.return_if(eq(mapped, 0))
    start = b.word(ix.round_up(mapped, _HUGE_PAGE))
    linux.unmap(b, mapped, start - mapped)
    linux.unmap(b, start + size, mapped + _HUGE_PAGE - start)
    linux.advise_huge_pages(b, start, size)
    b.return_(start)


@routine("treadle_reserve")
def reserve(b: WordBuilder, context: Index, size: Index) -> None:
    _refuse_absurd(b, size)
    size = b.word(ix.round_up(ix.maximum(size, 1), _GRAIN))
    _note(b, context, Call.ARENA_NEEDED, size)
    _note(b, context, Call.LARGEST, size)
    held = b.get(context, Call.ARENA_BYTES)
    with b.if_(lt(held, size)):
        linux.unmap(b, b.get(context, Call.ARENA), held)
        arena = _map(b, size)
        b.set(context, Call.ARENA, arena)
        b.set(context, Call.ARENA_BYTES, ex.select(ne(arena, 0), ex.as_expr(size), 0))
    b.return_(b.get(context, Call.ARENA))


@routine("treadle_allocate")
def allocate(b: WordBuilder, context: Index, size: Index) -> None:
    _refuse_absurd(b, size)
    found = b.variable(ex.as_expr(0), "header")
    # Rounded up, a spare serves a tensor that grows a little in each run.
    exact, rounded = (ex.as_expr(ix.round_up(size + HEADER, unit)) for unit in (HEADER, _GRAIN))
    size = b.word(ex.select(lt(size, _GRAIN), exact, rounded))
    with b.if_(lt(_GRAIN, size)):
        _note(b, context, Call.LARGEST, size)
        shelf = _shelf(b, b.get(context, Call.RUNTIME), size)
        b.assign(found, _take_spare(b, shelf, size, 2 * size))
        with b.if_(eq(found, 0)):
            # A tensor that grows from run to run would leave a trail of spares.
            outgrown = _take_spare(b, shelf, size // 2 + 1, size)
            with b.if_(ne(outgrown, 0)):
                _discard(b, outgrown)
    with b.if_(eq(found, 0)):
        with b.if_(lt(size, _HUGE_PAGE)):
            # glibc's aligned_alloc splits a chunk each time, where malloc gives back the last.
            origin = b.result("malloc", size + HEADER)
            b.return_if(eq(origin, 0))
            b.assign(found, ex.as_expr(ix.round_up(origin, HEADER)))
            b.set(b.word(found), Block.ORIGIN, origin)
        with b.else_():
            b.assign(found, _map(b, size))
        b.return_if(eq(found, 0))
        b.set(b.word(found), Block.BYTES, size)
    header = b.word(found)

    ring = ring_of(context)
    following = b.get(ring, Block.NEXT)
    _join(b, ring, header)
    _join(b, header, following)
    b.return_(header + HEADER)


@routine("treadle_take_spare")
def _take_spare(b: WordBuilder, shelf: Index, least: Index, limit: Index) -> None:
    """The header of a spare whose size is from `least` to just under `limit`, or 0."""
    with _each_spare(b, shelf) as (slot, spare):
        held = b.get(spare, Block.BYTES)
        b.return_if(ex.apply("and", lt(least - 1, held), lt(held, limit)), spare)
        _keep(b, shelf, slot, spare)


@contextmanager
def _each_spare(b: WordBuilder, shelf: Index) -> Iterator[tuple[Index, Index]]:
    """Takes each from its place. Only then can it be read: another thread might discard it."""
    with b.loop("slot", int(Shelf.WORDS), int(Shelf.FIRST_SPARE)) as slot:
        with b.if_(ne(b.atomic("load", shelf, slot), 0)):
            spare = b.atomic("exchange", shelf, slot, 0)
            with b.if_(ne(spare, 0)):
                yield slot, spare


@routine("treadle_free")
def free(b: WordBuilder, context: Index, block: Index) -> None:
    b.return_if(eq(block, 0))
    unlink(b, block)
    release(b, b.get(context, Call.RUNTIME), block)


@routine(abi.RELEASE)
def release(b: WordBuilder, runtime: Index, block: Index) -> None:
    header = block - HEADER
    size = b.get(header, Block.BYTES)
    with b.if_(ex.apply("and", lt(_GRAIN, size), lt(size, _LARGEST_SPARE + 1))):
        shelf, first = _shelf(b, runtime, size), int(Shelf.FIRST_SPARE)
        places = b.symbol(ix.minimum(_SPARE_BYTES // size, SPARES), "places", 1)
        b.set(header, Block.IS_STALE, 0)
        with b.loop("slot", first + places, first) as slot:
            with b.if_(eq(b.atomic("load", shelf, slot), 0)):
                b.return_if(eq(b.atomic("compare_exchange", shelf, slot, 0, header), 0))
        _keep(b, shelf, first + b.atomic("add", shelf, Shelf.TURN, 1) % places, header)
    with b.else_():
        _discard(b, header)


@routine("treadle_discard", is_cold=True)
def _discard(b: WordBuilder, header: Index) -> None:
    size = b.get(header, Block.BYTES)
    with b.if_(lt(size, _HUGE_PAGE)):
        b.call("free", b.get(header, Block.ORIGIN))
    with b.else_():
        linux.unmap(b, header, size)


@routine("treadle_copy")
def copy(b: WordBuilder, destination: Index, source: Index, size: Index) -> None:
    b.call("memmove", destination, source, size)


@routine(abi.TRIM, is_cold=True)
def _trim(b: WordBuilder, context: Index) -> None:
    held = b.get(context, Call.ARENA_BYTES)
    with b.if_(lt(2 * b.get(context, Call.ARENA_NEEDED), held)):
        linux.unmap(b, b.get(context, Call.ARENA), held)
        b.set(context, Call.ARENA, 0)
        b.set(context, Call.ARENA_BYTES, 0)
    b.set(context, Call.ARENA_NEEDED, 0)
    b.set(context, Call.LARGEST, 0)


@routine(abi.TRIM_SPARES, is_cold=True)
def _trim_spares(b: WordBuilder, runtime: Index) -> None:
    for shelf in _shelves(runtime):
        with _each_spare(b, shelf) as (slot, spare):
            with b.if_(eq(b.get(spare, Block.IS_STALE), 0)):
                b.set(spare, Block.IS_STALE, 1)
                _keep(b, shelf, slot, spare)
            with b.else_():
                _discard(b, spare)


@routine(abi.LARGEST, is_cold=True)
def _largest(b: WordBuilder, context: Index) -> None:
    b.return_(context + Call.LARGEST * WORD)


def free_spares(b: WordBuilder, runtime: Index) -> None:
    for shelf in _shelves(runtime):
        with _each_spare(b, shelf) as (_, spare):
            _discard(b, spare)


def _shelves(runtime: Index) -> list[Index]:
    return [runtime + field * WORD for field in (Runtime.HEAP_SHELF, Runtime.MAPPED_SHELF)]


def _note(b: WordBuilder, context: Index, field: Call, size: Index) -> None:
    b.set(context, field, ex.apply("max", b.get(context, field), size))


def ring_of(context: Index) -> Index:
    """The place in a context that stands for a header in the ring of its blocks."""
    return context + Call.NEXT_BLOCK * WORD


def unlink(b: WordBuilder, block: Index) -> None:
    """Takes a block out of its context's ring."""
    _join(b, b.get(block - HEADER, Block.PREVIOUS), b.get(block - HEADER, Block.NEXT))


def _join(b: WordBuilder, first: Index, second: Index) -> None:
    b.set(first, Block.NEXT, second)
    b.set(second, Block.PREVIOUS, first)


def _shelf(b: WordBuilder, runtime: Index, size: Index) -> Index:
    is_heap = lt(size, _HUGE_PAGE)
    field = ex.select(is_heap, ex.as_expr(int(Runtime.HEAP_SHELF)), int(Runtime.MAPPED_SHELF))
    return runtime + b.word(field) * WORD


def _keep(b: WordBuilder, shelf: Index, slot: Index, header: Index) -> None:
    displaced = b.atomic("exchange", shelf, slot, header)
    with b.if_(ne(displaced, 0)):
        _discard(b, displaced)


def _refuse_absurd(b: WordBuilder, size: Index) -> None:
    b.return_if(ex.apply("or", lt(size, 0), lt(_TOO_LARGE, size)))


ROUTINES = (
    _map,
    reserve,
    allocate,
    _take_spare,
    _discard,
    free,
    release,
    copy,
    _trim,
    _trim_spares,
    _largest,
)
