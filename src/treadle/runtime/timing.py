"""The one loop that times things, and the statistics of its samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TypeVar

import numpy as np

from treadle.frozen import frozen

Sample = TypeVar("Sample")


@frozen
class Timing:
    """Seconds for one call: the mean of each repeat, and statistics over those."""

    results: tuple[float, ...]
    mean: float
    median: float
    min: float
    max: float
    std: float

    @staticmethod
    def of(seconds: Sequence[float]) -> Timing:
        mean, median = float(np.mean(seconds)), float(np.median(seconds))
        spread = min(seconds), max(seconds), float(np.std(seconds))
        return Timing(tuple(seconds), mean, median, *spread)


def seconds_of(call: Callable[[], object], number: int = 1) -> float:
    """The mean of `number` calls, with no reading of the clock between them."""
    start = perf_counter()
    for _ in range(number):
        call()
    return (perf_counter() - start) / number


def sample(
    measure: Callable[[], Sample], fewest: int, seconds: float = 0, most: float = math.inf
) -> list[Sample]:
    """Takes `fewest` samples, and then more until `seconds` have passed or there are `most`.

    A module's first run also faults in its memory and starts its threads, so run it once before.
    """
    samples: list[Sample] = []
    end = perf_counter() + seconds
    while len(samples) < fewest or (len(samples) < most and perf_counter() < end):
        samples.append(measure())
    return samples
