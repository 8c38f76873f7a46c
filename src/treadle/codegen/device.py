"""Compiles a program for a GPU: its kernels for the device, and the rest for the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from treadle.codegen.limits import verify_for_target
from treadle.codegen.protocol import Job
from treadle.codegen.reproducer import failure
from treadle.codegen.workers import MAX_WORKERS, CompiledObject, Workers
from treadle.errors import InternalError
from treadle.ir.device import DeviceKernel
from treadle.ir.nodes import Function, Var
from treadle.ir.verifier import verify
from treadle.objects.lld import find_linker, link_shared
from treadle.targets.target import MathMode, Target

__all__ = ["PendingKernels", "device_kernel"]


class PendingKernels:
    """Device kernels in the hands of the workers. What a chip cannot run is refused at once."""

    def __init__(
        self,
        workers: Workers,
        kernels: Sequence[Function],
        target: Target,
        math: MathMode,
        want_text: bool = False,
    ) -> None:
        for kernel in kernels:
            try:
                verify(kernel)
            except InternalError as error:
                raise failure(Job(kernel, target, math, False), str(error)) from None
            verify_for_target(kernel, target)
        needs_linker = kernels and target.gpu and target.gpu.vendor == "amd"
        self._linker = find_linker() if needs_linker else None
        self._kernels = kernels
        self._pending = workers.submit(kernels, target, math, want_text=want_text)

    def failure(self) -> str | None:
        return self._pending.failure()

    def objects(self) -> list[CompiledObject]:
        return self._pending.result()

    def result(self, on_progress: Callable[[int, int], None] | None = None) -> list[DeviceKernel]:
        objects = self._pending.result(on_progress)
        codes = [each.code for each in objects]
        if self._linker:
            with ThreadPoolExecutor(MAX_WORKERS) as pool:
                codes = list(pool.map(partial(link_shared, self._linker), codes))
        return list(map(device_kernel, self._kernels, codes, [each.llvm_ir for each in objects]))


def device_kernel(kernel: Function, code: bytes, llvm_ir: str) -> DeviceKernel:
    assert kernel.workgroup
    parameters = tuple((each.name, isinstance(each, Var)) for each in kernel.parameters[2:])
    return DeviceKernel(kernel.name, kernel.workgroup, parameters, code, llvm_ir)
