"""Sends jobs to a Dask cluster. There too they run in compile workers, as LLVM may abort."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from treadle.codegen.process_pool import ProcessPool
from treadle.errors import InputError

#: How long to wait for the scheduler, and then for its first worker.
_PATIENCE_SECONDS = 30

#: For the threads of a Dask worker. Its processes end when that does, as their input closes.
_POOL = ProcessPool.lasting(0)


def _answer(call: bytes) -> object:
    return _POOL.answer(call)


@contextmanager
def connect(address: str) -> Iterator[tuple[Callable[[bytes], Future[Any]], Callable[[], int]]]:
    """What an `Executor` is made of. The scheduler moves the jobs of a Dask worker that dies."""
    try:
        distributed = importlib.import_module("distributed")
    except ImportError:
        raise InputError(
            "a scheduler needs Dask, which is not installed. Run `pip install distributed`."
        ) from None
    try:
        client = distributed.Client(address, timeout=_PATIENCE_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"cannot reach a Dask scheduler at {address!r}: {error}. "
            "Start one with `dask scheduler`, and give the address that it prints."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_PATIENCE_SECONDS)
        except TimeoutError:
            raise InputError(
                f"the Dask scheduler at {address} has no workers. "
                f"Start some with `dask worker {address}`."
            ) from None
        submit = partial(client.get_executor(pure=False).submit, _answer)
        # Asked each time, as workers come and go.
        yield submit, lambda: max(sum(client.nthreads().values()), 1)
