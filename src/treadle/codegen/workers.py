"""Hands functions to whatever compiles them, which is usually a pool of worker processes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias
from weakref import WeakKeyDictionary

from treadle.codegen import protocol
from treadle.codegen.object_cache import ObjectCache
from treadle.codegen.objects import CompiledObject, LlvmText
from treadle.codegen.process_pool import STOPPED, ProcessPool, in_background
from treadle.codegen.protocol import Failure, Job
from treadle.errors import InternalError
from treadle.system.machine import usable_cores

if TYPE_CHECKING:
    from treadle.ir.nodes import Function
    from treadle.targets.target import MathMode, Target


#: Past this, starting a worker costs more than its share of a model's functions.
MAX_WORKERS = 8

#: Each job, by the future that gets its `CompiledObject` or its `Failure`.
Jobs: TypeAlias = dict[Future[Any], Job]

#: For as long as a function lives. Every model has the same ones for the native runtime and tiles.
_compiled: WeakKeyDictionary[Function | LlvmText, dict[object, CompiledObject]] = (
    WeakKeyDictionary()
)


class Pending:
    """The functions of one `Compiler.submit`."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    def result(self, on_progress: Callable[[int, int], None] | None = None) -> list[CompiledObject]:
        """Waits for the objects, in the order of the functions.

        `on_progress(done, total)` is called on this thread.
        """
        for done, future in enumerate(as_completed(self._jobs), 1):
            if isinstance(future.result(), Failure):
                break
            if on_progress:
                on_progress(done, len(self._jobs))
        return [_object(job, future.result()) for future, job in self._jobs.items()]

    def failure(self) -> str:
        """Waits, and gives the first reason why a job failed, if any did."""
        answers = (future.result() for future in self._jobs)
        return next((each.cause for each in answers if isinstance(each, Failure)), "")


def _object(job: Job, answer: CompiledObject | Failure) -> CompiledObject:
    if isinstance(answer, CompiledObject):
        return answer
    if answer is STOPPED:
        raise InternalError(f"cannot compile {job.function.name}: {answer.cause}")
    from treadle.codegen.reproducer import failure  # It imports the whole code generator.

    raise failure(job, answer.cause)


class Compiler(ABC):
    """A job is a pure function of its input, so the objects do not depend on who compiled them."""

    def submit(
        self,
        functions: Sequence[Function | LlvmText],
        target: Target,
        math: MathMode,
        *,
        want_text: bool = False,
    ) -> Pending:
        jobs: Jobs = {Future(): Job(each, target, math, want_text) for each in functions}
        if jobs:
            self.start(jobs)
        return Pending(jobs)

    @abstractmethod
    def start(self, jobs: Jobs) -> None:
        """Sees to it that each future gets its answer, now or later."""


class Workers(Compiler):
    """A context manager. Entering starts the processes without waiting; leaving lets them go.

    `submit` returns at once. Threads keep the workers busy while the caller does something else.
    Unless some objects are `known`, every function is compiled afresh.
    """

    def __init__(self, count: int | None = None, known: ObjectCache | None = None) -> None:
        self._pool, self._known = ProcessPool(count or min(usable_cores(), MAX_WORKERS)), known
        self._started: dict[Job, Future[Any]] = {}

    def __enter__(self) -> Self:
        try:
            self._pool.start_processes()
        except BaseException:
            self._pool.close()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._pool.close(keeps_idle=kind is None or issubclass(kind, Exception))

    def start_early(self, functions: Sequence[Function], target: Target, math: MathMode) -> None:
        """For what will be submitted later."""
        jobs = (Job(each, target, math, False) for each in functions)
        new = [job for job in jobs if job not in self._started and not self._remembered(job)]
        self._started |= {job: Future() for job in new}
        self._send({self._started[job]: job for job in new})

    def start(self, jobs: Jobs) -> None:
        new: Jobs = {}
        for future, job in jobs.items():
            if compiled := self._remembered(job):
                future.set_result(compiled)
            elif started := self._started.get(job):
                started.add_done_callback(partial(_pass_on, future))
            else:
                new[future] = job
        if new:
            in_background(self._send, new)

    def _send(self, jobs: Jobs) -> None:
        for future, job in jobs.items():
            try:
                compile_it = partial(job.compile, self._known)
                call = b"" if self._pool.is_closed else protocol.encode(compile_it)
            except Exception as error:
                future.set_result(Failure(f"It cannot be sent to a worker: {error!r}"))
            else:
                if self._known:
                    future.add_done_callback(partial(_remember, job))
                self._pool.submit(call, future)

    def _remembered(self, job: Job) -> CompiledObject | None:
        settings = job.target, job.math, job.want_text
        return _compiled.get(job.function, {}).get(settings) if self._known else None


def _remember(job: Job, done: Future[Any]) -> None:
    if isinstance(compiled := done.result(), CompiledObject):
        _compiled.setdefault(job.function, {})[job.target, job.math, job.want_text] = compiled


def _pass_on(future: Future[Any], done: Future[Any]) -> None:
    future.set_result(done.result())
