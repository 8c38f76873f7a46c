"""Python's collector of cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_SELDOM = 200_000


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """For work that makes a great many objects and keeps most: a search of them finds little."""
    usual, *older = gc.get_threshold()
    if not 0 < usual < _SELDOM:  # It is off, or another such block has begun and will end it.
        yield
        return
    gc.set_threshold(_SELDOM, *older)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _SELDOM:
            gc.set_threshold(usual, *older)


def collect_now() -> None:
    """Makes the search that such a block has put off, at a time when other work can overlap it."""
    if gc.isenabled() and gc.get_threshold()[0] == _SELDOM:
        gc.collect(0)
