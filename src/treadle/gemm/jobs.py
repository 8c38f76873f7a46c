"""The three things that a worker does for a build. Each is a pure function of its job."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.artifact.cache import compiler_fingerprint
from treadle.codegen.backend import compile_module
from treadle.codegen.lower import lower_to_llvm
from treadle.errors import InternalError
from treadle.gemm import validation
from treadle.gemm.kernel import PartSums, build_kernel
from treadle.gemm.solution import Solution
from treadle.targets import parse_target

#: Every kernel is generated under this name, so that equal code is equal text.
_UNNAMED = "treadle_unnamed_kernel"


@dataclass(frozen=True)
class Job:
    #: What to call it in an error.
    name: str
    architecture: str
    #: The `compiler_fingerprint` of the build, which a cluster's workers must share.
    compiler: str

    def check_compiler(self) -> None:
        if self.compiler != compiler_fingerprint():
            raise InternalError(
                "The worker has another Treadle or llvmlite. Install the same everywhere."
            )


@dataclass(frozen=True)
class Generate(Job):
    recipe: Solution | PartSums


@dataclass(frozen=True)
class Compile(Job):
    llvm_ir: str


@dataclass(frozen=True)
class Validate(Job):
    subjects: list[validation.Subject]


def generate(job: Generate) -> bytes:
    """LLVM IR, which `named` completes."""
    job.check_compiler()
    function = build_kernel(job.recipe, _UNNAMED)
    return lower_to_llvm(function, parse_target(job.architecture), "default").encode()


def named(llvm_ir: bytes, name: str) -> str:
    return llvm_ir.decode().replace(_UNNAMED, name)


def compile_(job: Compile) -> bytes:
    job.check_compiler()
    return compile_module(job.name, job.llvm_ir, parse_target(job.architecture)).code


def validate(job: Validate) -> list[int | str]:
    job.check_compiler()
    return validation.validate(parse_target(job.architecture), job.subjects)
