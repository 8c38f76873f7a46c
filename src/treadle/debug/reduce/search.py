"""Delta debugging: finds few items that still show a fault."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def minimize(items: Sequence[Item], fails: Callable[[list[Item]], bool]) -> list[Item]:
    """Removes runs of items, from halves down to single ones, for as long as `fails` holds.

    Later items go first, since nothing depends on them.
    """
    kept, run = list(items), (len(items) + 1) // 2
    while kept:
        before = len(kept)
        for start in reversed(range(0, len(kept), run)):
            if fails(fewer := kept[:start] + kept[start + run :]):
                kept = fewer
        if run == 1 and len(kept) == before:
            break
        run = (min(run, len(kept)) + 1) // 2
    return kept
