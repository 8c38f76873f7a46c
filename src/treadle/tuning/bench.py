"""Turns picks into artifacts, and races them against the default."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

from treadle.codegen.executor import Executor
from treadle.codegen.objects import CompiledObject
from treadle.codegen.protocol import Failure, Job
from treadle.codegen.workers import Compiler, Jobs
from treadle.driver.back_half import emit
from treadle.errors import Error, InternalError
from treadle.frozen import frozen
from treadle.ir.nodes import Function
from treadle.ir.program import Program
from treadle.ir.text import show
from treadle.kernels.choices import Picks, Tuning
from treadle.targets import MathMode, Target
from treadle.tuning.race import Arguments, Entrant, Race, Times, run_race


@frozen
class Subject:
    """What is tuned."""

    #: Builds the program with a tuning's picks, and fills in the rest of the tuning.
    lower: Callable[[Tuning], Program]
    arguments: Arguments
    target: Target
    math: MathMode
    threads: int
    precision: str = "f32"
    tolerance: float = 0


class Bench:
    def __init__(
        self, subject: Subject, compiler: Executor, runner: Executor, folder: Path
    ) -> None:
        """`compiler` may be a cluster, but `runner` is this machine."""
        self._subject, self._runner, self._folder = subject, runner, folder
        self._compiler = _RememberingCompiler(compiler)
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
        program = subject.lower(tuning)
        with open(path, "w+b") as file:
            emit(file, program, subject.target, subject.math, self._compiler)
        return Entrant(path, tuning.description_of)


class _RememberingCompiler(Compiler):
    """Most of a candidate's functions are also the default's, and are not compiled again."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._objects: dict[str, CompiledObject] = {}

    def start(self, jobs: Jobs) -> None:
        texts = {job: _text(job) for job in jobs.values()}
        new = (job for job, text in texts.items() if text not in self._objects)
        for job, result in self._executor.run(Job.compile, new):
            if isinstance(result, Failure):
                raise InternalError(f"cannot compile {job.function.name}: {result.cause}")
            self._objects[texts[job]] = result
        for future, job in jobs.items():
            future.set_result(self._objects[texts[job]])


def _text(job: Job) -> str:
    return show([job.function]) if isinstance(job.function, Function) else repr(job.function)
