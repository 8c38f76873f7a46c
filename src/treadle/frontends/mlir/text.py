"""An MLIR file as a source of a program."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from treadle.errors import ModelError
from treadle.frontends.mlir.location import Location, Text
from treadle.ir.program import Program
from treadle.targets.target import MathMode, Target

if TYPE_CHECKING:
    from treadle.frontends.mlir.syntax import Operation
    from treadle.graph.nodes import Model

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

    @property
    def is_model(self) -> bool:
        """Whether its entry is a function on tensors, which becomes a graph."""
        return self._module.model is not None

    def load(
        self, input_shapes: Mapping[str, Sequence[int]] | None = None, binding: object = None
    ) -> Model:
        if not self.is_model:
            raise ModelError(
                f"{self.name} has functions on memrefs, and no graph",
                "Use `treadle compile`, `treadle run` or `treadle.compile` with it.",
            )
        from treadle.frontends.mlir.tensors import import_model

        with self._shallow():
            return import_model(self._module, input_shapes or {})

    def to_onnx(self) -> NoReturn:
        raise ModelError(f"{self.name} is MLIR, and not ONNX", "Cut it down with mlir-reduce.")

    def translate(self, target: Target, math: MathMode, checks_bounds: bool = True) -> Program:
        module = self._module
        from treadle.frontends.mlir.program import translate

        with self._shallow():
            return translate(module, target, math, checks_bounds)

    @cached_property
    def _module(self) -> Operation:
        # Only a compile needs these, and a cache hit does not.
        if not all(map(find_spec, ("iree", "islpy"))) or not find_spec("iree.compiler"):
            raise ModelError(
                f"cannot read {self.name}: MLIR's parser or isl is not installed",
                'Run: pip install "iree-base-compiler==3.10.*" islpy',
            )
        from treadle.frontends.mlir import dialects, tensors
        from treadle.frontends.mlir.parser import parse

        with self._shallow():
            return parse(self, dialects.SUPPORTED, tensors.SUPPORTED)

    @contextmanager
    def _shallow(self) -> Iterator[None]:
        try:
            yield
        except RecursionError:
            cause = "its regions, blocks, calls or maps nest too deeply"
            raise Location(self, 1, 1).error(
                cause, "Use scf loops, or smaller functions."
            ) from None
