"""The block that holds a state, on the host or on a GPU. It starts as zeros."""

from __future__ import annotations

import ctypes
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from treadle.errors import Error
from treadle.ir.device import Device
from treadle.ir.dtypes import Array
from treadle.system.calls import HUGE_PAGE, discard_pages, map_pages

#: The offset in a new block, the offset in an old one, and the bytes.
Move: TypeAlias = tuple[int, int, int]

_ZERO_BYTES = 1 << 16


class HostBlock:
    def __init__(self, size: int) -> None:
        try:
            self._pages = np.frombuffer(map_pages(size, huge=True), np.uint8)
        except (OSError, OverflowError):
            raise _no_room(size) from None
        self.address: int = self._pages.ctypes.data

    def read(self, offset: int, array: Array) -> None:
        ctypes.memmove(array.ctypes.data, self.address + offset, array.nbytes)

    def write(self, offset: int, array: Array) -> None:
        ctypes.memmove(self.address + offset, array.ctypes.data, array.nbytes)

    def take_over(self, old: int, moves: Iterable[Move], done: Callable[[], None]) -> None:
        """Gives back the old block's pages as it goes, so that the two are never whole at once."""
        pending, discarded = deque(moves), 0

        def drain() -> None:
            nonlocal discarded
            while pending:
                to, source, size = pending[0]
                ctypes.memmove(self.address + to, old + source, size)
                pending.popleft()
                if (end := (source + size) // HUGE_PAGE * HUGE_PAGE) > discarded:
                    discard_pages(old + discarded, end - discarded)
                    discarded = end
            done()

        try:
            drain()
        finally:  # After Ctrl-C there is no way back.
            drain()


class DeviceBlock:
    def __init__(self, device: Device, size: int) -> None:
        self._device, self.address = device, device.allocate(max(size, 1)) if size < 1 << 62 else 0
        if not self.address:
            raise _no_room(size)
        # Not at exit, when the driver may have gone already.
        weakref.finalize(self, _free, device, self.address).atexit = False
        self.write(0, np.zeros(filled := min(size, _ZERO_BYTES), np.uint8))
        while more := min(filled, size - filled):
            device.copy(self.address + filled, self.address, more)
            filled += more
        device.synchronize()

    def read(self, offset: int, array: Array) -> None:
        self._device.synchronize()  # A run may still be under way, on any stream.
        if array.nbytes:
            self._device.download(array.ctypes.data, self.address + offset, array.nbytes)

    def write(self, offset: int, array: Array) -> None:
        self._device.synchronize()
        if array.nbytes:
            self._device.upload(self.address + offset, array.ctypes.data, array.nbytes)

    def take_over(self, old: int, moves: Iterable[Move], done: Callable[[], None]) -> None:
        for to, source, size in moves:
            self._device.copy(self.address + to, old + source, size)
        self._device.synchronize()
        done()


def _free(device: Device, address: int) -> None:
    # After a fault a driver refuses every call, and that fault has been reported.
    with suppress(Error):
        device.free(address)


def _no_room(size: int) -> Error:
    return Error(f"out of memory: there is no room for a state of {size} bytes. Use smaller sizes.")
