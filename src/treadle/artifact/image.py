"""A file in memory, which becomes an artifact where it lies, and its copy on the disk.

New pages are most of what a large model's compile costs. So each packed weight is written once, to
the memory that it will be run from, and the disk takes it from there and not from the page cache.
"""

from __future__ import annotations

import io
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from treadle.system import calls
from treadle.system.calls import HUGE_PAGE

#: Room beyond what was reserved, for code. It takes no memory until it is written.
_SPARE_BYTES, _SPARE_SHARE = 1 << 20, 16
_SENT_AT_ONCE = 4 * HUGE_PAGE


class Image(io.RawIOBase):
    """Can be written and not read. With a `descriptor`, that file becomes a copy of it.

    Closing it ends its threads, after which the descriptor may be closed.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self._descriptor = descriptor
        self._memory = memoryview(b"")
        self._position = self._size = 0
        #: The first page holds a header that is written last, so sending begins after it.
        self._sent = HUGE_PAGE
        self._waiting = queue.SimpleQueue[tuple[memoryview, int] | None]()
        self._error: OSError | None = None
        self._sender: threading.Thread | None = None
        self._helpers: list[threading.Thread] = []

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def reserve(self, size: int) -> None:
        """Says that it will have at least so many bytes, so that it need not move as it grows."""
        self._move(size + _SPARE_BYTES + size // _SPARE_SHARE)
        if size > _SENT_AT_ONCE:
            self._start(self._populate, self._memory[:size])

    def write(self, data: Any, /) -> int:
        source = np.frombuffer(data, np.uint8)
        start, stop = self._position, self._position + source.size
        if stop > len(self._memory):
            self._move(stop + max(stop, _SPARE_BYTES))
        # Unlike a memoryview, NumPy lets other threads run during the page faults.
        np.frombuffer(self._memory, np.uint8)[start:stop] = source
        self._position, self._size = stop, max(self._size, stop)
        if stop > HUGE_PAGE:
            self._sent = min(self._sent, max(start - start % HUGE_PAGE, HUGE_PAGE))
            if self._descriptor is not None and stop - self._sent >= _SENT_AT_ONCE:
                self._send_up_to(stop - stop % HUGE_PAGE)
        return source.size

    def contents(self) -> memoryview:
        """They start on a page."""
        return self._memory[: self._size].toreadonly()

    def finish_copy(self) -> None:
        """Writes what the file still lacks. Raises `OSError` if it could not take it all."""
        assert self._descriptor is not None
        contents, head = self.contents(), HUGE_PAGE
        if self._sender:
            self._send_up_to(self._size - self._size % HUGE_PAGE)
            self._waiting.put((contents[:head], 0))
            self._waiting.put(None)
            self._sender.join()
            head = 0
        if self._error:
            raise self._error
        calls.write_at(self._descriptor, contents[:head], 0)
        calls.write_at(self._descriptor, contents[self._sent :], self._sent)

    def close(self) -> None:
        super().close()
        self._waiting.put(None)
        while self._helpers:
            self._helpers.pop().join()

    def _move(self, capacity: int) -> None:
        if capacity > len(self._memory):
            memory = calls.map_pages(capacity, huge=capacity >= 2 * HUGE_PAGE)
            memory[: self._size] = self._memory[: self._size]
            self._memory = memory

    def _start(self, work: Callable[..., None], *arguments: object) -> threading.Thread | None:
        """Without the thread, its work is only done later."""
        thread = threading.Thread(target=work, args=arguments, name="treadle-helper", daemon=True)
        with suppress(RuntimeError):  # the system has no more threads to give
            thread.start()
            self._helpers.append(thread)
            return thread
        return None

    def _populate(self, memory: memoryview) -> None:
        """From the end, until it meets the writer."""
        for start in reversed(range(0, len(memory), HUGE_PAGE)):
            if self.closed or start <= self._size:
                return
            calls.populate_pages(memory[start : start + HUGE_PAGE])

    def _send_up_to(self, stop: int) -> None:
        self._sender = self._sender or self._start(self._serve, self._descriptor)
        if self._sender:
            self._waiting.put((self._memory[self._sent : stop], self._sent))
            self._sent = stop

    def _serve(self, descriptor: int) -> None:
        try:
            while (pages := self._waiting.get()) and not self.closed:
                calls.write_past_cache(descriptor, *pages)
        except OSError as error:
            self._error = error
