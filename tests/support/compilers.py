"""Compiles in this process. Starting workers would be most of the time of a small compile."""

import tempfile
from dataclasses import replace
from functools import cache
from unittest import mock

from tests.support import hardware
from treadle.artifact import Artifact
from treadle.codegen.families import RULES, rules_of
from treadle.codegen.lower import lower_to_llvm
from treadle.codegen.objects import CompiledObject
from treadle.codegen.protocol import Job
from treadle.codegen.support import support_functions
from treadle.codegen.workers import Compiler
from treadle.driver.back_half import emit

_compile_once = cache(Job.compile)


class InProcess(Compiler):
    """The simulator needs no code, so LLVM's back end takes a GPU's kernels only on request."""

    def __init__(self, back_end=False):
        self.back_end = back_end or bool(hardware.gpu)

    def start(self, jobs):
        for future, job in jobs.items():
            future.set_result(self._compile(job))

    def _compile(self, job):
        function, target = job.function, job.target
        if not target.gpu:
            return _compile_once(job) if function in support_functions(target) else job.compile()
        if self.back_end:
            return job.compile()
        return CompiledObject(function.name, b"", lower_to_llvm(function, target, job.math))


def emitted(program, target, math="default", back_end=False):
    """The program's artifact. Without the `back_end`, there is nothing to link either."""
    back_end = back_end or bool(hardware.gpu)
    unlinked = {target.family: replace(rules_of(target), find_linker=lambda: None)}
    with tempfile.TemporaryFile() as file, mock.patch.dict(RULES, {} if back_end else unlinked):
        emit(file, program, target, math, InProcess(back_end))
        file.flush()
        return Artifact(file, "test")
