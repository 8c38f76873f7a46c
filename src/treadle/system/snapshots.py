"""Reads a whole file into the process's own memory.

A memory map would show later writes to the file, and kill the process if the file were cut short.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from typing import BinaryIO, Generic, TypeAlias, TypeVar

from zlib_ng import zlib_ng

from treadle.system import calls
from treadle.system.threads import map_on_threads

#: A thread takes one at a time, so that no two wait for the same page fault.
_HUGE_PAGE = calls.HUGE_PAGE

Summary = TypeVar("Summary")
#: Fills a buffer with the bytes from an offset on.
_Fill: TypeAlias = Callable[[memoryview, int], None]


class Snapshot(Generic[Summary]):
    """Bytes that nothing can change. They start on a page, and a huge one if they fill any."""

    def __init__(self, size: int, fill: _Fill, summarize: Callable[[memoryview], Summary]) -> None:
        memory = calls.map_pages(size, huge=True)

        def read(start: int) -> Summary:
            fill(page := memory[start : start + _HUGE_PAGE], start)
            return summarize(page)

        #: Of each huge page, taken while it was still in the cache.
        self.summaries = map_on_threads(read, range(0, size, _HUGE_PAGE))
        self.data = memory.toreadonly()

    @staticmethod
    def of_file(
        file: BinaryIO, summarize: Callable[[memoryview], Summary], has_checksums: bool = False
    ) -> Snapshot[Summary]:
        """Raises `OSError` also if the file changes while it is read.

        One that `has_checksums` may be touched meanwhile, as a cache's entry is by each user.
        """
        before = os.fstat(file.fileno())
        changed = OSError(errno.EBUSY, "it changed while it was being read")

        def fill(buffer: memoryview, offset: int) -> None:
            while buffer:
                if not (count := calls.read_at(file.fileno(), buffer, offset)):
                    raise changed
                buffer, offset = buffer[count:], offset + count

        snapshot, after = Snapshot(before.st_size, fill, summarize), os.fstat(file.fileno())
        is_touched = before.st_mtime_ns != after.st_mtime_ns and not has_checksums
        if is_touched or before.st_size != after.st_size:
            raise changed
        return snapshot

    @staticmethod
    def of_bytes(
        data: bytes | memoryview, summarize: Callable[[memoryview], Summary]
    ) -> Snapshot[Summary]:
        source = memoryview(data)

        def fill(buffer: memoryview, offset: int) -> None:
            buffer[:] = source[offset : offset + len(buffer)]

        return Snapshot(len(source), fill, summarize)


def crc32_of(snapshot: Snapshot[int], start: int, stop: int) -> int:
    """Of a range, from each page's own CRC. Only the pages at its two ends are read again."""
    checksum = 0
    for page in range(start - start % _HUGE_PAGE, stop, _HUGE_PAGE):
        part = snapshot.data[max(page, start) : min(page + _HUGE_PAGE, stop)]
        if len(part) == _HUGE_PAGE:
            known = snapshot.summaries[page // _HUGE_PAGE]
            checksum = zlib_ng.crc32_combine(checksum, known, _HUGE_PAGE)
        else:
            checksum = zlib_ng.crc32(part, checksum)
    return checksum
