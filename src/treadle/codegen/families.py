"""What code generation does for each family of targets. Nothing here loads LLVM."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from treadle.codegen import limits
from treadle.frozen import frozen
from treadle.ir.nodes import Function
from treadle.objects import lld
from treadle.targets import MathMode, Target, families, host_target
from treadle.targets.processors import architecture_of

#: The oldest PTX that has a chip, since a driver takes none that is newer than itself.
_PTX = "+ptx78"
_LATER_PTX = {
    "sm_100": "+ptx86",
    "sm_103": "+ptx88",
    "sm_110": "+ptx90",
    "sm_120": "+ptx87",
    "sm_121": "+ptx88",
}
#: LLVM would join two multiply-adds of f16 into v_dot2_f32_f16, which flushes subnormal numbers.
_NO_HALF_DOT = "-dot10-insts"


class Machine(NamedTuple):
    """What LLVM's back end is told of a target."""

    cpu: str
    features: tuple[str, ...]
    code_model: str = "default"
    abi: str = ""


@frozen
class Rules:
    """The steps from a function to what an artifact stores, in their order."""

    #: What the target cannot run.
    refusals: Callable[[Function, Target], Iterator[limits.Refusal]]
    legalize: Callable[[Function, Target, MathMode], Function]
    emit: Callable[[Function, Target, MathMode], str]
    machine: Callable[[Target], Machine]
    #: LLVM's optimizer runs before its back end.
    optimizes: bool = False
    #: The code is assembly, which the device's driver compiles.
    code_is_assembly: bool = False
    #: Gives the command that makes a kernel's object into what a driver loads, if one must.
    find_linker: Callable[[], Sequence[str] | None] = lambda: None
    #: Of the member of an artifact that holds a device kernel.
    kernel_suffix: str = ""
    #: Long loops on the host ask whether they should stop.
    polls: bool = True


def _processor(target: Target) -> Machine:
    """Names no processor, as that would bring in features which the target does not list."""
    toolchain = architecture_of(target).toolchain
    features = tuple(f"+{feature}" for feature in sorted(target.features))
    return Machine(toolchain.llvm_cpu, features, "small", toolchain.abi)


def _amd_chip(target: Target) -> Machine:
    assert target.gpu
    settings = [setting[-1] + setting[:-1] for setting in sorted(target.features)]
    return Machine(target.cpu, (f"+wavefrontsize{target.gpu.wave_size}", _NO_HALF_DOT, *settings))


# Only a worker runs these, and it imports those of the family that it is given.


def _legalize_for_cpu(function: Function, target: Target, math: MathMode) -> Function:
    from treadle.codegen.legalize import legalize_for_cpu

    return legalize_for_cpu(function, target, math)


def _legalize_for_gpu(function: Function, target: Target, math: MathMode) -> Function:
    from treadle.codegen.legalize import legalize

    return legalize(function, target, math)


def _legalize_for_ve(function: Function, target: Target, math: MathMode) -> Function:
    from treadle.codegen.ve import legalize_for_ve

    return legalize_for_ve(function, target, math)


def _emit_for_host(function: Function, target: Target, math: MathMode, **options: bool) -> str:
    from treadle.codegen.llvm.module import emit_module

    return emit_module(function, target, math, **options)


def _emit_for_gpu(vendor: str, function: Function, target: Target, math: MathMode) -> str:
    from treadle.codegen.llvm import device, vendors

    return device.emit_device_module(getattr(vendors, vendor), function, target, math)


RULES = {
    families.CPU: Rules(
        limits.refusals_on_cpu, _legalize_for_cpu, partial(_emit_for_host, seals=True), _processor
    ),
    families.AMD: Rules(
        limits.refusals_on_gpu,
        _legalize_for_gpu,
        partial(_emit_for_gpu, "AMD"),
        _amd_chip,
        optimizes=True,
        find_linker=lld.find_linker,
        kernel_suffix="hsaco",
    ),
    families.NVIDIA: Rules(
        limits.refusals_on_gpu,
        _legalize_for_gpu,
        partial(_emit_for_gpu, "NVIDIA"),
        lambda target: Machine(target.cpu, (_LATER_PTX.get(target.cpu, _PTX),)),
        optimizes=True,
        code_is_assembly=True,
        kernel_suffix="ptx",
    ),
    families.VECTOR_ENGINE: Rules(
        limits.refusals_on_ve,
        _legalize_for_ve,
        partial(_emit_for_host, hides_addresses=True),
        _processor,
        # Its code runs under Python only in the simulator, which adds polls of its own.
        polls=False,
    ),
}


def rules_of(target: Target) -> Rules:
    return RULES[target.family]


def host_of(target: Target) -> Target:
    """The machine for the functions that have no workgroup, such as those that launch kernels."""
    return host_target() if target.family.has_own_memory else target
