"""A library's folder: the results of jobs, which later builds reuse, and the finished files."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.artifact.cache import compiler_fingerprint
from treadle.artifact.files import atomic_file, make_folder, publish
from treadle.errors import ArtifactError
from treadle.gemm.c_source import C_FILES
from treadle.gemm.index import FILE_NAME, FORMAT, read_index
from treadle.system.calls import locked

WORK_FOLDER = ".treadle-build"
_DIGEST_BYTES = 32


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder, work = folder, folder / WORK_FOLDER
        self._results = work / compiler_fingerprint()[:16]
        #: Finished files wait here until all are ready.
        self.staging = work / "staging"
        for other in set(work.iterdir()) - {self._results}:
            shutil.rmtree(other, ignore_errors=True)
        self._results.mkdir(exist_ok=True)
        self.staging.mkdir()

    def get(self, key: str) -> bytes | None:
        """None also for a result that a crash has damaged."""
        try:
            data = (self._results / digest(key.encode())).read_bytes()
        except FileNotFoundError:
            return None
        checksum, result = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
        return result if hashlib.sha256(result).digest() == checksum else None

    def __getitem__(self, key: str) -> bytes:
        if (result := self.get(key)) is None:
            raise ArtifactError(f"{self._results} changed during the build. Build again.")
        return result

    def __setitem__(self, key: str, result: bytes) -> None:
        with atomic_file(self._results / digest(key.encode())) as file:
            file.write(hashlib.sha256(result).digest() + result)

    def refuse_to_replace(self, names: Iterable[str]) -> None:
        """Unless an earlier build wrote them."""
        for name in sorted(set(names) - self._earlier()):
            if (self._folder / name).exists():
                raise ArtifactError(
                    f"{self._folder / name} belongs to a library that Treadle did not build. "
                    "Choose another folder, or remove that file."
                )

    def _earlier(self) -> set[str]:
        try:
            return {*read_index(self._folder).files, *C_FILES}
        except ArtifactError:
            return set()

    def publish(self) -> None:
        """Moves the staged files into place, the index last, and removes what they supersede."""
        earlier = self._earlier()
        names = sorted(os.listdir(self.staging), key=lambda name: name == FILE_NAME)
        publish({self.staging / name: self._folder / name for name in names})
        for name in earlier.difference(names):
            (self._folder / name).unlink(missing_ok=True)
        self.staging.rmdir()


@contextmanager
def open_store(folder: Path) -> Iterator[Store]:
    try:
        if (folder / FILE_NAME).exists() and not (folder / WORK_FOLDER).exists():
            _refuse_foreign_index(folder)
        make_folder(folder / WORK_FOLDER)
        with locked(folder / WORK_FOLDER):
            yield Store(folder)
    except BlockingIOError:
        raise ArtifactError(f"another build is writing {folder}. Wait for it to end.") from None
    except OSError as error:
        raise ArtifactError(
            f"cannot write the library {folder}: {error.strerror or error}. "
            "Choose a folder that can be written and has room."
        ) from error


def _refuse_foreign_index(folder: Path) -> None:
    if FORMAT.encode() not in (folder / FILE_NAME).read_bytes():
        raise ArtifactError(
            f"{folder} has an {FILE_NAME} that is not a GEMM library's. Choose another folder."
        )
