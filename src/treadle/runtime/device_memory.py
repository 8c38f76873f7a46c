"""A module's memory on a device: its weights, its one arena, and the blocks of a run."""

from __future__ import annotations

from treadle.ir.device import Device

#: The most freed blocks that a run keeps. A loop may free one of a new size in every pass.
_SPARES = 16


class DeviceMemory:
    """A driver's allocator is slow, and waits for the device. So a run reuses the last's blocks."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._arena, self._arena_bytes = 0, 0
        self._lasting: dict[int, int] = {}
        #: A caller's own tensors, for one run.
        self.borrowed: dict[int, int] = {}
        #: The size of each block, by its address: in use, freed in this run, left by the last.
        self._live: dict[int, int] = {}
        self._freed: dict[int, int] = {}
        self._stale: dict[int, int] = {}

    def allocate_lasting(self, size: int) -> int:
        if address := self._new(size):
            self._lasting[address] = size
        return address

    def reserve(self, size: int) -> int:
        if size > self._arena_bytes or not self._arena:
            old, self._arena = self._arena, 0
            if old:
                self._device.free(old)
            self._arena, self._arena_bytes = self._new(size), size
        return self._arena

    def allocate(self, size: int) -> int:
        for spares in (self._freed, self._stale):
            if address := next((at for at, held in spares.items() if held == size), 0):
                del spares[address]
                break
        else:
            # Sizes have changed since the last run, so its blocks are of no more use.
            self._release(self._stale, self._freed if len(self._freed) > _SPARES else {})
            if not (address := self._new(size)):
                self._release(self._freed)
                address = self._new(size)
        if address:
            self._live[address] = size
        return address

    def free(self, address: int) -> None:
        if address:
            self._freed[address] = self._live.pop(address)

    def block_of(self, address: int) -> tuple[int, int] | None:
        """The start and the size of the block in use that an address is in."""
        if address in self._live:
            return address, self._live[address]
        blocks = (self._arena, self._arena_bytes), *self._lasting.items(), *self._live.items()
        blocks += tuple(self.borrowed.items())
        return next(((at, n) for at, n in blocks if at and at <= address < at + max(n, 1)), None)

    def end_run(self) -> None:
        self._stale |= self._freed | self._live
        self._freed, self._live, self.borrowed = {}, {}, {}

    def close(self) -> None:
        self._release(self._stale, self._freed, self._live)
        for address in filter(None, (self._arena, *self._lasting)):
            self._device.free(address)

    def _new(self, size: int) -> int:
        return self._device.allocate(max(size, 1)) if size >= 0 else 0

    def _release(self, *groups: dict[int, int]) -> None:
        for blocks in groups:
            while blocks:
                self._device.free(blocks.popitem()[0])
