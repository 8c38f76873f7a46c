"""An MLIR file as a source of a program."""

from __future__ import annotations

import hashlib
import os
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from treadle.errors import ModelError
from treadle.frontends.mlir.location import Text
from treadle.ir.program import Program
from treadle.targets.target import MathMode, Target

_BYTECODE = b"ML\xefR"


def is_mlir(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith((".mlir", ".mlirbc"))


class MlirFile(Text):
    @staticmethod
    def open(name: str) -> MlirFile:
        try:
            data = Path(name).read_bytes()
        except OSError as error:
            raise ModelError(f"cannot read {name}: {error.strerror}", "Check the path.") from None
        if data.startswith(_BYTECODE):
            raise ModelError(f"cannot read {name}: it is bytecode", "Print it with mlir-opt.")
        return MlirFile(name, data.decode("utf-8-sig", errors="replace"))

    def fingerprint(self) -> str:
        return hashlib.sha256(ascii(("mlir", self.label, self.text)).encode()).hexdigest()

    def initialized_inputs(self) -> frozenset[str]:
        return frozenset()

    def load(self, input_shapes: object = None, binding: object = None) -> NoReturn:
        raise ModelError(
            f"{self.name} has functions, and no graph",
            "Use `treadle compile`, `treadle run` or `treadle.compile` with it.",
        )

    def to_onnx(self) -> NoReturn:
        self.load()

    def translate(self, target: Target, math: MathMode, checks_bounds: bool = True) -> Program:
        # Only a compile needs these, and a cache hit does not.
        if not all(map(find_spec, ("iree", "islpy"))) or not find_spec("iree.compiler"):
            raise ModelError(
                f"cannot read {self.name}: MLIR's parser or isl is not installed",
                'Run: pip install "iree-base-compiler==3.10.*" islpy',
            )
        from treadle.frontends.mlir.program import translate

        return translate(self, target, math, checks_bounds)
