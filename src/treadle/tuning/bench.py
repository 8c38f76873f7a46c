"""Turns picks into artifacts, and races them against the default."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from treadle import artifact
from treadle.codegen.executor import Executor, Failure
from treadle.codegen.objects import CompiledObject, ForeignCode
from treadle.codegen.polls import with_polls
from treadle.codegen.protocol import Job
from treadle.codegen.support import support_functions
from treadle.errors import Error, InternalError
from treadle.ir.nodes import Function
from treadle.ir.program import Program
from treadle.ir.text import show
from treadle.kernels.choices import Picks, Tuning
from treadle.targets import MathMode, Target
from treadle.tuning.race import Arguments, Entrant, Race, Times, run_race


@dataclass(frozen=True)
class Subject:
    """What is tuned."""

    #: Builds the program with a tuning's picks, and fills in the rest of the tuning.
    lower: Callable[[Tuning], tuple[Program, Sequence[ForeignCode]]]
    arguments: Arguments
    target: Target
    math: MathMode
    threads: int
    tolerance: float = 0


class Bench:
    def __init__(
        self, subject: Subject, compiler: Executor, runner: Executor, folder: Path
    ) -> None:
        """`compiler` may be a cluster, but `runner` is this machine."""
        self._subject, self._compiler, self._runner = subject, compiler, runner
        self._folder = folder
        #: By their text. Most of a candidate's functions are also the default's.
        self._objects: dict[str, tuple[str, bytes]] = {}
        self.default_tuning = Tuning()
        self._default = self._candidate = self._build("default", self.default_tuning)

    def enter(self, picks: Mapping[str, Picks]) -> Tuning | str:
        """Makes these picks the candidate, or says why they cannot be built."""
        tuning = Tuning(picks)
        try:
            self._candidate = self._build("candidate", tuning)
        except Error as error:
            return str(error)
        return tuning

    def race(self, seconds: float) -> Times | str:
        subject = self._subject
        entrants = self._default, self._candidate
        race = Race(*entrants, subject.arguments, subject.threads, seconds, subject.tolerance)
        ((_, result),) = self._runner.run(run_race, [race])
        return result.cause if isinstance(result, Failure) else result

    def _build(self, name: str, tuning: Tuning) -> Entrant:
        subject, path = self._subject, self._folder / f"{name}.trd"
        program, imports = subject.lower(tuning)
        functions = with_polls(program, subject.target)
        code, support = self._compile([*functions, *imports], subject.math), self._support
        with open(path, "w+b") as file:
            artifact.write(
                file, program, subject.target, subject.math, lambda: code, lambda: support
            )
        return Entrant(path, tuning.description_of)

    @cached_property
    def _support(self) -> list[tuple[str, bytes]]:
        return self._compile(support_functions(self._subject.target), "default")

    def _compile(
        self, functions: Sequence[Function | ForeignCode], math: MathMode
    ) -> list[tuple[str, bytes]]:
        texts: dict[object, str]
        texts = {f: show([f]) if isinstance(f, Function) else repr(f) for f in functions}
        new = (f for f in functions if texts[f] not in self._objects)
        jobs = (Job(each, self._subject.target, math, False) for each in new)
        for job, result in self._compiler.run(_compile, jobs):
            if isinstance(result, Failure):
                raise InternalError(f"cannot compile {job.function.name}: {result.cause}")
            self._objects[texts[job.function]] = result.name, result.code
        return [self._objects[texts[each]] for each in functions]


def _compile(job: Job) -> CompiledObject:
    from treadle.codegen.worker import compile_job  # LLVM is loaded only in a worker

    return compile_job(job)
