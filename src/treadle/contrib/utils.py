"""A temporary folder."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from pathlib import Path


class TempDirectory:
    """It is removed when it is dropped."""

    def __init__(self) -> None:
        self.temp_dir = tempfile.mkdtemp(prefix="treadle-")
        self.path = Path(self.temp_dir)
        self.remove = weakref.finalize(self, shutil.rmtree, self.temp_dir, ignore_errors=True)

    def relpath(self, name: str) -> str:
        """The path of a file in it."""
        return os.path.join(self.temp_dir, name)

    def listdir(self) -> list[str]:
        """The names of its files."""
        return os.listdir(self.temp_dir)


tempdir = TempDirectory
