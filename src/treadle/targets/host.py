"""The machine that this process runs on."""

from __future__ import annotations

import functools
import sys
from pathlib import Path

from treadle.errors import TargetError
from treadle.system import machine
from treadle.targets.processors import ARCHITECTURES, Architecture
from treadle.targets.target import Target

#: The architectures whose code `objects.linker` can load.
_HOSTS = ("x86_64", "aarch64")


def architecture() -> Architecture:
    name = machine.processor()
    if name not in _HOSTS or sys.maxsize < 2**32:
        raise TargetError(
            f"Treadle needs 64-bit Linux on x86-64 or AArch64, but this is {sys.platform}"
            f"{f' on {name}' if name else ''}. Use a Linux container or virtual machine."
        )
    return ARCHITECTURES[name]


@functools.cache
def features() -> frozenset[str]:
    """The features that code may use here. Asking the kernel saves loading LLVM."""
    family = architecture()
    flags = machine.cpu_flags()
    if flags:
        present = [name for name, feature in family.features.items() if feature.flag in flags]
    else:
        import llvmlite.binding as llvm

        present = list(filter(llvm.get_host_cpu_features().get, family.features))
    return family.usable(frozenset(present))


@functools.cache
def target() -> Target:
    family = architecture()
    import llvmlite.binding as llvm

    cpu = llvm.get_host_cpu_name()
    if cpu == "generic":
        cpu = family.baseline
    typical = family.processors.get(cpu, family.processors[family.baseline])
    caches = {1: typical.l1_kib << 10, 2: typical.l2_kib << 10} | machine.data_caches()
    return family.target("cpu", cpu, features(), caches[1], caches[2])


def can_run(target: Target) -> bool:
    return target.triple == architecture().triple and target.features <= features()


def default_threads(root: Path = machine.ROOT) -> int:
    """How many threads can run at once without being throttled."""
    architecture()
    return max(1, int(min(machine.usable_cores(), machine.cpu_quota(root))))
