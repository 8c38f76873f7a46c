"""Reads a text file that a user wrote."""

from pathlib import Path

from treadle.errors import ModelError


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte order mark, and with any line endings. Raises `OSError` too."""
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ModelError(
            f"cannot read {path}: line {line} is not UTF-8 text", "Save the file as UTF-8."
        ) from None
