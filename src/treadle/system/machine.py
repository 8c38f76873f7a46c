"""What the operating system says of this machine. `root` is where /proc and /sys are."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def processor() -> str | None:
    """The name of its architecture, or None on a system that this folder is not written for."""
    return os.uname().machine if sys.platform == "linux" else None


def usable_cores() -> int:
    """Those that this process may be scheduled on."""
    return len(os.sched_getaffinity(0))


def data_caches(root: Path = ROOT) -> dict[int, int]:
    """The bytes in each level of the first processor's data cache, where the system says."""
    sizes = {}
    for cache in root.glob("sys/devices/system/cpu/cpu0/cache/index*"):
        level, kib = _read(cache / "level"), _read(cache / "size").removesuffix("K")
        if _read(cache / "type") != "Instruction" and level.isdigit() and kib.isdigit():
            sizes[int(level)] = int(kib) << 10
    return {level: size for level, size in sizes.items() if size}


def cpu_quota(root: Path = ROOT) -> float:
    """The processors' worth of time that the tightest control group allows, or infinity."""
    quota = math.inf
    for group in _control_groups(root):
        limit = _read(group / "cpu.max").split() or [
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        ]
        # No limit is "max" in version 2, and -1 in version 1.
        if len(limit) == 2 and all(map(str.isdigit, limit)):
            quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's CPU control groups, and of the groups that contain them."""
    groups = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.split(" ")[0], filesystem.split(" ")[-1].split(",")
        if kind in groups and (kind == "cgroup2" or "cpu" in options):
            # A container sees only a subtree, which is mounted as if it were the whole.
            subtree, mount_point = mount.split()[3:5]
            group = groups[kind]
            inner = group.relative_to(subtree) if group.is_relative_to(subtree) else PurePosixPath()
            for folder in (inner, *inner.parents):
                yield root / mount_point.lstrip("/") / folder


def cpu_flags() -> list[str]:
    try:
        # Line by line, since the kernel takes long to describe every core of a large machine.
        with open("/proc/cpuinfo", errors="replace") as lines:
            for line in lines:
                if line.startswith(("flags", "Features")):
                    return line.partition(":")[2].split()
    except OSError:
        pass
    return []


def amd_nodes(root: Path = ROOT) -> dict[str, dict[str, str]]:
    """The properties of each processor that AMD's kernel driver knows, by its number, in order."""
    folders = root.glob("sys/class/kfd/kfd/topology/nodes/*")
    return {
        folder.name: dict(re.findall(r"^(\w+) (\d+)$", _read(folder / "properties"), re.M))
        for folder in sorted(folders, key=lambda folder: folder.name.zfill(4))
    }


def gpu_facts(root: Path = ROOT) -> dict[str, str]:
    """The versions of the kernel's GPU drivers, and NVIDIA's models. Nothing names one card."""
    texts = map(_read, sorted(root.glob("proc/driver/nvidia/gpus/*/information")))
    facts = {
        "NVIDIA GPUs": ", ".join(re.findall(r"^Model:\s*(.+)$", "\n".join(texts), re.M)),
        "NVIDIA driver": _read(root / "sys/module/nvidia/version"),
        "AMD driver": _read(root / "sys/module/amdgpu/version"),
    }
    return {name: value for name, value in facts.items() if value}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
