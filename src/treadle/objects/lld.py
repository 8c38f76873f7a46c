"""Finds and runs LLVM's linker."""

from __future__ import annotations

import importlib.util
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from treadle.errors import TargetError
from treadle.targets.installed import rocm_folders

__all__ = ["find_linker", "find_llvm_tool", "link_shared"]


def find_llvm_tool(name: str) -> tuple[str, ...] | None:
    """The command of ziglang's `ld.lld` or `clang`, or of one on the PATH or in ROCm."""
    spec = importlib.util.find_spec("ziglang")
    if spec and spec.origin and (zig := shutil.which("zig", path=Path(spec.origin).parent)):
        return zig, name
    in_rocm = [rocm / each for rocm in rocm_folders() for each in ("llvm/bin", "lib/llvm/bin")]
    for folder in (None, *in_rocm):
        if tool := shutil.which(name, path=folder):
            return (tool,)
    return None


def find_linker() -> tuple[str, ...]:
    if linker := find_llvm_tool("ld.lld"):
        return linker
    raise TargetError(
        "code for an AMD GPU must be linked, but there is no ld.lld on the PATH or in ROCm. "
        "Install one with `pip install ziglang`."
    )


def link_shared(linker: Sequence[str], *objects: bytes) -> bytes:
    """Objects as a shared object, which is what a code object for an AMD GPU is."""
    try:
        with tempfile.TemporaryDirectory(prefix="treadle-link-") as folder:
            names = [f"{number}.o" for number in range(len(objects))]
            for name, code in zip(names, objects, strict=True):
                Path(folder, name).write_bytes(code)
            command = [*linker, "-shared", "--no-undefined", "--threads=1", *names, "-o", "out"]
            done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
            if done.returncode == 0:
                return Path(folder, "out").read_bytes()
        cause = done.stderr.decode(errors="replace").strip()
    except OSError as error:
        cause = str(error)
    raise TargetError(
        f"{linker[0]} could not link a kernel: {cause}\n"
        "  If that linker is old or broken, install another with `pip install ziglang`."
    )
