"""Chooses the next token. No step sorts or accumulates the whole vocabulary, which is slow."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from treadle.errors import Error, InputError
from treadle.ir.dtypes import Array

#: Tokens are summed, and their maxima taken, in groups of this many.
_GROUP = 256


@dataclass(frozen=True)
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

    def choose(self, logits: Array, random: np.random.Generator) -> int:
        best = int(logits.argmax())
        if not math.isfinite(peak := logits[best]):
            raise Error(
                f"the model gave a logit of {peak}",
                "Its weights may be damaged. If its keys or values pass 65504, use cache='f32'.",
            )
        if self.temperature < 1e-20 or self.top_k == 1:
            return best
        tokens = None
        if self.top_k and self.top_k < len(logits):
            tokens = _largest(logits, self.top_k)
            logits = logits[tokens]
        weights = logits - peak
        weights *= np.float32(1 / self.temperature)
        # Less than this is never drawn, and would be slow as a subnormal number.
        np.exp(np.maximum(weights, -80, out=weights), out=weights)
        if self.top_p < 1 or self.min_p:
            kept = self._likeliest(weights)
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        drawn = _draw(weights, random.random())
        return drawn if tokens is None else int(tokens[drawn])

    def _likeliest(self, weights: Array) -> Array:
        """Those that top-p and min-p keep. The largest weight is 1."""
        total = float(weights.sum())
        # Together, all those below the second weigh less than top-p leaves out.
        floor = max(self.min_p, min((1 - self.top_p) * total / len(weights), 1))
        kept = np.flatnonzero(weights >= floor)
        if self.top_p < 1:
            candidates = weights[kept]
            ranked = np.sort(candidates)[::-1]
            last = ranked.cumsum(dtype=np.float64).searchsorted(self.top_p * total)
            kept = kept[candidates >= ranked[min(int(last), len(kept) - 1)]]
        return kept


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def _largest(logits: Array, count: int) -> Array:
    """Where they are. The maxima of `count` groups show how small the last can be."""
    groups = max(_GROUP, count) * 4
    if rows := len(logits) // groups:
        maxima = logits[: rows * groups].reshape(rows, groups).max(axis=0)
        tokens = np.flatnonzero(logits >= np.partition(maxima, -count)[-count])
    else:
        tokens = np.arange(len(logits))
    return np.sort(tokens[np.argpartition(logits[tokens], -count)[-count:]])


def _draw(weights: Array, share: float) -> int:
    """The position at which the running sum passes that share of the whole."""
    sums = np.add.reduceat(weights, np.arange(0, len(weights), _GROUP)).cumsum(dtype=np.float64)
    target = share * sums[-1]
    group = int(sums[:-1].searchsorted(target, "right"))
    own = weights[group * _GROUP :][:_GROUP].cumsum(dtype=np.float64)
    within = own[:-1].searchsorted(target - (sums[group - 1] if group else 0), "right")
    return group * _GROUP + int(within)
