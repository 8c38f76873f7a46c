"""Sets up the records of one launch on one core."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from treadle.codegen.support.words import WORD
from treadle.ir.device import Span
from treadle.sim.gpu import races, scheduler, traffic
from treadle.sim.gpu.kernel import COARSEST, Buffer, HostKernel
from treadle.sim.gpu.records import MAILBOX_BYTES, Core, Fault, Region, Scope, Site, Tally, Thread
from treadle.sim.llvm.loader import Library
from treadle.system.calls import map_pages
from treadle.targets import Target

#: For the runtime's frames, and for a signal's handler.
_STACK_MARGIN = 48 << 10
#: Keeps the tops of the stacks out of each other's cache sets.
_STAGGER = 11 * 64
_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class Workspace:
    """The memory that one core keeps from launch to launch, so as not to fault it in again."""

    def __init__(self) -> None:
        self._areas: dict[Core, NDArray[np.uint8]] = {}

    def reserve(self, field: Core, size: int) -> int:
        if field not in self._areas or self._areas[field].size < size:
            # Only a little of each stack is ever touched.
            self._areas[field] = np.frombuffer(map_pages(size, huge=False), np.uint8)
        return self._areas[field].ctypes.data


def _pointees(kernel: HostKernel, arguments: Sequence[Span | int]) -> list[tuple[Buffer, int]]:
    """Each with its address. Of those that start at one place, the longest comes first."""
    found = [
        (replace(table, name=pointee.name, size=pointee.size), pointee.address)
        for table, argument in zip(kernel.buffers, arguments, strict=False)
        if isinstance(argument, Span)
        for pointee in argument.pointees
    ]
    return sorted(found, key=lambda pair: -pair[0].size)


class Run:
    def __init__(
        self,
        kernel: HostKernel,
        library: Library,
        target: Target,
        workspace: Workspace,
        grid: tuple[int, int, int],
        arguments: Sequence[Span | int],
        tickets: NDArray[np.int64],
    ) -> None:
        self.kernel, self.arguments = kernel, arguments
        self._library, self._target, self._workspace = library, target, workspace
        #: Whatever the records point at.
        self._kept: list[object] = [tickets]
        self.core = core = np.zeros(Core.WORDS, np.int64)
        self.fault = self._attach(Core.FAULT, Fault.WORDS)
        threads = kernel.device.workgroup
        stack_bytes = (1 << (kernel.frame_bytes + _STACK_MARGIN).bit_length()) + _STAGGER
        core[Core.KERNEL] = library.address(kernel.module.name)
        core[Core.WORKGROUPS], core[Core.TICKETS] = math.prod(grid), tickets.ctypes.data
        core[Core.GRID_X], core[Core.GRID_Y] = grid[:2]
        core[Core.THREADS], core[Core.WAVE_SIZE] = threads, target.wave_size
        core[Core.STACK_BYTES], core[Core.SHARED_BYTES] = stack_bytes, kernel.shared_bytes
        self._reserve(Core.FIRST_THREAD, threads * Thread.WORDS * WORD)
        self._reserve(Core.STACKS, threads * stack_bytes)
        self._reserve(Core.MAILBOXES, 2 * MAILBOX_BYTES)
        self._reserve(Core.SHARED, kernel.shared_bytes)

        pointees = _pointees(kernel, arguments)
        self.buffers = [*kernel.buffers, *[buffer for buffer, _ in pointees]]
        self.regions = self._attach(Core.REGIONS, 1 + len(self.buffers), Region.WORDS)[1:]
        core[Core.REGIONS] += WORD * Region.WORDS.value
        core[Core.FIRST_POINTEE], core[Core.REGION_COUNT] = len(kernel.buffers), len(self.buffers)
        self.regions[len(kernel.buffers) :, Region.BASE] = [address for _, address in pointees]
        for region, buffer in zip(self.regions, self.buffers, strict=True):
            region[Region.SCOPE], region[Region.SIZE] = buffer.scope, buffer.size
            if buffer.scope is Scope.SHARED:
                region[Region.BASE] = core[Core.SHARED] + buffer.offset
        for region, argument in zip(self.regions, arguments, strict=False):
            region[Region.BASE] = argument.address if isinstance(argument, Span) else argument
            region[Region.SIZE] = argument.size if isinstance(argument, Span) else 0

    def serve(self) -> None:
        """Lets go of the GIL, and returns once every workgroup has been taken."""
        _RUN(self._library.address(scheduler.run.name))(self.core.ctypes.data)

    def _attach(self, field: Core, *shape: int) -> NDArray[np.int64]:
        record = np.zeros(shape, np.int64)
        self.core[field] = record.ctypes.data
        self._kept.append(record)
        return record

    def _reserve(self, field: Core, size: int) -> None:
        self.core[field] = self._workspace.reserve(field, size)

    def add_checks(self) -> None:
        """The run must then be its launch's only one."""
        core, kernel = self.core, self.kernel
        core[Core.AFTER_WAVE] = self._library.address(traffic.settle.name)
        core[Core.LINE_BYTES] = self._target.line_bytes
        self.tally = self._attach(Core.TALLY, Tally.WORDS)
        self.first_epochs = self._attach(Core.FIRST_EPOCHS, core[Core.WORKGROUPS])
        self._attach(Core.LAST_PHASES, kernel.shared_bytes // 4 + 1)
        order = traffic.WIDE_LOAD_ORDERS[self._target.family.pairs_distant_lanes]
        self._attach(Core.WIDE_LOAD_ORDER, len(order))[:] = order
        self._reserve(Core.REQUESTS, traffic.CAPACITY * traffic.Request.WORDS * WORD)
        self._reserve(Core.BUCKETS, traffic.BUCKETS * WORD)
        sites = self._attach(Core.SITES, len(kernel.sites), Site.WORDS)
        for site, step in zip(sites, kernel.sites, strict=True):
            for access, _ in step.accesses[:1]:
                site[Site.KIND], site[Site.WIDTH] = access.kind, access.width
                site[Site.ALIGNMENT] = access.alignment
        for cluster in self._overlapping():
            self._add_shadow(cluster)

    def _overlapping(self) -> list[list[int]]:
        """The regions, in groups that share bytes. Two arguments may be one tensor, or overlap."""
        clusters: list[list[int]] = []
        end = 0
        for number in np.argsort(self.regions[:, Region.BASE]).tolist():
            # As Python's numbers: NumPy drops a Ctrl-C that comes as it compares with an enum.
            base, size, scope = self.regions[number, Region.BASE : Region.SCOPE + 1].tolist()
            if size and scope != Scope.PRIVATE:
                if base >= end:
                    clusters.append([])
                clusters[-1].append(number)
                end = max(end, base + size)
        return clusters

    def _add_shadow(self, cluster: list[int]) -> None:
        buffers = [self.buffers[number] for number in cluster]
        if not any(buffer.is_written or buffer.scope is Scope.SHARED for buffer in buffers):
            return
        bases, sizes = self.regions[cluster, Region.BASE], self.regions[cluster, Region.SIZE]
        origin = int(bases.min()) // COARSEST * COARSEST
        shift = math.gcd(*[buffer.granule for buffer in buffers]).bit_length() - 1
        count = int((bases + sizes).max()) - origin >> shift
        cells = np.frombuffer(map_pages(count * races.CELL_BYTES), np.uint8)
        self._kept.append(cells)
        self.regions[cluster, Region.CELLS] = cells.ctypes.data
        self.regions[cluster, Region.ORIGIN], self.regions[cluster, Region.SHIFT] = origin, shift
