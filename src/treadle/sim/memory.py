"""A simulated device's memory. Its addresses are the host's."""

from __future__ import annotations

import bisect

import numpy as np
from numpy.typing import NDArray

from treadle.errors import SimulationError
from treadle.sim.llvm.rewriter import POISON
from treadle.system.calls import map_pages


class Memory:
    def __init__(self, *, poisoned: bool) -> None:
        self._poisoned = poisoned
        self._blocks: dict[int, NDArray[np.uint8]] = {}
        self._starts: list[int] = []

    def allocate(self, size: int) -> int:
        try:
            block = np.frombuffer(map_pages(size, huge=True), np.uint8)
        except (OSError, OverflowError):
            return 0
        if self._poisoned:
            block.fill(POISON)
        address: int = block.ctypes.data
        self._blocks[address] = block
        bisect.insort(self._starts, address)
        return address

    def free(self, address: int) -> None:
        if self._blocks.pop(address, None) is None:
            raise SimulationError(
                f"cannot free {address:#x}: no allocation of the device starts there. "
                "Free each allocation once."
            )
        self._starts.remove(address)

    def require(self, what: str, address: int, size: int) -> None:
        """Raises unless the bytes lie within one allocation."""
        if size == 0:
            return
        position = bisect.bisect_right(self._starts, address) - 1
        start = self._starts[position] if position >= 0 else None
        if size < 0 or start is None or address + size > start + self._blocks[start].size:
            raise SimulationError(
                f"{what}, {size} bytes at {address:#x}, is not inside an allocation of the "
                "device. Check its size, and that it has not been freed."
            )
