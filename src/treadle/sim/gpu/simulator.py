"""A GPU, on the host."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from collections.abc import Sequence

import numpy as np

from treadle.codegen.objects import LlvmText
from treadle.errors import SimulationError, TargetError
from treadle.ir.device import DeviceKernel, Span
from treadle.ir.nodes import Function
from treadle.sim.counts import Counts, Table, launch_table
from treadle.sim.gpu import faults, races, scheduler, traffic
from treadle.sim.gpu.cores import run_all
from treadle.sim.gpu.kernel import HostKernel, rewrite_kernel
from treadle.sim.gpu.launch import Run, Workspace
from treadle.sim.gpu.records import Core, Fault, Tally
from treadle.sim.llvm import stacks
from treadle.sim.llvm.loader import Library
from treadle.sim.memory import Memory
from treadle.targets import Target, host


class Simulator:
    """An `ir.device.Device` that runs kernels' LLVM IR as host code, and checks it.

    With `checks` it also looks for races and for reads of unwritten shared memory, and appends to
    `counts` at each launch. It then runs on one core.
    """

    def __init__(self, target: Target, checks: bool = False) -> None:
        if not target.family.has_own_memory:
            raise TargetError(
                f"the simulator runs GPU code, but {target.name} is no GPU. "
                "Compile for one, such as gfx906 or sm_80."
            )
        self.target, self.checks = target, checks
        self.counts: list[Counts] = []
        self._memory = Memory(poisoned=checks)
        self._kernels: dict[str, tuple[HostKernel, Library]] = {}
        self._workspaces = [Workspace() for _ in range(1 if checks else host.default_threads())]
        self._lock = threading.Lock()

    def count_table(self) -> Table:
        return launch_table(self.counts)

    def load(self, kernels: Sequence[DeviceKernel]) -> None:
        rewritten = [rewrite_kernel(each, self.target, checks=self.checks) for each in kernels]
        library = Library([*_runtime(self.checks), *[each.module for each in rewritten]])
        with self._lock:
            self._kernels |= {each.device.name: (each, library) for each in rewritten}

    def allocate(self, size: int) -> int:
        with self._lock:
            return self._memory.allocate(size)

    def free(self, address: int) -> None:
        with self._lock:
            self._memory.free(address)

    def upload(self, address: int, host_address: int, size: int) -> None:
        with self._lock:
            self._memory.require("the destination of an upload", address, size)
            ctypes.memmove(address, host_address, size)

    def download(self, host_address: int, address: int, size: int) -> None:
        with self._lock:
            self._memory.require("the source of a download", address, size)
            ctypes.memmove(host_address, address, size)

    def copy(self, address: int, source: int, size: int) -> None:
        with self._lock:
            self._memory.require("the destination of a copy", address, size)
            self._memory.require("the source of a copy", source, size)
            ctypes.memmove(address, source, size)

    def launch(self, kernel: str, workgroups: int, arguments: Sequence[Span | int]) -> None:
        self.launch_grid(kernel, (workgroups, 1, 1), arguments)

    def launch_grid(
        self, kernel: str, grid: tuple[int, int, int], arguments: Sequence[Span | int]
    ) -> None:
        workgroups = math.prod(grid)
        with self._lock:
            rewritten, library = self._find(kernel, workgroups, arguments)
            tickets = np.zeros(1, np.int64)
            runs = [
                Run(rewritten, library, self.target, workspace, grid, arguments, tickets)
                for workspace in self._workspaces[: max(workgroups, 1)]
            ]
            if self.checks:
                runs[0].add_checks()

            def stop() -> None:
                tickets[0] = workgroups
                for run in runs:
                    run.core[Core.STOPPED] = 1
                self._discard_workspaces()

            run_all([run.serve for run in runs], stop)
            if failed := [run for run in runs if run.fault[Fault.CAUSE]]:
                # Workgroups start in order, so this one is the same however many cores there are.
                error = faults.describe(min(failed, key=lambda run: int(run.core[Core.WORKGROUP])))
                self._discard_workspaces()
                raise error
            if self.checks:
                fields = [field for field in Tally if field is not Tally.WORDS]
                tally = {field.name.lower(): int(runs[0].tally[field]) for field in fields}
                self.counts.append(Counts(kernel, workgroups, **tally))

    def synchronize(self) -> None:
        """Every call has taken effect by the time that it returns."""

    def close(self) -> None:
        with self._lock:
            self._kernels.clear()
            self._discard_workspaces()

    def _discard_workspaces(self) -> None:
        """A launch that failed may have left things in them."""
        self._workspaces = [Workspace() for _ in self._workspaces]

    def _find(
        self, name: str, workgroups: int, arguments: Sequence[Span | int]
    ) -> tuple[HostKernel, Library]:
        if name not in self._kernels:
            raise SimulationError(f"cannot launch kernel {name}: it is not loaded. Load it first.")
        parameters = self._kernels[name][0].device.parameters
        wanted = ["a Span" if is_pointer else "an int" for _, is_pointer in parameters]
        given = ["a Span" if isinstance(argument, Span) else "an int" for argument in arguments]
        if given != wanted:
            raise SimulationError(
                f"cannot launch kernel {name} with ({', '.join(given)}). "
                f"Give it ({', '.join(wanted)})."
            )
        if not 0 <= workgroups < 1 << 31:
            raise SimulationError(
                f"cannot launch kernel {name} with {workgroups} workgroups. "
                "Give it at least 0, and fewer than 2**31."
            )
        for argument in arguments:
            if isinstance(argument, Span):
                for span in (argument, *argument.pointees):
                    what = f"the buffer {span.name!r} of kernel {name}"
                    self._memory.require(what, span.address, span.size)
        return self._kernels[name]


@functools.cache
def _runtime(checks: bool) -> tuple[Function | LlvmText, ...]:
    routines = (*scheduler.ROUTINES, *((*races.ROUTINES, *traffic.ROUTINES) if checks else ()))
    return stacks.switch_module(), *[routine.build(host.target()) for routine in routines]
