"""An MLIR file's text, and the errors that point into it."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path

from treadle.errors import ModelError
from treadle.frozen import frozen

#: How much of a long line is shown on each side of a column.
_SHOWN = 120


@frozen
class Text:
    name: str
    text: str

    @cached_property
    def label(self) -> str:
        """What is compiled in, for messages. An artifact says nothing of where it was built."""
        return Path(self.name).name

    @cached_property
    def lines(self) -> list[bytes]:
        """MLIR counts columns in bytes."""
        return self.text.encode().split(b"\n")


@frozen
class Location:
    file: Text
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file.label}:{self.line}:{self.column}"

    def error(self, cause: str, remedy: str) -> ModelError:
        before, after = (re.sub(r"[\x00-\x1f\x7f]", " ", each) for each in self.around())
        before, after = before.lstrip(), after.rstrip()
        place = f"{self.file.name}:{self.line}:{self.column}"
        return ModelError(
            f"{place}: {cause}", f"  {before}{after}", f"  {' ' * len(before)}^", remedy
        )

    def around(self) -> tuple[str, str]:
        """The source line before the column, and from it on."""
        line, at = b"".join(self.file.lines[self.line - 1 : self.line]), self.column - 1
        before, after = line[max(at - _SHOWN, 0) : at], line[at : at + _SHOWN]
        return before.decode(errors="replace"), after.decode(errors="replace")
