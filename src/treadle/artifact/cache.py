"""The compile cache: a folder of artifacts, each named by the hash of all that made it.

It has no lock. An entry appears atomically, equal keys give equal bytes, and an open artifact
outlasts its file, so the worst that a race can do is compile a model twice.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import llvmlite
import platformdirs
from blake3 import blake3

from treadle.artifact.files import DRAFT_PATTERN, atomic_file, make_folder
from treadle.artifact.image import Image
from treadle.artifact.reader import Artifact
from treadle.errors import ArtifactError, InputError
from treadle.frozen import frozen
from treadle.targets import Target

_DEFAULT_LIMIT_BYTES = 8 << 30
_ENTRY_PATTERN = r"[0-9a-f]{64}\.trd"
#: This part of the limit is for single functions, which models share.
_OBJECTS, _OBJECTS_SHARE = "objects", 64
#: A draft that has not grown for this long belongs to a process that was killed.
_ABANDONED_SECONDS = 3600
_NAME = "the compiled model"


@frozen
class CacheInfo:
    folder: Path
    entries: int
    size_bytes: int
    limit_bytes: int


def folder() -> Path:
    chosen = os.environ.get("TREADLE_CACHE_DIR")
    return Path(os.path.expanduser(chosen)) if chosen else platformdirs.user_cache_path("treadle")


def limit_bytes() -> int:
    text = os.environ.get("TREADLE_CACHE_BYTES") or str(_DEFAULT_LIMIT_BYTES)
    if not text.isdecimal():
        raise InputError(f"TREADLE_CACHE_BYTES is {text!r}. Set it to a whole number of bytes.")
    return int(text)


def room_for_objects() -> tuple[str, int]:
    """Their folder, and the most bytes that they may take."""
    return os.path.abspath(folder() / _OBJECTS), limit_bytes() // _OBJECTS_SHARE


def key(fingerprint: str, options: Mapping[str, object], target: Target) -> str:
    """`options` is JSON data: all else that the artifact depends on."""
    machine = {**vars(target), "features": sorted(target.features)}
    parts = [fingerprint, dict(options), machine, compiler_fingerprint()]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=vars).encode()).hexdigest()


def get(key: str) -> Artifact | None:
    path = folder() / f"{key}.trd"
    with suppress(OSError, ArtifactError), open(path, "rb") as cached:
        artifact = Artifact(cached, _NAME)
        with suppress(OSError):
            os.utime(path)  # marks it as recently used
        return artifact
    return None


def get_or_build(key: str, build: Callable[[Image], None], rebuild: bool = False) -> Artifact:
    """The cached artifact, or else the one that `build` writes to an empty file.

    If the cache cannot be written, or its disk fills up, the artifact is only in memory.
    """
    path, limit = folder() / f"{key}.trd", limit_bytes()
    if not rebuild and (artifact := get(key)):
        return artifact
    built = None
    with suppress(OSError):
        # Entries are code that this user will run, so nobody else may add any.
        make_folder(path.parent, 0o700)
        with atomic_file(path) as file, Image(file.fileno()) as image:
            built = _build_in(image, build)
            image.finish_copy()
        _evict(limit - limit // _OBJECTS_SHARE)
    return built or build_uncached(build)


def info() -> CacheInfo:
    entries = _files(_ENTRY_PATTERN)
    size = sum(status.st_size for status in entries.values())
    return CacheInfo(folder(), len(entries), size, limit_bytes())


def clear() -> CacheInfo:
    """Removes every entry, and says what there was. Other files in the folder stay."""
    before = info()
    _evict(0)
    for path in (before.folder / _OBJECTS).glob("??/*.object"):
        with suppress(OSError):
            path.unlink()
    if info().entries and not os.access(before.folder, os.W_OK):
        raise ArtifactError(f"cannot clear the cache: {before.folder} cannot be written.")
    return before


def build_uncached(build: Callable[[Image], None]) -> Artifact:
    with Image() as image:
        return _build_in(image, build)


def _build_in(image: Image, build: Callable[[Image], None]) -> Artifact:
    try:
        build(image)
    except OSError as error:
        raise ArtifactError(f"cannot make {_NAME}: {error}.") from error
    return Artifact(image.contents(), _NAME)


def _evict(limit: int) -> None:
    """Removes the least recently used entries until the rest fit, and abandoned drafts."""
    doomed, kept = [], 0
    files = _files(f"{_ENTRY_PATTERN}|{DRAFT_PATTERN}")
    for path, status in sorted(files.items(), key=lambda each: -each[1].st_mtime_ns):
        if not path.endswith(".trd"):
            doomed += [path] * (status.st_mtime < time.time() - _ABANDONED_SECONDS)
        elif kept + status.st_size < limit:
            kept += status.st_size
        else:
            doomed.append(path)
    for path in doomed:
        with suppress(OSError):
            os.unlink(path)


def _files(pattern: str) -> dict[str, os.stat_result]:
    """There may be thousands, and each compile lists them."""
    found, matches = {}, re.compile(pattern).fullmatch
    with suppress(OSError), os.scandir(folder()) as entries:
        for entry in entries:
            try:
                if matches(entry.name):
                    found[entry.path] = entry.stat()
            except OSError:  # Another process may have just removed it.
                continue
    return found


@functools.cache
def compiler_fingerprint() -> str:
    """Changes with Treadle's source and with LLVM's version."""
    package, digest = str(Path(__file__).parent.parent), blake3(llvmlite.__version__.encode())
    for parent, folders, names in os.walk(package):
        folders[:] = sorted(each for each in folders if each != "__pycache__")
        for name in sorted(each for each in names if each.endswith(".py")):
            with open(f"{parent}/{name}", "rb", buffering=0) as file:
                source = file.readall()
            digest.update(f"\0{parent[len(package) :]}/{name}\0{len(source)}\0".encode() + source)
    return digest.hexdigest()
