"""An MLIR file's text, and the errors that point into it."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from treadle.errors import ModelError
from treadle.ir.program import Program
from treadle.targets.target import MathMode, Target

_BYTECODE = b"ML\xefR"
#: How much of a long line is shown on each side of a column.
_SHOWN = 120


def is_mlir(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith((".mlir", ".mlirbc"))


@dataclass(frozen=True)
class MlirFile:
    name: str
    text: str

    @staticmethod
    def open(name: str) -> MlirFile:
        try:
            data = Path(name).read_bytes()
        except OSError as error:
            raise ModelError(f"cannot read {name}: {error.strerror}\n  Check the path.") from None
        if data.startswith(_BYTECODE):
            raise ModelError(f"cannot read {name}: it is bytecode\n  Print it with mlir-opt.")
        return MlirFile(name, data.decode("utf-8-sig", errors="replace"))

    @cached_property
    def label(self) -> str:
        """What is compiled in, for messages. An artifact says nothing of where it was built."""
        return Path(self.name).name

    def fingerprint(self) -> str:
        return hashlib.sha256(ascii(("mlir", self.label, self.text)).encode()).hexdigest()

    def initialized_inputs(self) -> frozenset[str]:
        return frozenset()

    def load(self, input_shapes: object = None, binding: object = None) -> NoReturn:
        raise ModelError(
            f"{self.name} has functions, and no graph\n"
            "  Use `treadle compile`, `treadle run` or `treadle.compile` with it."
        )

    def to_onnx(self) -> NoReturn:
        self.load()

    def translate(self, target: Target, math: MathMode, checks_bounds: bool = True) -> Program:
        # Only a compile needs these, and a cache hit does not.
        if not all(map(find_spec, ("iree", "islpy"))) or not find_spec("iree.compiler"):
            raise ModelError(
                f"cannot read {self.name}: MLIR's parser or isl is not installed\n"
                '  Run: pip install "iree-base-compiler==3.10.*" islpy'
            )
        from treadle.frontends.mlir.program import translate

        return translate(self, target, math, checks_bounds)

    @cached_property
    def lines(self) -> list[bytes]:
        """MLIR counts columns in bytes."""
        return self.text.encode().split(b"\n")


@dataclass(frozen=True)
class Location:
    file: MlirFile
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file.label}:{self.line}:{self.column}"

    def error(self, cause: str, remedy: str) -> ModelError:
        before, after = (re.sub(r"[\x00-\x1f\x7f]", " ", each) for each in self.around())
        before, after = before.lstrip(), after.rstrip()
        place = f"{self.file.name}:{self.line}:{self.column}"
        return ModelError(
            f"{place}: {cause}\n    {before}{after}\n    {' ' * len(before)}^\n  {remedy}"
        )

    def around(self) -> tuple[str, str]:
        """The source line before the column, and from it on."""
        line, at = b"".join(self.file.lines[self.line - 1 : self.line]), self.column - 1
        before, after = line[max(at - _SHOWN, 0) : at], line[at : at + _SHOWN]
        return before.decode(errors="replace"), after.decode(errors="replace")
