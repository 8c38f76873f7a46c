"""Shares work that waits, or that runs without Python's lock, among threads."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from treadle.system.machine import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

#: Memory is the limit beyond this.
_MOST_THREADS = 8


def map_on_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Not an executor, which refuses work once the main thread has ended."""
    waiting = iter(range(len(items)))
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def serve() -> None:
        try:
            while not errors and (n := next(waiting, None)) is not None:
                results[n] = work(items[n])
        except BaseException as error:
            errors.append(error)

    helpers = []
    with suppress(RuntimeError):  # the system has no more threads to give
        for _ in range(min(usable_cores(), _MOST_THREADS, len(items) // 2) - 1):
            helper = threading.Thread(target=serve, name="treadle-helper")
            helper.start()
            helpers.append(helper)
    serve()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[n] for n in range(len(items))]
