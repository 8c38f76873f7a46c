"""Links object files."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from treadle.artifact.files import StrPath, publish, writable
from treadle.errors import InputError, TargetError
from treadle.export.linking import choose_linker
from treadle.objects.elf import ObjectFile
from treadle.objects.writer import Member
from treadle.targets import host_target


def create_shared(output: StrPath, objects: Sequence[StrPath], cc: str | None = None) -> None:
    """Makes a shared library for this machine, with `ld.lld` or a C compiler."""
    if not (linker := choose_linker(host_target(), cc)):
        raise TargetError("there is no ld.lld or cc on the PATH. Install one: pip install ziglang.")
    try:
        members, place = [_member(Path(each).read_bytes()) for each in objects], writable(output)
        with tempfile.TemporaryDirectory(prefix=".treadle-", dir=place.parent) as folder:
            linker.link(members, host_target(), draft := Path(folder, place.name))
            publish({draft: place})
    except OSError as error:
        raise InputError(f"cannot link {os.fspath(output)}: {error}. Check the paths.") from None


def _member(code: bytes) -> Member:
    symbols = ObjectFile(code).symbols()
    return Member((code,), tuple(each.name for each in symbols if each.is_global and each.section))
