"""Opens an artifact, and refuses one that is damaged, foreign or of another version."""

from __future__ import annotations

import io
import json
import mmap
import os
import stat
import struct
import zipfile
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from zlib_ng import zlib_ng

from treadle.artifact.files import StrPath, saving
from treadle.artifact.from_json import reader
from treadle.artifact.manifest import (
    FORMAT,
    FORMAT_VERSION,
    MANIFEST,
    OLDEST_FORMAT_VERSION,
    WEIGHTS,
    Kernel,
    Manifest,
)
from treadle.errors import ArtifactError
from treadle.ir import abi
from treadle.ir.device import DeviceKernel
from treadle.ir.dtypes import Array
from treadle.system.snapshots import Snapshot, crc32_of

#: A member's local header: its signature, and the lengths of its name and its extra field.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_SIGNATURE = b"PK\x03\x04"
#: A library of named functions holds its artifact, after this mark and its length in 8 bytes.
_ELF, _MARK = b"\x7fELF", b"\0treadle embedded artifact\0"
_COPY_BYTES = 8 << 20
#: What `zipfile` and `json` raise for bytes that are not as they should be.
_MALFORMED = (
    zipfile.BadZipFile,
    struct.error,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    OverflowError,
    RuntimeError,
    TypeError,
    ValueError,
)


class Artifact:
    """A checked copy of an artifact, which does not depend on what becomes of its file."""

    def __init__(self, source: BinaryIO | Snapshot[int] | memoryview, name: str) -> None:
        """A file may be closed afterwards. `name` is what messages call the artifact.

        A memoryview is what this process has just written. It is neither copied nor summed again.
        """
        self.name = name
        if not isinstance(source, Snapshot | memoryview):
            source = self._read_file(source)
        self._snapshot = source if isinstance(source, Snapshot) else None
        self._data = source.data if isinstance(source, Snapshot) else source
        try:
            with zipfile.ZipFile(_Reader(self._data)) as archive:
                self.manifest = self._read_manifest(archive)
                #: The model's object files, and the native runtime's.
                self.code = tuple(_read(archive, name) for name in self.manifest.code)
                self.support = tuple(_read(archive, name) for name in self.manifest.support)
                self.kernels = tuple(_read_kernel(archive, each) for each in self.manifest.kernels)
                self.llvm_ir = tuple(_read(archive, x).decode() for x in self.manifest.llvm_ir)
                self.attachments = {x: _read(archive, x) for x in self.manifest.attachments}
                self.weights = self._checked_weights(archive.getinfo(WEIGHTS))
        except _MALFORMED as error:
            raise ArtifactError(
                f"{name} is truncated or damaged ({error}). Copy or compile it again."
            ) from error

    @staticmethod
    def open(path: StrPath) -> Artifact:
        name = os.fspath(path)
        try:
            if not stat.S_ISREG(os.stat(name).st_mode):
                raise ArtifactError(f"cannot read {name}: it is not a file. Name a .trd file.")
            with open(name, "rb") as file:
                if file.read(len(_ELF)) == _ELF and (contents := _embedded_in(file, name)):
                    return Artifact.from_bytes(contents, name)
                return Artifact(file, name)
        except OSError as error:
            raise ArtifactError(f"cannot read {name}: {error.strerror}.") from error

    @staticmethod
    def from_bytes(contents: bytes | memoryview, name: str) -> Artifact:
        try:
            return Artifact(Snapshot.of_bytes(contents, zlib_ng.crc32), name)
        except OSError as error:
            raise ArtifactError(f"cannot hold {name}: {error.strerror}.") from error

    def contents(self) -> memoryview:
        """The bytes of the file."""
        return self._data[:]

    def save(self, path: StrPath) -> None:
        with saving(path) as file, self.contents() as contents:
            for start in range(0, len(contents), _COPY_BYTES):
                file.write(contents[start : start + _COPY_BYTES])

    def _read_file(self, file: BinaryIO) -> Snapshot[int]:
        """A file of another kind may be huge, so it is refused before it is read."""
        file.seek(0)
        head = file.read(_LOCAL_HEADER.size + len(WEIGHTS))
        if not head.startswith(_SIGNATURE):
            raise self._foreign()
        if not head.endswith(WEIGHTS.encode()):
            with suppress(*_MALFORMED), zipfile.ZipFile(file) as archive:
                if {MANIFEST, WEIGHTS}.isdisjoint(archive.namelist()):
                    raise self._foreign()
        return Snapshot.of_file(file, zlib_ng.crc32, has_checksums=True)

    def _read_manifest(self, archive: zipfile.ZipFile) -> Manifest:
        data = json.loads(_read(archive, MANIFEST))
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise self._foreign()
        for what, oldest, newest in (
            ("format", OLDEST_FORMAT_VERSION, FORMAT_VERSION),
            ("ABI", abi.OLDEST_VERSION, abi.VERSION),
        ):
            version = data[f"{what.lower()}_version"]
            if not oldest <= version <= newest:
                remedy = "Upgrade Treadle, or compile" if version > newest else "Compile"
                raise ArtifactError(
                    f"{self.name} has {what} version {version}, but this Treadle reads version "
                    f"{newest}. {remedy} the model again."
                )
        manifest: Manifest = reader(Manifest)(data)
        return manifest

    def _checked_weights(self, member: zipfile.ZipInfo) -> Array:
        data = self._data
        signature, *lengths = _LOCAL_HEADER.unpack_from(data, member.header_offset)
        start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        size = self.manifest.weight_bytes
        if signature != _SIGNATURE or start % abi.ALIGNMENT or member.compress_size != size:
            raise ValueError("its weights have been moved or compressed")
        if self._snapshot and crc32_of(self._snapshot, start, start + size) != member.CRC:
            raise ValueError("its weights do not match their checksum")
        return np.frombuffer(data, np.uint8, size, start)

    def _foreign(self) -> ArtifactError:
        return ArtifactError(
            f"{self.name} is not a Treadle artifact. "
            "Make one from a model with `treadle compile` or `Module.save`."
        )


def is_artifact(path: str) -> bool:
    """By its name too, so that a missing or damaged artifact is reported as one."""
    if path.lower().endswith(".trd"):
        return True
    # Looking into a pipe would use up its bytes.
    if not os.path.isfile(path):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return MANIFEST in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


class _Reader(io.RawIOBase):
    """Memory as a file. `io.BytesIO` would copy it."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._data))[whence]
        if position < 0:
            raise OSError("a member starts before the file does")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        part = self._data[self._position :][: size if size >= 0 else None]
        self._position += len(part)
        return bytes(part)


def _read_kernel(archive: zipfile.ZipFile, kernel: Kernel) -> DeviceKernel:
    code, llvm_ir = _read(archive, kernel.code), _read(archive, kernel.llvm_ir).decode()
    return DeviceKernel(kernel.name, kernel.workgroup, kernel.parameters, code, llvm_ir)


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    """A member's contents, which `zipfile` compares with their checksum."""
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{name} has been compressed")
    return archive.read(name)


def embedded(artifact: Artifact) -> bytes:
    """What a library must hold for `Artifact.open` to take it."""
    with artifact.contents() as contents:
        return _MARK + len(contents).to_bytes(8, "little") + contents


def _embedded_in(file: BinaryIO, name: str) -> bytes | None:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if (mark := data.find(_MARK)) < 0:
            return None
        start = mark + len(_MARK) + 8
        end = start + int.from_bytes(data[start - 8 : start], "little")
        if data.find(_MARK, min(end, len(data))) >= 0:
            raise ArtifactError(f"{name} holds several modules. Link each object file by itself.")
        return data[start:end]
