"""The seven kinds of node in ONNX's trees, as the one comparison of `graph.formulas.trees`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from treadle.graph.formulas.trees import Trees
from treadle.ir.dtypes import Array

#: In the order of their numbers.
MODES = tuple(f"BRANCH_{x}" for x in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"))
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, MEMBER = range(len(MODES))


def as_comparisons(trees: Trees, modes: Array, members: Mapping[int, Array]) -> Trees:
    """In `trees`, a branch's first child is for when its mode holds. `members` are by branch."""
    values = trees.thresholds
    is_turned = (np.isin(modes, (_GTE, _GT)) & ~np.isnan(values))[:, None]
    compared = replace(
        trees,
        children=np.where(is_turned, trees.children[:, ::-1], trees.children),
        thresholds=np.where(np.isin(modes, (_LT, _GTE)), _below(values), values),
        is_nan_first=trees.is_nan_first ^ is_turned[:, 0],
    )
    sets = np.flatnonzero(modes >= _EQ).tolist()
    if not sets:
        return compared
    searches = _Searches(compared)
    for branch in sets:
        inside, outside = trees.children[branch].tolist()
        has_nan = bool(trees.is_nan_first[branch])
        if modes[branch] == _NEQ:
            inside, outside, has_nan = outside, inside, False
        found = members.get(branch, values[branch : branch + 1])
        searches.replace(branch, found, has_nan, inside, outside)
    return searches.trees()


def _below(values: Array) -> Array:
    """What is at most this is less than the value."""
    return np.where(values == -np.inf, np.nan, np.nextafter(values, -np.inf))


class _Searches:
    """Turns tests for members of a set into binary searches, in which NaN always goes first."""

    def __init__(self, trees: Trees) -> None:
        self._trees = trees
        self._features: list[int] = trees.features.tolist()
        self._thresholds: list[float] = trees.thresholds.tolist()
        self._children: list[list[int]] = trees.children.tolist()
        self._is_nan_first: list[bool] = trees.is_nan_first.tolist()

    def replace(self, branch: int, values: Array, has_nan: bool, inside: int, outside: int) -> None:
        # No number is at most NaN, so that bound parts NaN from the numbers.
        bounds, ends = [math.nan], [inside if has_nan else outside, outside]
        for value in sorted({x for x in values.tolist() if x == x}):
            bounds += [math.nextafter(value, -math.inf) if value > -math.inf else math.nan, value]
            ends += [inside, outside]
        if not has_nan and len(bounds) > 1:
            del bounds[0], ends[0]
        self._search(branch, bounds, ends)

    def trees(self) -> Trees:
        return replace(
            self._trees,
            features=np.array(self._features),
            thresholds=np.array(self._thresholds),
            children=np.array(self._children),
            is_nan_first=np.array(self._is_nan_first),
        )

    def _search(self, branch: int, bounds: Sequence[float], ends: Sequence[int]) -> None:
        """What is at most `bounds[n]`, and no earlier one, goes to `ends[n]`."""
        middle = len(bounds) // 2
        halves = (bounds[:middle], ends[: middle + 1]), (bounds[middle + 1 :], ends[middle + 1 :])
        self._thresholds[branch], self._is_nan_first[branch] = bounds[middle], True
        self._children[branch] = [self._half(self._features[branch], *each) for each in halves]

    def _half(self, feature: int, bounds: Sequence[float], ends: Sequence[int]) -> int:
        if not bounds:
            return ends[0]
        branch = len(self._features)
        self._features.append(feature)
        self._thresholds.append(math.nan)
        self._children.append([])
        self._is_nan_first.append(True)
        self._search(branch, bounds, ends)
        return branch
