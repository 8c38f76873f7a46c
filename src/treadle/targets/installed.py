"""Which GPUs this machine has, and where their drivers are.

Only a driver knows what its settings hide or rename, and under WSL2 only it knows anything. But a
process that has started one cannot use the GPU after a fork. So a child process asks.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from treadle.system import machine
from treadle.targets.gpus import CHIPS, chips_of

#: The second is WSL2's, which a container's loader may not know.
CUDA_LIBRARIES = "libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1"
_HIP_LIBRARIES = tuple(f"libamdhip64.so{version}" for version in ("", ".7", ".6", ".5"))
#: For a driver whose GPU hangs.
_PATIENCE_SECONDS = 60


def chip(vendor: str) -> str:
    """The best of the visible chips that Treadle knows. With no GPU at all, a common one."""
    if found := {"amd": amd_chips, "nvidia": nvidia_chips}[vendor]():
        return (cards_first(found) or found)[0]
    return _common_chip(vendor)


def usable_chips(vendor: str) -> list[str]:
    """Those that the driver offers, and that Treadle can compile for."""
    return cards_first(_ask_driver(vendor))


def cards_first(names: Sequence[str]) -> list[str]:
    """Those that Treadle knows, with a processor's own GPU after any card."""
    return sorted(filter(CHIPS.__contains__, names), key=lambda name: CHIPS[name].is_integrated)


def amd_chips(root: Path = machine.ROOT) -> list[str]:
    """The visible ones. Compiling needs no ROCm, so without it the kernel's list serves."""
    return _ask_driver("amd") or _amd_chips_in_kernel(root)


def nvidia_chips() -> list[str]:
    """For the first device."""
    return _ask_driver("nvidia")


def rocm_folders() -> list[Path]:
    """Where ROCm may be: the user's choice, the one that pip installs, and the system's."""
    chosen = os.environ.get("ROCM_PATH")
    return [Path(chosen)] if chosen else [*_package_folders("_rocm_sdk_core"), Path("/opt/rocm")]


def driver_libraries(vendor: str) -> list[str]:
    """What to give `dlopen`, the likeliest first."""
    return {"amd": _hip_libraries(), "nvidia": list(CUDA_LIBRARIES)}[vendor]


def usual_libraries(vendor: str) -> list[str]:
    """As `driver_libraries`, for a program that runs on another machine."""
    hip = [*_HIP_LIBRARIES, f"/opt/rocm/lib/{_HIP_LIBRARIES[0]}"]
    return {"amd": hip, "nvidia": list(CUDA_LIBRARIES)}[vendor]


def _hip_libraries() -> list[str]:
    def inside(folders: Sequence[Path]) -> list[str]:
        return [str(folder / "lib" / name) for folder in folders for name in _HIP_LIBRARIES]

    # PyTorch's wheels for ROCm have a copy of their own.
    return [*inside(rocm_folders()), *_HIP_LIBRARIES, *inside(_package_folders("torch"))]


def _package_folders(name: str) -> list[Path]:
    """Without importing it."""
    with suppress(ValueError):  # A module that was put into `sys.modules` may have no spec.
        if spec := importlib.util.find_spec(name):
            return list(map(Path, spec.submodule_search_locations or ()))
    return []


@functools.cache
def _common_chip(vendor: str) -> str:
    import logging  # It is slow to import, and seldom needed.

    maker, default, other = {
        "amd": ("AMD", "gfx906", "gfx1100"),
        "nvidia": ("NVIDIA", "sm_80", "sm_90"),
    }[vendor]
    logging.getLogger("treadle").warning(
        f"No {maker} GPU was found, so the target is {default}. "
        f"For another chip, give its name as the target, such as {other}."
    )
    return default


def _ask_driver(vendor: str) -> list[str]:
    arguments = vendor, *driver_libraries(vendor)
    return list(map(_as_known, _run_probe(arguments, frozenset(os.environ.items()))))


def _as_known(name: str) -> str:
    """PTX also runs on later chips, which count as the last one known."""
    if not name.startswith("sm_"):
        return name
    own, known = int(name[3:]), [int(x[3:]) for x in chips_of("nvidia")]
    return f"sm_{max((each for each in known if each <= own), default=own)}"


@functools.lru_cache(8)
def _run_probe(arguments: tuple[str, ...], environment: frozenset[tuple[str, str]]) -> list[str]:
    """A driver that is missing, crashes or hangs has no chips."""
    import subprocess

    from treadle.system import probe

    command = [sys.executable, "-S", "-P", probe.__file__, *arguments]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=dict(environment),
            timeout=_PATIENCE_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return []
    return [name.decode() for name in re.findall(rb"^chip (\w+)$", done.stdout, re.M)]


class _Node(NamedTuple):
    chip: str
    uuid: str


def _amd_chips_in_kernel(root: Path) -> list[str]:
    """With ROCm's settings applied. HIP's numbers count the devices that ROCr left visible."""
    settings, nodes = os.environ, []
    for number, fields in machine.amd_nodes(root).items():
        # Two decimal digits for each of the minor version and the stepping. A CPU has 0.
        if own := re.fullmatch(r"(\d+)(\d\d)(\d\d)", fields.get("gfx_target_version", "")):
            name = "HSA_OVERRIDE_GFX_VERSION"
            override = settings.get(f"{name}_{number}", settings.get(name, ""))
            version = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", override) or own
            name = "gfx{}{:x}{:x}".format(*map(int, version.groups()))
            nodes.append(_Node(name, f"gpu-{int(fields.get('unique_id', 0)):016x}"))
    nodes = _visible(nodes, settings.get("ROCR_VISIBLE_DEVICES"))
    for_hip = settings.get("HIP_VISIBLE_DEVICES", settings.get("CUDA_VISIBLE_DEVICES"))
    return [node.chip for node in _visible(nodes, for_hip)]


def _visible(nodes: list[_Node], setting: str | None) -> list[_Node]:
    """A setting lists numbers or UUIDs, and ends at the first that names no device."""
    if setting is None:
        return nodes
    chosen = []
    for word in map(str.strip, setting.lower().split(",")):
        named = [
            number
            for number, node in enumerate(nodes)
            if word == str(number) or (word.startswith("gpu-") and node.uuid.startswith(word))
        ]
        if len(named) != 1:
            break
        chosen += named
    return [nodes[number] for number in dict.fromkeys(chosen)]
