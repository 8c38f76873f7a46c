"""What it means to fail in the same way. A fault is a line of text, and None is no fault."""

from __future__ import annotations

import re
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from treadle.errors import CompileFailure, Error, InputError

#: A candidate may take this many times as long as the original, and some seconds more.
_PATIENCE, _GRACE_SECONDS = 10, 10.0


def fault_of(error: Error) -> str:
    """Also removes the error's reproducer, for a reduction makes hundreds."""
    if not isinstance(error, CompileFailure):
        return gist(str(error))
    if error.folder:
        shutil.rmtree(error.folder, ignore_errors=True)
    return gist(error.cause)


def gist(cause: str) -> str:
    """The line that says why, without the numbers and places that change as a program shrinks."""
    lines = [line for line in cause.splitlines() if line.strip() and not line.startswith(" ")]
    telling = (line for line in lines if re.match(r"LLVM ERROR|.*Assertion `|[\w.]*Error\b", line))
    line = next(telling, next(iter(lines), ""))
    line = re.sub(r"^(invalid loop IR|fault) in \S+( \(from .*?\))?: ", r"\1: ", line)
    return re.sub(r"\b(0x[0-9a-f]+|t?\d+)\b|(?<=_)\d+\b", "N", line)


class Command:
    """The user's test. Its last argument is a path, and it exits 0 while the fault is there."""

    def __init__(self, line: str) -> None:
        try:
            self._words = shlex.split(line)
        except ValueError as error:
            raise InputError(f"--test is not a command: {error}", "Close its quotes.") from None
        if not self._words or not shutil.which(self._words[0]):
            raise InputError(
                f"--test cannot run {line!r}", "Start it with a program that is executable."
            )
        self._seconds: float | None = None

    def fault(self, ending: str, contents: bytes) -> str | None:
        with tempfile.TemporaryDirectory(prefix="treadle-reduce-") as folder:
            (path := Path(folder, f"candidate{ending}")).write_bytes(contents)
            return self._run(path)

    def _run(self, path: Path) -> str | None:
        start, quiet = time.monotonic(), subprocess.DEVNULL
        try:
            status = subprocess.call(
                [*self._words, path], stdin=quiet, stdout=quiet, stderr=quiet, timeout=self._seconds
            )
        except subprocess.TimeoutExpired:
            return None
        except OSError as error:
            raise InputError(
                f"--test cannot run {self._words[0]}: {error.strerror}",
                "If it is a script, start it with a #! line.",
            ) from None
        self._seconds = self._seconds or _PATIENCE * (time.monotonic() - start) + _GRACE_SECONDS
        return None if status else "the test exits with 0"
