"""Rotary embeddings: how fast each pair of a head's elements turns, and the ways to slow them."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from treadle.errors import ModelError
from treadle.frozen import frozen
from treadle.ir.dtypes import Array

#: Far more than any model has. It bounds what a damaged setting can cost.
_MOST_ELEMENTS = 1 << 16


@frozen(eq=False)
class Rotary:
    #: f32, in radians a token.
    frequencies: Array
    #: What each turned element is multiplied by.
    magnitude: float = 1.0
    #: If not 0, the `long_frequencies` hold for a context of more than so many tokens.
    short_context: int = 0
    long_frequencies: Array | None = None

    def slowed(self, factors: float | Array) -> Rotary:
        """By one factor, which is linear scaling, or by one for each pair."""
        if np.shape(factors) not in ((), self.frequencies.shape) or not np.all(factors > 0):
            pairs = len(self.frequencies)
            raise ModelError(f"rotary scaling needs a positive factor for each of {pairs} pairs")
        return replace(self, frequencies=(self.frequencies / factors).astype(np.float32))

    def blended(self, factor: float, shares: Array) -> Rotary:
        """Each pair is slowed by `factor` as far as its share, from 0 to 1, says."""
        shares = np.clip(shares, 0, 1)
        return self.slowed(1 / (1 - shares + shares / factor))

    def scaled(self, magnitude: float) -> Rotary:
        return replace(self, magnitude=self.magnitude * magnitude)


def plain(base: float, elements: int) -> Rotary:
    if elements % 2 or not 0 < elements <= _MOST_ELEMENTS or base <= 1:
        raise ModelError(f"{elements} elements cannot be rotated in pairs, with the base {base}")
    exponents = np.arange(0, elements, 2, dtype=np.float32) / np.float32(elements)
    return Rotary(1 / np.float32(base) ** exponents)


def llama3(rotary: Rotary, factor: float, context: int, low: float, high: float) -> Rotary:
    """Pairs that turn under `low` times in the original context slow down; over `high`, not."""
    turns = rotary.frequencies.astype(np.float64) * context / (2 * math.pi)
    return rotary.blended(factor, (high - turns) / max(high - low, 1e-9))


def yarn(
    base: float,
    elements: int,
    factor: float,
    context: int,
    fast: float,
    slow: float,
    whole_pairs: bool = True,
) -> Rotary:
    """As `llama3`, but the blend is linear in the pair's number. See also `yarn_magnitude`."""
    rotary = plain(base, elements)
    first, last = (
        elements * math.log(context / (turns * 2 * math.pi)) / (2 * math.log(base))
        for turns in (fast, slow)
    )
    if whole_pairs:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, elements - 1)
    return rotary.blended(factor, (np.arange(elements // 2) - first) / (last - first or 1e-3))


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def longrope(rotary: Rotary, short: Array, long: Array, context: int) -> Rotary:
    slow = rotary.slowed(long).frequencies
    return replace(rotary.slowed(short), short_context=context, long_frequencies=slow)
