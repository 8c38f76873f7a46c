"""Decides what each architecture's library holds, before anything is generated."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from treadle.errors import ModelError, TargetError
from treadle.frozen import frozen
from treadle.gemm import rocblas
from treadle.gemm.custom import (
    CustomKernel,
    UnavailableError,
    load_custom_kernel,
    parameters_in_name,
)
from treadle.gemm.defaults import SIZES, default_kinds, default_solutions
from treadle.gemm.derive import departures, derive
from treadle.gemm.formats.source import Candidate, Request, Source, parse_architectures
from treadle.gemm.geometry import RejectedError
from treadle.gemm.problem import Convention, ProblemType, Size
from treadle.gemm.solution import Solution, fallback
from treadle.targets import Target

#: The architecture of logic that Tensile uses on every chip.
_ANY_CHIP = "fallback"


@frozen
class CustomPolicy:
    folder: Path | None = None
    is_excluded: bool = False
    #: Whether a kernel that is not there is an error.
    is_strict: bool = False


@dataclass
class Plan:
    """One problem type on one architecture."""

    target: Target
    kind: ProblemType
    #: By name. The first is the fallback.
    solutions: dict[str, Solution]
    customs: dict[str, CustomKernel] = field(default_factory=dict)
    sizes: list[Size] = field(default_factory=list)
    #: A size, the name of its solution, the speed, and whether it is for that size alone.
    winners: list[tuple[Size, str, float, bool]] = field(default_factory=list)
    #: The names of the solutions that some file asked for.
    asked: set[str] = field(default_factory=set)
    candidates: int = 0
    rejected: list[tuple[Candidate, str]] = field(default_factory=list)
    #: With the parameters that their solutions could not follow.
    adapted: list[tuple[Candidate, list[str]]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def stem(self) -> str:
        """Of its files' names."""
        if self.kind.convention != "treadle":
            return rocblas.stem_of(self.kind, self.target.cpu)
        return f"{self.kind.name}_{self.target.name.replace(':', '-')}"


def make_plans(
    sources: Sequence[Source],
    targets: Sequence[Target] | None,
    policy: CustomPolicy,
    convention: Convention = "treadle",
    has_defaults: bool = False,
) -> list[Plan]:
    """With no `targets`, each file is built for its own."""
    assigned: dict[tuple[str, ProblemType], list[tuple[Source, Request]]] = {}
    by_name = {target.name: target for target in targets or ()}
    for source in sources:
        for target in dict.fromkeys(targets or _own_targets(source)):
            by_name[target.name] = target
            for request in source.requests:
                kind = request.kind.called_by(convention)
                assigned.setdefault((target.name, kind), []).append((source, request))
    if convention != "treadle":
        _refuse_twins(list(by_name.values()))
    for key in itertools.product(by_name, default_kinds(convention) if has_defaults else ()):
        assigned.setdefault(key, [])
    plans = []
    for (name, kind), requests in sorted(assigned.items(), key=lambda pair: pair[0]):
        general = fallback(kind, target := by_name[name])
        plan = Plan(target, kind, {general.name: general})
        if usual := [pair for pair in requests if not pair[0].is_experimental]:
            plan.warnings += [
                f"{source.name} is experimental, and is left out for the other files of its type."
                for source, _ in requests
                if source.is_experimental
            ]
            requests = usual
        # Logic was tuned for one chip. Another gets it only if it has none of its own.
        has_own = any(source.is_logic and _is_for(source, target) for source, _ in requests)
        for source, request in requests:
            if source.is_logic and not _is_for(source, target):
                if has_own:
                    continue
                chip = source.architectures[0].describe()
                if source.architectures[0].value != _ANY_CHIP:
                    plan.warnings.append(f"{source.name} was tuned for {chip}, and not for {name}.")
            _add(plan, source, request, policy)
        if not requests:
            plan.solutions |= {each.name: each for each in default_solutions(kind, target)}
            plan.asked, plan.sizes = set(plan.solutions), SIZES
        plans.append(plan)
    return plans


