"""Gives back the memory that runs keep for reuse, once it has gone unused.

A process that runs nothing more must shrink too, so this takes a thread. That starts only when a
run has needed much.
"""

from __future__ import annotations

import threading
import time
import weakref
from contextlib import suppress
from typing import Protocol

from treadle.system.calls import after_fork

#: An arena or a block of more bytes than this is worth the thread.
LARGE = 8 << 20
#: What no run needs from one sweep to the next goes. To map it again costs about 1% of this.
PERIOD_SECONDS = 10.0


class Keeper(Protocol):
    def trim(self) -> None:
        """Gives back what has not been needed since the last call."""


# Each use of these is one atomic step, so there is no lock for a fork to leave held.
_keepers: set[weakref.ref[Keeper]] = set()
_sweeper: dict[str, threading.Thread] = {}
after_fork(_sweeper.clear)


def look_after(*keepers: Keeper) -> None:
    for keeper in keepers:
        _keepers.add(weakref.ref(keeper, _keepers.discard))
    if not _sweeper:
        thread = threading.Thread(target=_keep_sweeping, name="treadle-sweeper", daemon=True)
        if _sweeper.setdefault("thread", thread) is thread:
            with suppress(RuntimeError):  # The system refuses a thread, or Python is ending.
                thread.start()


def sweep() -> None:
    for reference in _keepers.copy():
        if keeper := reference():
            keeper.trim()


def _keep_sweeping() -> None:
    while True:
        time.sleep(PERIOD_SECONDS)
        sweep()
