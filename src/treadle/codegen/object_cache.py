"""Compiled functions on disk, by the hash of all that LLVM was given. Models share them.

Losing one costs milliseconds, so none is synced and no failure is an error. A checksum refuses one
that was damaged or is half-written.
"""

from __future__ import annotations

import os
import zlib
from contextlib import suppress
from typing import NamedTuple

#: A key's first two digits name its subfolder. Each has an equal share of the limit, so adding an
#: object never lists more than a small part of the cache.
_SUBFOLDERS = 256
_CHECKSUM_BYTES = 4


class ObjectCache(NamedTuple):
    #: It is made if it is missing, but its parent is not.
    folder: str
    limit_bytes: int

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        with suppress(OSError), open(path, "rb") as file:
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(key, code):
                with suppress(OSError):
                    os.utime(path)  # marks it as recently used
                return code
        return None

    def put(self, key: str, code: bytes) -> None:
        """Writers that race write the same bytes."""
        path, entry = self._path(key), _checksum(key, code) + code
        subfolder, room = os.path.dirname(path), self.limit_bytes // _SUBFOLDERS - len(entry)
        if room < 0:
            return
        with suppress(OSError):
            for folder in (self.folder, subfolder):
                with suppress(FileExistsError):
                    os.mkdir(folder, 0o700)
            _evict(subfolder, room)
            with open(path, "wb") as file:
                file.write(entry)

    def _path(self, key: str) -> str:
        return os.path.join(self.folder, key[:2], f"{key}.object")


def _checksum(key: str, code: bytes) -> bytes:
    return zlib.crc32(code, zlib.crc32(key.encode())).to_bytes(_CHECKSUM_BYTES)


def _evict(folder: str, room: int) -> None:
    """Removes the least recently used objects until the rest fit."""
    entries = [each for each in os.scandir(folder) if each.name.endswith(".object")]
    for entry in sorted(entries, key=lambda each: -each.stat().st_mtime_ns):
        room -= entry.stat().st_size
        if room < 0:
            os.unlink(entry)