def _refuse_twins(targets: Sequence[Target]) -> None:
    for first, second in itertools.combinations(targets, 2):
        if first.cpu == second.cpu:
            raise TargetError(
                f"rocBLAS has one library for {first.name} and {second.name}. "
                f"Give just {first.cpu}, whose code runs with any setting."
            )


def _own_targets(source: Source) -> list[Target]:
    if not source.architectures:
        raise ModelError(f"{source.name} names no architecture. Give one, as in `--arch gfx90a`.")
    targets = []
    for node in source.architectures:
        try:
            targets += parse_architectures(node.text("an architecture"))
        except TargetError as error:
            raise node.error(f"{error} To build it for another chip, give `--arch`.") from None
    return targets


def _is_for(source: Source, target: Target) -> bool:
    return str(source.architectures[0].value).lower().partition(":")[0] == target.cpu


def _add(plan: Plan, source: Source, request: Request, policy: CustomPolicy) -> None:
    earlier = len(plan.adapted)
    names = [_add_candidate(plan, each, policy) for each in request.candidates]
    plan.asked.update(filter(None, names))
    plan.sizes += request.sizes
    for size, position, speed in request.winners:
        if name := names[position]:
            plan.winners.append((size, name, speed, request.is_exact_only))
    if adapted := plan.adapted[earlier:]:
        changed = dict.fromkeys(name for _, each in adapted for name in each)
        plan.warnings.append(
            f"{source.name}: on {plan.target.name}, {len(adapted)} of {len(names)} solutions keep "
            f"their macro tile but have another {' or '.join(changed)}. The report lists them."
        )
    if lost := sum(not names[position] for _, position, _ in request.winners):
        plan.warnings.append(
            f"{source.name}: on {plan.target.name}, {lost} of {len(request.winners)} rows lost "
            "their solution, and their sizes get another's. The report says why."
        )


def _add_candidate(plan: Plan, candidate: Candidate, policy: CustomPolicy) -> str | None:
    """The name of what it became, if anything."""
    given, absence = candidate.parameters, None
    plan.candidates += candidate.count
    if name := given.get("CustomKernelName"):
        try:
            return _add_custom(plan, candidate, policy)
        except UnavailableError as error:
            absence = f"the custom kernel {name} is not available for {plan.target.name}: {error}."
        if policy.is_strict:
            raise ModelError(
                f"{candidate.label}: {absence} Supply it with `--custom-kernels DIR`, or leave out "
                "`--strict` to have a generated kernel in its place."
            )
        if not given.keys() & {"MacroTile", "ThreadTile", "WorkGroup", "MatrixInstruction"}:
            given = {**parameters_in_name(name), **given}
    try:
        solution = derive(given, plan.kind, plan.target)
    except RejectedError as error:
        plan.rejected.append((candidate, str(error)))
        if absence:
            plan.warnings.append(f"{absence} Its parameters are rejected too, as {error}.")
        return None
    if absence:
        plan.warnings.append(f"{absence} The generated {solution.name} takes its place.")
    if changed := departures(given, solution):
        plan.adapted.append((candidate, changed))
    plan.solutions.setdefault(solution.name, solution)
    return solution.name


def _add_custom(plan: Plan, candidate: Candidate, policy: CustomPolicy) -> str:
    name: str = candidate.parameters["CustomKernelName"]
    if policy.is_excluded:
        raise UnavailableError("custom kernels are excluded")
    if policy.folder is None:
        raise UnavailableError("no folder of custom kernels was given")
    if name not in plan.customs:
        # Tensile looks for all of a table's assembly kernels in one file.
        own = f"{name}_{plan.target.name.replace(':', '-')}.hsaco"
        file = own if plan.kind.convention == "treadle" else f"{plan.stem}.co"
        given = candidate.parameters
        kernel = load_custom_kernel(policy.folder, given, plan.kind, plan.target, file)
        plan.customs[name] = kernel
        plan.warnings += kernel.warnings
    return name
