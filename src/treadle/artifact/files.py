"""Writes a file so that it appears whole or not at all, even if the power fails."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from treadle.errors import ArtifactError
from treadle.system.calls import start_sync, sync

StrPath: TypeAlias = "str | os.PathLike[str]"

#: Matches the name of a file that is being written.
DRAFT_PATTERN = r"\.treadle-[0-9a-f]{16}\.tmp"
_SENT_AT_ONCE = 16 << 20


def publish(places: Mapping[Path, Path]) -> None:
    """Gives finished drafts their names, in order. Every save goes through here.

    All are on the disk before the first is renamed, and each name is before the next is given.
    """
    for draft in places:
        sync(draft)
    for draft, place in places.items():
        os.replace(draft, place)
        with suppress(PermissionError):  # a folder that may be written, and not read
            sync(place.parent)


def make_folder(path: Path, mode: int = 0o777) -> None:
    """With any missing parents. A synced file is lost all the same if its folder is."""
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(mode, parents=True, exist_ok=True)
    for folder in missing:
        with suppress(PermissionError):
            sync(folder.parent)


class _Draft(io.BufferedRandom):
    """Goes to the disk as it grows, so that little is left to wait for at its end."""

    _unsent = 0

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        self._unsent += count
        if self._unsent >= _SENT_AT_ONCE:
            self._unsent = 0
            start_sync(self.fileno())
        return count


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A new file, open to write and read, which takes its name if the block succeeds."""
    draft = path.parent / f".treadle-{os.urandom(8).hex()}.tmp"
    try:
        with _Draft(io.FileIO(draft, "x+")) as file:
            yield file
        publish({draft: path})
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


def writable(path: StrPath) -> Path:
    """Where a draft goes. A rename would replace a link or a device, not write through it."""
    real = Path(os.path.realpath(path))
    if real.exists() and not real.is_file():
        what = "a folder" if real.is_dir() else "not a regular file"
        raise ArtifactError(f"cannot write {path}: it is {what}. Name a file instead.")
    return real


@contextmanager
def saving(path: StrPath) -> Iterator[BinaryIO]:
    """`atomic_file` for a path that a user chose."""
    try:
        with atomic_file(writable(path)) as file:
            yield file
    except OSError as error:
        raise ArtifactError(
            f"cannot write {path}: {error.strerror or error}. "
            "Choose a folder that exists, can be written and has room."
        ) from error
