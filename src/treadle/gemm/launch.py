"""Runs a solution on a device, from matrices that are already there."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace

from treadle.errors import InputError
from treadle.gemm.arguments import PARAMETERS, SUM_THREADS, pack_custom, words
from treadle.gemm.index import Entry
from treadle.gemm.problem import Problem, ProblemType
from treadle.ir.device import Device, DeviceKernel, Span
from treadle.ir.dtypes import Array
from treadle.runtime.drivers import Hip
from treadle.targets.matrix import accumulator_of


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


def device_kernels(
    entry: Entry, part_sums: str | None, code: bytes, llvm_ir: Callable[[str], str] = lambda _: ""
) -> list[DeviceKernel]:
    """What must be loaded before `launch`. Only the simulator needs `llvm_ir`."""
    threads = {entry.kernel: entry.threads}
    if entry.global_split > 1 and part_sums:
        threads[part_sums] = SUM_THREADS
    return [DeviceKernel(name, n, PARAMETERS, code, llvm_ir(name)) for name, n in threads.items()]


def workspace_bytes(kind: ProblemType, entry: Entry, problem: Problem) -> int:
    parts = entry.global_split if entry.global_split > 1 else 0
    return parts * problem.m * problem.n * problem.batch * accumulator_of(kind.dtype).size


def launch(
    device: Device,
    kind: ProblemType,
    entry: Entry,
    part_sums: str | None,
    problem: Problem,
    spans: Mapping[str, Span],
) -> None:
    """`spans` has "a", "b", "c", "d" and "workspace"."""
    problem = problem.simplified()
    down, across = entry.count_tiles(problem)
    if not (workgroups := down * across * problem.batch * entry.global_split):
        return
    if entry.custom:
        assert isinstance(device, Hip)
        packed = pack_custom(kind, entry, problem, spans)
        device.launch_packed(entry.kernel, (down, across, problem.batch), packed)
    elif entry.global_split == 1:
        device.launch(entry.kernel, workgroups, words(kind, problem, spans))
    else:
        assert part_sums
        parts, elements = spans["workspace"], problem.m * problem.n * problem.batch
        device.launch(entry.kernel, workgroups, words(kind, problem, {**spans, "d": parts}))
        arguments = words(kind, replace(problem, k=entry.global_split), {**spans, "a": parts})
        device.launch(part_sums, -(-elements // SUM_THREADS), arguments)
