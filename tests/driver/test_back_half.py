"""The one function from a program to an artifact."""

import io
from dataclasses import replace

import numpy as np

from tests.support.programs import lookup
from treadle.artifact import Artifact
from treadle.codegen.objects import CompiledObject
from treadle.codegen.workers import Compiler
from treadle.driver.back_half import emit
from treadle.ir.program import Weight
from treadle.targets import parse_target


def test_weights_are_packed_after_the_jobs_start_and_before_any_is_awaited():
    started = {}

    class Late(Compiler):
        def start(self, jobs):
            started.update(jobs)

    def make():
        for future, job in started.items():
            future.set_result(CompiledObject(job.function.name, job.function.name.encode()))
        return np.ones(4, np.uint8)

    program, file = replace(lookup(), weights=(Weight(0, make),)), io.BytesIO()
    emit(file, program, parse_target("aarch64"), "default", Late())
    artifact = Artifact.from_bytes(file.getvalue(), "test")
    assert artifact.code == tuple(each.name.encode() for each in program.functions)
    assert b"treadle_reserve" in artifact.support
