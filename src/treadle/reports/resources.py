"""What a GPU's kernel uses, by its compiled code's own account."""

from __future__ import annotations

import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from treadle.errors import ArtifactError, TargetError
from treadle.frozen import frozen
from treadle.ir.device import DeviceKernel
from treadle.objects.code_object import kernel_metadata
from treadle.targets import Target, families
from treadle.targets.gpus import CHIPS


@frozen
class Resources:
    """PTX has no registers until it is assembled. Without `ptxas`, what needs them is None."""

    #: Of one thread, in 32-bit registers.
    registers: int | None
    spills: int | None
    private_bytes: int
    #: Of one workgroup.
    shared_bytes: int
    #: The waves that registers and shared memory leave room for, as a share of the most.
    occupancy: float | None


def resources_of(kernel: DeviceKernel, target: Target) -> Resources:
    try:
        registers, spills, private, shared = _READERS[target.family](kernel, target)
    except (LookupError, ValueError) as error:
        raise ArtifactError(
            f"the code of the kernel {kernel.name} cannot be read ({error}). Compile it again."
        ) from error
    waves = -(-kernel.workgroup // target.wave_size)
    occupancy = None if registers is None else _occupancy(target, waves, registers, shared)
    return Resources(registers, spills, private, shared, occupancy)


def find_ptxas() -> str | None:
    """On the PATH, or where `pip install nvidia-cuda-nvcc` puts it."""
    packaged = sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/ptxas"))
    return shutil.which("ptxas") or next(map(str, packaged), None)


def _of_code_object(kernel: DeviceKernel, _: Target) -> tuple[int | None, int | None, int, int]:
    found = kernel_metadata(kernel.code)
    return (
        found[".vgpr_count"],
        found[".vgpr_spill_count"] + found[".sgpr_spill_count"],
        found[".private_segment_fixed_size"],
        found[".group_segment_fixed_size"],
    )


def _of_ptx(kernel: DeviceKernel, target: Target) -> tuple[int | None, int | None, int, int]:
    def total(pattern: str, text: str) -> int:
        return sum(map(int, re.findall(pattern, text)))

    ptx = kernel.code.decode()
    private, shared = (total(rf"\.{s} \.align.*\[(\d+)\];", ptx) for s in ("local", "shared"))
    if not (ptxas := find_ptxas()):
        return None, None, private, shared + kernel.dynamic_shared
    with tempfile.TemporaryDirectory(prefix="treadle-ptx-") as folder:
        Path(folder, "in.ptx").write_text(ptx)
        command = [ptxas, "-v", f"-arch={target.cpu}", "in.ptx", "-o", "out"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    report = done.stdout + done.stderr
    if done.returncode:
        raise TargetError(
            f"{ptxas} refused the kernel {kernel.name}: {report.strip()}",
            "It must come from CUDA 11.8 or later. Update it, or take it off the PATH.",
        )
    return (
        total(r"Used (\d+) registers", report),
        total(r"(\d+) bytes spill stores", report) // 4,
        total(r"(\d+) bytes stack frame", report),
        total(r"(\d+) bytes smem", report) + kernel.dynamic_shared,
    )


_READERS = {families.AMD: _of_code_object, families.NVIDIA: _of_ptx}


def _occupancy(target: Target, waves: int, registers: int, shared_bytes: int) -> float:
    """`waves` is of one workgroup. A processor holds only whole workgroups."""
    unit = CHIPS[target.cpu].processor
    # A wave of twice the chip's own size takes two registers for each.
    registers *= target.wave_size // CHIPS[target.cpu].gpu.wave_size
    granted = max(registers + -registers % unit.granule, unit.granule)
    workgroups = unit.simds * min(unit.waves, unit.registers // granted) // waves
    if shared_bytes:
        workgroups = min(workgroups, (unit.shared_kib << 10) // shared_bytes)
    return workgroups * waves / (unit.simds * unit.waves)
