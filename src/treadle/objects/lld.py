"""Finds and runs LLVM's linker, and the other tools that make objects."""

from __future__ import annotations

import importlib.util
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from treadle.errors import TargetError
from treadle.targets.installed import rocm_folders


class ToolFailure(Exception):
    """Holds what the tool said. Its caller knows the remedy."""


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


def run_tool(command: Sequence[str], folder: Path | None = None) -> None:
    try:
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise ToolFailure(error) from None
    if done.returncode:
        raise ToolFailure(done.stderr.decode(errors="replace").strip() or "it did not say why")


def output_of(command: Sequence[str], files: Mapping[str, bytes]) -> bytes:
    """What a tool makes in a folder that holds only these files."""
    try:
        with tempfile.TemporaryDirectory(prefix="treadle-tool-") as folder:
            for name, contents in files.items():
                Path(folder, name).write_bytes(contents)
            run_tool([*command, "-o", "out"], Path(folder))
            return Path(folder, "out").read_bytes()
    except OSError as error:
        raise ToolFailure(error) from None


def link_shared(linker: Sequence[str], *objects: bytes) -> bytes:
    """Objects as a shared object, which is what a code object for an AMD GPU is."""
    files = {f"{number}.o": code for number, code in enumerate(objects)}
    try:
        return output_of([*linker, "-shared", "--no-undefined", "--threads=1", *files], files)
    except ToolFailure as cause:
        raise TargetError(
            f"{linker[0]} could not link a kernel: {cause}",
            "If that linker is old or broken, install another with `pip install ziglang`.",
        ) from None
