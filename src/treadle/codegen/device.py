"""Turns the objects of a GPU's kernels into what its driver loads."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from treadle.codegen.objects import CompiledObject
from treadle.ir.device import DeviceKernel
from treadle.ir.nodes import Function, Var
from treadle.objects.lld import link_shared
from treadle.system.threads import map_on_threads


def device_kernels(
    kernels: Sequence[Function], objects: Sequence[CompiledObject], linker: Sequence[str] | None
) -> list[DeviceKernel]:
    codes = [each.code for each in objects]
    if linker:
        codes = map_on_threads(partial(link_shared, linker), codes)
    return list(map(_device_kernel, kernels, codes, [each.llvm_ir for each in objects]))


def _device_kernel(kernel: Function, code: bytes, llvm_ir: str) -> DeviceKernel:
    assert kernel.workgroup
    parameters = tuple((each.name, isinstance(each, Var)) for each in kernel.parameters[2:])
    return DeviceKernel(kernel.name, kernel.workgroup, parameters, code, llvm_ir)
