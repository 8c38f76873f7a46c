"""The three things that a worker does for a build. Each is a pure function of its job."""

from __future__ import annotations

from typing import Generic, TypeVar

from treadle.artifact.cache import compiler_fingerprint
from treadle.codegen.backend import compile_module
from treadle.codegen.lower import lower_to_llvm
from treadle.errors import InternalError
from treadle.frozen import frozen
from treadle.gemm import validation
from treadle.gemm.kernel import PartSums, build_kernel
from treadle.gemm.solution import Solution
from treadle.targets import Target, parse_target

Work = TypeVar("Work")

#: Every kernel is generated under this name, so that equal code is equal text.
_UNNAMED = "treadle_unnamed_kernel"


@frozen
class Job(Generic[Work]):
    #: What to call it in an error.
    name: str
    architecture: str
    #: The `compiler_fingerprint` of the build, which a cluster's workers must share.
    compiler: str
    work: Work

    def target(self) -> Target:
        if self.compiler != compiler_fingerprint():
            raise InternalError(
                "The worker has another Treadle or llvmlite. Install the same everywhere."
            )
        return parse_target(self.architecture)


def generate(job: Job[Solution | PartSums]) -> bytes:
    """LLVM IR, which `named` completes."""
    return lower_to_llvm(build_kernel(job.work, _UNNAMED), job.target(), "default").encode()


def named(llvm_ir: bytes, name: str) -> str:
    return llvm_ir.decode().replace(_UNNAMED, name)


def compile_(job: Job[str]) -> bytes:
    return compile_module(job.name, job.work, job.target()).code


def validate(job: Job[list[validation.Subject]]) -> list[int | str]:
    return validation.validate(job.target(), job.work)
