"""Generates, compiles and validates the kernels of some plans. What the store has is not redone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from treadle.artifact.cache import compiler_fingerprint
from treadle.codegen.executor import Executor
from treadle.codegen.protocol import Failure
from treadle.errors import InternalError, SimulationError
from treadle.gemm import jobs
from treadle.gemm.index import Entry
from treadle.gemm.jobs import Job, Work
from treadle.gemm.kernel import PartSums
from treadle.gemm.plan import Plan
from treadle.gemm.solution import Solution
from treadle.gemm.store import Store, digest
from treadle.gemm.validation import Subject

#: Called with a stage, and the fraction of it that is done.
Progress: TypeAlias = Callable[[str, float], None]
Result = TypeVar("Result")

#: Starting a simulator costs as much as checking several kernels.
_VALIDATED_TOGETHER = 8


@dataclass
class Unit:
    """The generated kernels of one plan, which become one code object."""

    plan: Plan
    #: By name, in the order of the index.
    recipes: dict[str, Solution | PartSums]
    #: For each recipe, the first that has the same code.
    kernel_of: dict[str, str] = field(default_factory=dict)
    #: For each kernel that was validated, on how many sizes.
    validated: dict[str, int] = field(default_factory=dict)

    @staticmethod
    def of(plan: Plan) -> Unit:
        general, *others = plan.solutions
        unit = Unit(plan, {name: plan.solutions[name] for name in (general, *sorted(others))})
        if any(each.global_split > 1 for each in plan.solutions.values()):
            unit.recipes[PartSums(plan.kind).name] = PartSums(plan.kind)
        return unit

    @property
    def chip(self) -> str:
        return self.plan.target.name

    @property
    def kernels(self) -> list[str]:
        return list(dict.fromkeys(self.kernel_of.values()))

    @property
    def part_sums(self) -> str | None:
        name = PartSums(self.plan.kind).name
        return name if name in self.recipes else None

    def entry(self, name: str) -> Entry:
        solution = self.plan.solutions[name]
        tiling, file = solution.tiling, f"{self.plan.stem}.hsaco"
        shape = (tiling.tile[1], tiling.tile[0], tiling.depth), tiling.threads
        return Entry(
            name, self.kernel_of[name], file, *shape, solution.global_split, solution.conditions
        )


class Stages:
    def __init__(self, store: Store, executor: Executor, progress: Progress | None) -> None:
        self._store, self._executor, self._progress = store, executor, progress
        self._compiler = compiler_fingerprint()

    def llvm_ir(self, unit: Unit, kernel: str) -> str:
        return jobs.named(self._store[_key("llvm", unit.chip, kernel)], kernel)

    def object(self, unit: Unit, kernel: str) -> bytes:
        return self._store[_key("object", unit.chip, kernel)]

    def generate(self, units: Sequence[Unit]) -> None:
        work = [
            Job(name, unit.chip, self._compiler, recipe)
            for unit in units
            for name, recipe in unit.recipes.items()
            if self._lacks("llvm", unit, name)
        ]
        for job, text in self._run("generating", jobs.generate, work, len(work)):
            self._store[_key("llvm", job.architecture, job.name)] = text
        for unit in units:
            first: dict[str, str] = {}
            for name in unit.recipes:
                code = digest(self._store[_key("llvm", unit.chip, name)])
                unit.kernel_of[name] = first.setdefault(code, name)

    def compile(self, units: Sequence[Unit]) -> int:
        """Gives the number of kernels that were not in the store."""
        missing = [
            (unit, name)
            for unit in units
            for name in unit.kernels
            if self._lacks("object", unit, name)
        ]
        work = (
            Job(name, unit.chip, self._compiler, self.llvm_ir(unit, name)) for unit, name in missing
        )
        for job, code in self._run("compiling", jobs.compile_, work, len(missing)):
            self._store[_key("object", job.architecture, job.name)] = code
        return len(missing)

    def validate(self, units: Sequence[Unit]) -> None:
        batches = []
        for unit in units:
            names = [
                n for n in unit.kernels if n != unit.part_sums and self._lacks("sizes", unit, n)
            ]
            starts = range(0, len(names), _VALIDATED_TOGETHER)
            batches += [(unit, names[start : start + _VALIDATED_TOGETHER]) for start in starts]
        work = (self._validation(unit, names) for unit, names in batches)
        for job, verdicts in self._run("validating", jobs.validate, work, len(batches)):
            for subject, verdict in zip(job.work, verdicts, strict=True):
                if isinstance(verdict, str):
                    raise SimulationError(
                        f"the kernel {subject.entry.name} for {job.architecture} is wrong "
                        f"{verdict}",
                        "This is a fault in Treadle. Please report it. "
                        "The library was not changed.",
                    )
                self._store[_key("sizes", job.architecture, subject.entry.name)] = b"%d" % verdict
        for unit in units:
            for name in unit.kernels:
                if name != unit.part_sums:
                    unit.validated[name] = int(self._store[_key("sizes", unit.chip, name)])

    def _validation(self, unit: Unit, names: list[str]) -> Job[list[Subject]]:
        plan, subjects = unit.plan, []
        for name in names:
            texts = {each: self.llvm_ir(unit, each) for each in (name, unit.part_sums) if each}
            mapping = plan.solutions[name].tiling.mapping
            subjects.append(Subject(plan.kind, unit.entry(name), mapping, unit.part_sums, texts))
        return Job(", ".join(names), plan.target.name, self._compiler, subjects)

    def _lacks(self, what: str, unit: Unit, name: str) -> bool:
        return self._store.get(_key(what, unit.chip, name)) is None

    def _run(
        self,
        stage: str,
        function: Callable[[Job[Work]], Result],
        work: Iterable[Job[Work]],
        count: int,
    ) -> Iterator[tuple[Job[Work], Result]]:
        for done, (job, result) in enumerate(self._executor.run(function, work), 1):
            if isinstance(result, Failure):
                cause = result.cause.strip().split("\n")
                raise InternalError(
                    f"{stage} {job.name} for {job.architecture} failed",
                    *cause,
                    "The library was not changed. Build again to go on from here; if memory ran "
                    "out, use a smaller -j.",
                )
            yield job, result
            if self._progress:
                self._progress(stage, done / count)


def _key(what: str, architecture: str, name: str) -> str:
    """A name says all that there is to know of a kernel, and the store is for one compiler."""
    return f"{what} {architecture} {name}"
