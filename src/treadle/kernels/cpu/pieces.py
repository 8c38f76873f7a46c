"""Sees any filter as a small one of two dimensions, with more channels.

A volume's filter is cut into its planes, and a long one into runs of taps. The last run overlaps
the one before it, and they each take half of a shared tap. Zeros at the end would reach beyond the
window, and make NaN of an infinity.
"""

from __future__ import annotations

import math

import numpy as np

from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir.dtypes import Array
from treadle.ir.index import Index, Shape
from treadle.kernels.cpu.toom_cook import MOST_POINTS


@frozen
class Pieces:
    #: The taps of the filter and of a piece, along each axis.
    whole: tuple[int, ...]
    each: tuple[int, ...]

    @staticmethod
    def of(taps: tuple[int, ...]) -> Pieces:
        """In runs that take the fewest multiplications for an output."""

        def run(size: int) -> int:
            best = min((4, 3), key=lambda n: -(-size // n) / (MOST_POINTS + 1 - n))
            return size if size < MOST_POINTS else best

        return Pieces(taps, (*(1 for _ in taps[:-2]), *map(run, taps[-2:])))

    @property
    def taps(self) -> tuple[int, int]:
        return self.each[-2], self.each[-1]

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(-(-size // run) for size, run in zip(self.whole, self.each, strict=True))

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    @property
    def are_runs(self) -> bool:
        return self.taps != self.whole[-2:]

    def first_tap(self, piece: Index) -> Shape:
        axes = zip(ix.unravel(piece, self.grid), self.whole, self.each, strict=True)
        return tuple(ix.minimum(n * run, size - run) for n, size, run in axes)

    def arrange(self, weights: Array) -> Array:
        """As [filters, pieces * channels, *taps]."""
        if self.count == 1:
            return weights.reshape(*weights.shape[:2], *self.taps)
        shares, cuts = np.zeros(self.whole, weights.dtype), []
        for piece in range(self.count):
            runs = zip(self.first_tap(piece), self.each, strict=True)
            cuts.append(tuple(slice(first, first + run) for first, run in runs))
        for cut in cuts:
            shares[cut] += 1
        if self.are_runs:
            weights = weights / shares
        return np.stack([weights[:, :, *cut] for cut in cuts], 1).reshape(
            len(weights), -1, *self.taps
        )
