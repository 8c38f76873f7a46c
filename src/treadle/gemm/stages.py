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
from treadle.gemm.arguments import second_kernels
from treadle.gemm.index import Entry
from treadle.gemm.jobs import Job, Work
from treadle.gemm.kernel import PartSums
from treadle.gemm.plan import Plan
from treadle.gemm.solution import Solution
from treadle.gemm.store import Store, digest
from treadle.gemm.validation import Subject
from treadle.targets.matrix import flushes_subnormals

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
        for parts in sorted({each.global_split for each in plan.solutions.values()}):
            for name, elements in second_kernels(plan.kind, parts).items():
                unit.recipes[name] = PartSums(plan.kind, elements)
        return unit

    @property
    def chip(self) -> str:
        return self.plan.target.name

    @property
    def kernels(self) -> list[str]:
        return list(dict.fromkeys(self.kernel_of.values()))

    def key(self, what: str, name: str) -> str:
        """With these a name says all there is to know of a kernel. A store has one compiler."""
        return f"{what} {self.chip} {self.plan.kind.convention} {name}"

    def second_kernel(self, name: str) -> str | None:
        """The one that Treadle launches after a solution's own."""
        parts = self.plan.solutions[name].global_split
        return next(iter(second_kernels(self.plan.kind, parts)), None)

    def entry(self, name: str) -> Entry:
        solution = self.plan.solutions[name]
        matrix = solution.tiling.matrix
        return Entry(
            name,
            self.kernel_of[name],
            f"{self.plan.stem}.hsaco",
            solution.tile,
            solution.tiling.threads,
            solution.global_split,
            solution.conditions,
            flushes=matrix is not None and flushes_subnormals(matrix, self.plan.target.cpu),
        )


class Stages:
    def __init__(self, store: Store, executor: Executor, progress: Progress | None) -> None:
        self._store, self._executor, self._progress = store, executor, progress
        self._compiler = compiler_fingerprint()

    def llvm_ir(self, unit: Unit, kernel: str) -> str:
        return jobs.named(self._store[unit.key("llvm", kernel)], kernel)

    def object(self, unit: Unit, kernel: str) -> bytes:
        return self._store[unit.key("object", kernel)]

    def generate(self, units: Sequence[Unit]) -> None:
        missing = self._missing("llvm", units, lambda unit: unit.recipes)
        work = (
            Job(n, unit.chip, self._compiler, unit.recipes[n]) for (_, n), unit in missing.items()
        )
        for job, text in self._run("generating", jobs.generate, work, len(missing)):
            self._store[missing[job.architecture, job.name].key("llvm", job.name)] = text
        for unit in units:
            first: dict[str, str] = {}
            for name in unit.recipes:
                # A second kernel is found by its own name.
                is_shared = name in unit.plan.solutions
                code = digest(self._store[unit.key("llvm", name)]) if is_shared else name
                unit.kernel_of[name] = first.setdefault(code, name)

    def compile(self, units: Sequence[Unit]) -> int:
        """Gives the number of kernels that were not in the store."""
        missing = self._missing("object", units, lambda unit: unit.kernels)
        work = (
            Job(name, chip, self._compiler, self.llvm_ir(unit, name))
            for (chip, name), unit in missing.items()
        )
        for job, code in self._run("compiling", jobs.compile_, work, len(missing)):
            self._store[missing[job.architecture, job.name].key("object", job.name)] = code
        return len(missing)

    def validate(self, units: Sequence[Unit]) -> None:
        def products(unit: Unit) -> list[str]:
            return [name for name in unit.kernels if name in unit.plan.solutions]

        missing, batches = self._missing("sizes", units, products), []
        for unit in units:
            names = [name for name in products(unit) if (unit.chip, name) in missing]
            starts = range(0, len(names), _VALIDATED_TOGETHER)
            batches += [(unit, names[start : start + _VALIDATED_TOGETHER]) for start in starts]
        work = (self._validation(unit, names) for unit, names in batches)
        for job, verdicts in self._run("validating", jobs.validate, work, len(batches)):
            for subject, verdict in zip(job.work, verdicts, strict=True):
                name = subject.entry.name
                if isinstance(verdict, str):
                    raise SimulationError(
                        f"the kernel {name} for {job.architecture} is wrong {verdict}",
                        "This is a fault in Treadle. Please report it. "
                        "The library was not changed.",
                    )
                self._store[missing[job.architecture, name].key("sizes", name)] = b"%d" % verdict
        for unit in units:
            for name in products(unit):
                unit.validated[name] = int(self._store[unit.key("sizes", name)])

    def _validation(self, unit: Unit, names: list[str]) -> Job[list[Subject]]:
        plan, subjects = unit.plan, []
        for name in names:
            texts = {n: self.llvm_ir(unit, n) for n in (name, unit.second_kernel(name)) if n}
            mapping = plan.solutions[name].tiling.mapping
            subjects.append(Subject(plan.kind, unit.entry(name), mapping, texts))
        return Job(", ".join(names), plan.target.name, self._compiler, subjects)

    def _missing(
        self, what: str, units: Sequence[Unit], names: Callable[[Unit], Iterable[str]]
    ) -> dict[tuple[str, str], Unit]:
        """By chip and name. Several units may have the same second kernel."""
        return {
            (unit.chip, name): unit
            for unit in units
            for name in names(unit)
            if self._store.get(unit.key(what, name)) is None
        }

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
