"""Links objects into a shared library, with `ld.lld` or with a C compiler."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from treadle.errors import TargetError
from treadle.frozen import frozen
from treadle.objects.lld import ToolFailure, find_linker, run_tool
from treadle.objects.writer import Member, data_object, write_archive
from treadle.targets import Target, host
from treadle.targets.processors import architecture_of

#: The library stays mapped, so that closing it cannot pull the code from under a live model.
_STAY_MAPPED = ("-z", "nodelete")
_NEEDED = ("libc.so.6", "libpthread.so.0")
#: More of the system's, each by name and version.
Libraries: TypeAlias = Sequence[tuple[str, int]]


@frozen
class Linker:
    command: tuple[str, ...]
    #: It is a C compiler, which brings the target's own C library.
    is_driver: bool

    def link(
        self, members: Sequence[Member], target: Target, output: Path, libraries: Libraries = ()
    ) -> None:
        """`output` is in a folder of its own, which also takes the linker's other files."""
        folder = output.parent
        if self.is_driver:
            with open(folder / "objects.a", "wb") as file:
                write_archive(file, members)
            # From the caller's folder, to which the driver's own options may refer.
            self._run(driver_command(self.command, folder / "objects.a", output, libraries))
            if not output.is_file():
                raise TargetError(f"{self.command[0]} wrote no library. Name a C compiler.")
            return
        # Empty libraries of the right names make the result ask for the real ones.
        nothing = data_object("nothing", b"", architecture_of(target).toolchain)
        objects = [f"{n}.o" for n in range(len(members))]
        for name, member in zip(("nothing.o", *objects), (nothing, *members), strict=True):
            with open(folder / name, "wb") as file:
                member.write(file)
        shared = [*self.command, "-shared"]
        needed = [*_NEEDED, *(f"lib{name}.so.{version}" for name, version in libraries)]
        for name in needed:
            self._run([*shared, "nothing.o", "-soname", name, "-o", name], folder)
        options = ["--eh-frame-hdr", "--build-id", "-z", "now", *_STAY_MAPPED]
        naming = [f"-soname={output.name}", "-o", f"./{output.name}"]
        self._run([*shared, *options, *objects, *needed, *naming], folder)

    def combine(self, members: Sequence[Member], output: Path) -> None:
        """Makes one object file of them, as `link` does a library."""
        objects = [output.with_name(f"{n}.part") for n in range(len(members))]
        for path, member in zip(objects, members, strict=True):
            with open(path, "wb") as file:
                member.write(file)
        options = ["-r", "-nostdlib"] if self.is_driver else ["-r"]
        self._run([*self.command, *options, *map(str, objects), "-o", str(output)])

    def _run(self, command: Sequence[str], folder: Path | None = None) -> None:
        try:
            run_tool(command, folder)
        except ToolFailure as cause:
            raise TargetError(
                f"{self.command[0]} could not link the library: {str(cause)[:2000]}",
                "Name a C compiler for the target as the cross-compiler, or export a .a.",
            ) from None


def choose_linker(target: Target, cross_compiler: str | None) -> Linker | None:
    """The named compiler, or else `ld.lld` if it serves, or else the target's usual compiler."""
    if cross_compiler is not None:
        return Linker(_named(cross_compiler), is_driver=True)
    if architecture_of(target).toolchain.lld_can_link:
        with suppress(TargetError):
            program, *arguments = find_linker()
            return Linker((os.path.abspath(program), *arguments), is_driver=False)
    driver = usual_driver(target)
    return Linker((driver,), is_driver=True) if shutil.which(driver) else None


def usual_driver(target: Target) -> str:
    family = architecture_of(target)
    return "cc" if family is host.architecture() else family.toolchain.driver


def driver_command(
    driver: Sequence[str], archive: Path, output: Path, libraries: Libraries = ()
) -> list[str]:
    """Makes the shared library of an archive."""
    return [
        *(*driver, "-shared", "-o", str(output), f"-Wl,-soname,{output.name}"),
        ",".join(["-Wl", *_STAY_MAPPED]),
        *("-Wl,--whole-archive", str(archive), "-Wl,--no-whole-archive", "-pthread"),
        *(f"-l{name}" for name, _ in libraries),
    ]


def program_flags(target: Target) -> list[str]:
    """What a program must be linked with, after the library."""
    if target.family.has_own_memory:
        return ["-ldl", "-pthread"]
    return [*(architecture_of(target).toolchain.blas_flags if target.blas else ()), "-pthread"]


def _named(compiler: str) -> tuple[str, ...]:
    words: list[str] = []
    with suppress(ValueError):  # an unclosed quote
        words = [compiler] if shutil.which(compiler) else shlex.split(compiler)
    if not words or not shutil.which(words[0]):
        raise TargetError(
            f"the cross-compiler {compiler!r} is not a program on the PATH. Install it, give its "
            "full path, or leave it out."
        )
    return tuple(words)
