"""Runs a solution on a device, from matrices that are already there."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np

from treadle.errors import InputError
from treadle.gemm.arguments import MATRICES, SUM_THREADS, pack, parameters_of, second_kernels
from treadle.gemm.custom_arguments import pack_custom
from treadle.gemm.index import Entry
from treadle.gemm.problem import Problem, ProblemType
from treadle.ir.device import Device, DeviceKernel, Span
from treadle.ir.dtypes import Array

Grid = tuple[int, int, int]


@runtime_checkable
class _TakesBytes(Protocol):
    """HIP."""

    def launch_packed(self, kernel: str, grid: Grid, arguments: bytes) -> None: ...


@runtime_checkable
class _TakesWords(Protocol):
    """The simulator."""

    def launch_grid(self, kernel: str, grid: Grid, arguments: Sequence[Span | int]) -> None: ...


class Scratch(ExitStack):
    """Device memory that lasts as long as its `with` block."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device

    def allocate(self, name: str, size: int) -> Span:
        if not (address := self._device.allocate(max(size, 1))):
            raise InputError(
                f"the device has no room for the {size} bytes of {name}. Use smaller matrices."
            )
        self.callback(self._device.free, address)
        return Span(name, address, size)

    def upload(self, name: str, array: Array) -> Span:
        span = self.allocate(name, array.nbytes)
        if array.size:
            self._device.upload(span.address, array.ctypes.data, span.size)
        return span

    def as_arguments(
        self, kind: ProblemType, problem: Problem, spans: Mapping[str, Span]
    ) -> dict[str, Span]:
        """From matrices in strided batches, the tables that lead to them if the kind has those."""
        tables = {}
        for name in MATRICES * kind.has_tables:
            span, step = spans[name], problem.steps(name)[1] * kind.element(name).size
            size = max(span.size - (problem.batch - 1) * step, 0)
            each = [Span(name, span.address + n * step, size) for n in range(problem.batch)]
            table = self.upload(f"{name}'s table", np.array([one.address for one in each], "u8"))
            tables[name] = replace(table, pointees=tuple(each))
        return {**spans, **tables}


def device_kernels(
    kind: ProblemType, entry: Entry, code: bytes, llvm_ir: Callable[[str], str] = lambda _: ""
) -> list[DeviceKernel]:
    """What must be loaded before `launch`. Only the simulator needs `llvm_ir`."""
    first = DeviceKernel(
        entry.kernel, entry.threads, parameters_of(kind), code, llvm_ir(entry.kernel)
    )
    others = list(second_kernels(kind, entry.global_split))[:1]
    parameters = parameters_of(kind, is_second=True)
    return [first, *[DeviceKernel(n, SUM_THREADS, parameters, code, llvm_ir(n)) for n in others]]


def workspace_bytes(kind: ProblemType, entry: Entry, problem: Problem) -> int:
    parts = entry.global_split if entry.global_split > 1 else 0
    return parts * problem.m * problem.n * problem.batch * kind.sum_bytes


def launch(
    device: Device, kind: ProblemType, entry: Entry, problem: Problem, spans: Mapping[str, Span]
) -> None:
    """`spans` has "a", "b", "c", "d" and "workspace"."""
    problem, parts = problem.simplified(), entry.global_split
    down, across = entry.count_tiles(problem)
    grid = down, across * parts, problem.batch
    if not all(grid):
        return
    if entry.custom:
        assert isinstance(device, _TakesBytes)
        device.launch_packed(entry.kernel, grid, pack_custom(kind, entry, problem, spans))
        return
    words = pack(kind, problem, {**spans, "d": spans["workspace" if parts > 1 else "d"]})
    if kind.convention == "treadle":
        device.launch(entry.kernel, grid[0] * grid[1] * grid[2], words)
    elif isinstance(device, _TakesWords):
        device.launch_grid(entry.kernel, grid, words)
    else:
        assert isinstance(device, _TakesBytes)
        numbers = [each.address if isinstance(each, Span) else each for each in words]
        device.launch_packed(entry.kernel, grid, struct.pack(f"<{len(words)}q", *numbers))
    if parts > 1:
        name, elements = next(iter(second_kernels(kind, parts).items()))
        second = replace(problem, k=parts), {**spans, "a": spans["workspace"]}
        workgroups = -(-problem.m * problem.n * problem.batch // elements)
        device.launch(name, workgroups, pack(kind, *second, is_second=True))
