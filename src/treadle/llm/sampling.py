"""Chooses the next token.

A pass over the weights leaves the processor's caches cold, so that each different call of NumPy
takes over ten microseconds, and a small model's token only a hundred times that. So NumPy makes
a few passes over the vocabulary, as a table whose columns it reduces, and Python does the rest.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from itertools import accumulate
from numbers import Integral, Real
from random import Random

import numpy as np

from treadle.errors import Error, InputError
from treadle.frozen import frozen
from treadle.ir.dtypes import Array

_COLUMNS = 128


@frozen
class Sampling:
    """The temperature applies first, then top-k, top-p and min-p."""

    temperature: float
    top_k: int | None
    top_p: float
    min_p: float

    def __post_init__(self) -> None:
        if self.top_k is not None:
            whole_number("top_k", self.top_k, 0)
        for name, high in (("temperature", math.inf), ("top_p", 1), ("min_p", 1)):
            value = getattr(self, name)
            if not (isinstance(value, Real) and 0 <= float(value) <= high and value != math.inf):
                span = "from 0 to 1" if high == 1 else "that is not negative"
                raise InputError(f"{name} must be a number {span}, not {value!r}.")

    def choose(self, logits: Array, random: Random) -> int:
        best = int(logits.argmax())
        if not math.isfinite(peak := logits.item(best)):
            raise Error(
                f"the model gave a logit of {peak}",
                "Its weights may be damaged. If its keys or values pass 65504, use cache='f32'.",
            )
        if self.temperature < 1e-20 or self.top_k == 1:
            return best
        if self.top_k and self.top_k < len(logits):
            ranked = _largest(logits, self.top_k)
            weights = [math.exp((logit - peak) / self.temperature) for logit, _ in ranked]
            return self._among(ranked, weights, sum(weights), random)
        table = np.zeros(len(logits) + -len(logits) % _COLUMNS, np.float32)
        every = np.subtract(logits, peak, out=table[: len(logits)])
        np.exp(np.multiply(every, 1 / self.temperature, out=every), out=every)
        if self.top_p < 1 or self.min_p:
            total = float(every.sum())
            # Together, all those below the second weigh less than top-p leaves out.
            floor = max(self.min_p, min((1 - self.top_p) * total / len(every), 1))
            kept = (every >= floor).nonzero()[0]
            if len(kept) <= _COLUMNS:
                ranked = _ranked(every, kept)
                return self._among(ranked, [weight for weight, _ in ranked], total, random)
            falling = np.sort(every[kept])[::-1]
            last = int(falling.cumsum(dtype=np.float64).searchsorted(self.top_p * total))
            every *= every >= falling[min(last, len(kept) - 1)]
        column, rest = _draw(np.add.reduce(table.reshape(-1, _COLUMNS)).tolist(), random.random())
        return _draw(table[column::_COLUMNS].tolist(), rest)[0] * _COLUMNS + column

    def _among(
        self, ranked: list[tuple[float, int]], weights: list[float], total: float, random: Random
    ) -> int:
        """The weights fall from 1, and `total` counts those that are not listed."""
        count = 1 + bisect_left(list(accumulate(weights)), self.top_p * total)
        kept = [each for each in weights[:count] if each >= self.min_p]
        return ranked[_draw(kept, random.random())[0]][1]


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def _largest(logits: Array, count: int) -> list[tuple[float, int]]:
    """The maxima of that many columns show how small the last can be."""
    columns = min(max(_COLUMNS, 3 * count), len(logits))
    table = logits[: len(logits) - len(logits) % columns].reshape(-1, columns)
    floor = sorted(np.maximum.reduce(table).tolist())[-count]
    return _ranked(logits, (logits >= floor).nonzero()[0])[:count]


def _ranked(scores: Array, tokens: Array) -> list[tuple[float, int]]:
    return sorted(zip(scores.take(tokens).tolist(), tokens.tolist(), strict=True), reverse=True)


def _draw(weights: list[float], share: float) -> tuple[int, float]:
    """The weight in which the running sum passes that share of the whole, and how far into it."""
    sums = [0.0, *accumulate(weights)]
    target = min(share, 1 - 1e-15) * sums[-1]
    position = bisect_right(sums, target) - 1
    return position, (target - sums[position]) / weights[position]
