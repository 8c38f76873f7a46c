"""Lets a function's host code and its kernels use each other's memory, during one call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from treadle.errors import Error
from treadle.ir.device import Device, Span
from treadle.ir.dtypes import Array
from treadle.runtime.device_memory import DeviceMemory


class Mirrors:
    """Host and device share one range of addresses, so one that is in no block is the host's."""

    def __init__(self, device: Device, memory: DeviceMemory) -> None:
        self._device, self._memory = device, memory
        #: The host's copy of a block, by the block's address.
        self._copies: dict[int, Array] = {}
        self._written: set[int] = set()

    def map(self, address: int, writes: int) -> int:
        """As `Context.MAP`."""
        if not (block := self._memory.block_of(address)):
            return address
        start, size = block
        if start not in self._copies:
            self._copies[start] = np.empty(size, np.uint8)
            if size:
                self._device.download(self._copies[start].ctypes.data, start, size)
        if writes and size:
            self._written.add(start)
        return int(self._copies[start].ctypes.data) + address - start

    def free(self, start: int) -> None:
        self._copies.pop(start, None)
        self._written.discard(start)
        self._memory.free(start)

    def flush(self) -> None:
        for start in list(self._copies):
            self._return(start)

    @contextmanager
    def on_device(self, arguments: Sequence[Span | int]) -> Iterator[list[Span | int]]:
        """The arguments of a launch. What is on the host's stack goes there and back."""
        spans = {each.address: each for each in arguments if isinstance(each, Span)}
        staged: dict[int, int] = {}
        for address, span in spans.items():
            if block := self._memory.block_of(address):
                self._return(block[0])
            elif span.size:
                staged[address] = self._memory.allocate(span.size)
                if not staged[address]:
                    raise Error(f"out of memory: the device has no room for {span.name}.")
                self._device.upload(staged[address], address, span.size)
        yield [
            replace(x, address=staged.get(x.address, x.address)) if isinstance(x, Span) else x
            for x in arguments
        ]
        for address, copy in staged.items():
            self._device.download(address, copy, spans[address].size)
            self._memory.free(copy)

    def _return(self, start: int) -> None:
        copy = self._copies.pop(start, None)
        if copy is not None and start in self._written:
            self._written.remove(start)
            self._device.upload(start, copy.ctypes.data, copy.size)
