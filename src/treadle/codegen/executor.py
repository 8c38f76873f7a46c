"""Runs pure jobs in compile workers, on this machine or on a cluster.

A job is a function and its argument. Both are pickled, so the function must be one that a worker
can import. Its result depends on nothing else, so it may run anywhere, in any order, and twice.
"""

from __future__ import annotations

import concurrent.futures as futures
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeVar

from treadle.codegen import cluster, protocol
from treadle.codegen.process_pool import ProcessPool
from treadle.codegen.protocol import Failure
from treadle.system.machine import usable_cores

Job = TypeVar("Job")
Result = TypeVar("Result")


class Executor:
    """`submit` starts `ProcessPool.answer` somewhere, and `slots` says how many run at once."""

    def __init__(
        self, submit: Callable[[bytes], futures.Future[Any]], slots: Callable[[], int]
    ) -> None:
        self._submit, self._slots = submit, slots

    def run(
        self, function: Callable[[Job], Result], jobs: Iterable[Job]
    ) -> Iterator[tuple[Job, Result | Failure]]:
        """Each job with its result, as they finish.

        Jobs are taken from `jobs` only a little before their turn, so memory does not grow with
        their number. A job whose worker dies has one more try.
        """
        waiting, running = iter(jobs), dict[futures.Future[Any], Job]()
        try:
            while True:
                for job in itertools.islice(waiting, max(2 * self._slots() - len(running), 0)):
                    running[self._submit(protocol.encode(partial(function, job)))] = job
                if not running:
                    return
                for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                    yield running.pop(future), _outcome(future)
        finally:
            for future in running:
                future.cancel()


def _outcome(future: futures.Future[Any]) -> Any:
    try:
        return future.result()
    except Exception as error:
        return Failure(f"No worker could run it: {error!r}")


@contextmanager
def open_executor(workers: int | None = None, scheduler: str | None = None) -> Iterator[Executor]:
    """The cluster of the Dask scheduler at an address, or else `workers` local processes."""
    if scheduler is not None:
        with cluster.connect(scheduler) as (submit, slots):
            yield Executor(submit, slots)
        return
    count = workers or usable_cores()
    with closing(ProcessPool.lasting(count)) as pool:
        yield Executor(lambda call: pool.submit(call, futures.Future()), lambda: count)
