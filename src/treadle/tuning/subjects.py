"""The two things that can be tuned: a model, and a user's schedule."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias, cast

from treadle.artifact.files import StrPath
from treadle.artifact.records import Conditions, Records
from treadle.codegen.executor import open_executor
from treadle.data.given import Given, fit
from treadle.data.inputs import example_inputs
from treadle.debug.check import TOLERANCES, tolerance_of
from treadle.driver import scheduled
from treadle.driver.compilation import Progress
from treadle.driver.front_halves import model_of
from treadle.driver.options import Options, checked
from treadle.errors import InputError, TargetError
from treadle.frontends.source import ModelLike, open_source
from treadle.graph.passes import optimize
from treadle.ir.dtypes import Array, DType
from treadle.ir.program import Program
from treadle.kernels.choices import Choices, Tuning
from treadle.module import resolve_threads
from treadle.plan.program import describe, plan
from treadle.schedule.language.schedule import Schedule
from treadle.targets import MathMode, Target, host, installed, parse_target
from treadle.tuning.bench import Bench, Subject
from treadle.tuning.search import Budget, Outcome, Search

#: Takes `choose(name, options)`, and gives a schedule and its arguments.
Template: TypeAlias = Callable[
    [Callable[[str, Iterable[Any]], Any]], tuple[Schedule, Sequence[Any]]
]

#: With neither limit given.
DEFAULT_SECONDS = 60


def tune(
    model: ModelLike,
    records: StrPath,
    inputs: Mapping[str, Array] | Given | None = None,
    *,
    target: str = "cpu",
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int | None = None,
    precision: str = "f32",
    math: str = "default",
    weights: str | None = None,
    trials: int | None = None,
    time_limit: float | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Outcome:
    """Searches for a model's fastest kernels, for `treadle.compile(..., tuning_records=records)`.

    The file is written after every trial, and a search resumes from it. Inputs that are not given
    are made up. `scheduler` is the address of a Dask cluster on which to compile the candidates.
    """
    budget, machine = _budget(trials, time_limit), _runnable(target)
    options = checked(Options(target, input_shapes, precision, math, weights=weights), machine)
    mode = cast(MathMode, math)
    graph = optimize(model_of(open_source(model), options), mode)
    described = describe(graph.input_names, graph.graph.inputs)
    arrays, notices = fit(dict((inputs or {}).items()), described, graph.interface)
    for notice in notices:
        logging.getLogger("treadle").warning(notice)
    arrays = example_inputs(described, arrays).arrays

    def lower(tuning: Tuning) -> Program:
        """Candidates are run on tensors, and compared as tensors."""
        return plan(replace(graph, interface=None), machine, mode, precision, tuning=tuning)

    tolerance = tolerance_of(graph, None) or 0
    if precision in ("f16", "bf16"):
        tolerance = max(tolerance, TOLERANCES[DType[precision]])
    threads = resolve_threads(threads, machine)
    subject = Subject(lower, arrays, machine, mode, threads, precision, tolerance)
    return _search(subject, records, budget, scheduler, progress)


def tune_schedule(
    template: Template,
    arguments: Sequence[Any],
    records: StrPath,
    *,
    name: str | None = None,
    target: str = "cpu",
    threads: int | None = None,
    trials: int | None = None,
    time_limit: float | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> scheduled.BuiltFunction:
    """Builds the fastest schedule that a template gives, as measured on copies of `arguments`.

    `template(choose)` returns a schedule and its tensors, and calls `choose(name, options)` for
    each decision. The first option is the default. `trials=0` builds what the records hold.
    """
    budget, machine = _budget(trials, time_limit), _runnable(target)
    shapes = (str(list(getattr(each, "shape", ()))) for each in arguments)
    description = f"{name or getattr(template, '__name__', 'template')} {' '.join(shapes)}"

    def scheduled_with(choices: Choices) -> tuple[Schedule, Sequence[Any]]:
        def choose(choice: str, options: Iterable[Any]) -> Any:
            if not (listed := list(options)):
                raise InputError(f"the choice {choice!r} has no options. Give at least one.")
            return choices.pick(choice, listed[0], listed)

        return template(choose)

    def lower(tuning: Tuning) -> Program:
        tuning.description_of["main"] = description
        schedule, tensors = scheduled_with(tuning.choices_for(description))
        return scheduled.lower(schedule, tensors, target=target).program

    subject = Subject(lower, list(arguments), machine, "default", resolve_threads(threads, machine))
    if trials == 0:
        picks = _resumed(records, subject).picks
    else:
        picks = _search(subject, records, budget, scheduler, progress).picks
    best = scheduled_with(Choices(picks.get(description, {})))
    return scheduled.build(*best, target=target, threads=threads)


def _search(
    subject: Subject,
    path: StrPath,
    budget: Budget,
    scheduler: str | None,
    progress: Progress | None,
) -> Outcome:
    records, report = _resumed(path, subject), progress or (lambda stage, done: None)
    records.save(path)
    report("Building the default", 0)
    with open_executor(scheduler=scheduler) as compiling, open_executor(1) as running:
        with TemporaryDirectory(prefix="treadle-tune-") as folder:
            bench = Bench(subject, compiling, running, Path(folder))
            return Search(bench, records, lambda: records.save(path)).run(budget, report)


def _resumed(path: StrPath, subject: Subject) -> Records:
    target, precision = subject.target, subject.precision
    now = Conditions(target.cpu, target.vector_bytes, precision, subject.math, subject.threads)
    records = Records.open(path) if os.path.exists(path) else Records(now)
    if records.conditions != now:
        raise InputError(
            f"{path} was measured for {records.conditions}, but this is {now}. "
            "Use another file for these conditions."
        )
    return records


def _budget(trials: int | None, seconds: float | None) -> Budget:
    for name, limit in (("trials", trials), ("time_limit", seconds)):
        if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
            raise InputError(f"{name} must be a number of at least 0, not {limit!r}.")
    if trials is None:
        return Budget(seconds=DEFAULT_SECONDS if seconds is None else seconds)
    return Budget(trials, inf if seconds is None else seconds)


def _runnable(name: str) -> Target:
    target = parse_target(name)
    if not (
        target.cpu in installed.usable_chips(target.gpu.vendor)
        if target.gpu
        else host.can_run(target)
    ):
        raise TargetError(
            f"cannot tune for {target.name}, because candidates are timed on this machine, which "
            "has none. Tune on a machine of that kind, or compile with the defaults."
        )
    return target
