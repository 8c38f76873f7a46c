"""The host threads that run a launch. The caller only waits, so that it can handle Ctrl-C."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeAlias

from treadle.system.calls import after_fork

#: A job, and what to call when it has ended.
_Inbox: TypeAlias = "SimpleQueue[tuple[Callable[[], object], Callable[[], None]]]"

#: A signal that reaches another thread does not end a wait.
_WAIT_SECONDS = 0.1

#: Starting a thread takes longer than a small launch. An executor's do not survive a fork.
_idle: list[_Inbox] = []
after_fork(_idle.clear)


def run_all(jobs: Sequence[Callable[[], object]], stop: Callable[[], None]) -> None:
    """Runs them at once. They raise nothing, and end soon after `stop`."""
    running: set[int] = set()
    news: SimpleQueue[None] = SimpleQueue()

    def end(number: int) -> None:
        running.discard(number)
        news.put(None)

    def wait() -> None:
        while running:
            with suppress(Empty):
                news.get(timeout=_WAIT_SECONDS)

    try:
        for number, job in enumerate(jobs):
            inbox, message = _take_thread(), (job, partial(end, number))
            running |= {number}  # Python runs no handler between this and the next call's end.
            inbox.put(message)
        wait()
    except BaseException:
        stop()
        wait()
        raise


def _take_thread() -> _Inbox:
    try:
        return _idle.pop()
    except IndexError:
        inbox: _Inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="treadle-sim", daemon=True).start()
        return inbox


def _serve(inbox: _Inbox) -> None:
    while True:
        job, end = inbox.get()
        job()
        del job  # with the memory that it holds
        _idle.append(inbox)
        end()
