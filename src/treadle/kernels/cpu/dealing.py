"""Deals out work that comes in groups, of which each costs something to set up."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index
from treadle.kernels.cpu.tiling import named
from treadle.kernels.frame import Frame


@contextmanager
def dealt(
    frame: Frame, threads: Index, groups: Index, units: Index, most: Index
) -> Iterator[tuple[Index, Index, Index]]:
    """Makes the kernel's tasks. Gives this one's group, its first unit there, and how many it has.

    Every thread gets an equal run of all the units, however many groups there are. A run is cut
    into tasks where a group ends, or a block of up to `most` units. Some tasks may be empty.
    """
    b, parts = frame.b, ix.maximum(ix.ceildiv(units, most), 1)
    blocks, length = groups * parts, ix.ceildiv(units, parts)
    threads = ix.maximum(ix.minimum(threads, blocks * length), 1)
    each = ix.ceildiv(blocks, threads) + ix.minimum(blocks % threads, 1)
    task = frame.split_into(threads * each)
    parts, length, threads, each = (named(b, n, "count") for n in (parts, length, threads, each))
    thread, total = named(b, task // each, "thread"), groups * parts * length
    low, high = (named(b, total * n // threads, "unit") for n in (thread, thread + 1))
    block = named(b, low // length + task - thread * each, "block")
    group = named(b, block // parts, "group")
    skipped = group * parts * length
    first = b.symbol(ix.maximum(low, block * length) - skipped, "first")
    stop = ix.minimum(ix.minimum(high, (block + 1) * length) - skipped, units)
    count = b.symbol(ix.maximum(stop - first, 0), "units")
    with b.if_(ex.less(0, count)):
        yield group, first, count
