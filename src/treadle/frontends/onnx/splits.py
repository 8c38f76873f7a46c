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
    if not (modes >= _EQ).any():
        return compared
    searches, (is_continued, is_inner) = _Searches(compared), _chains(trees, modes)
    for branch in np.flatnonzero((modes >= _EQ) & ~is_inner).tolist():
        chain = [branch]
        while is_continued[chain[-1]]:
            chain.append(trees.children[chain[-1], 1])
        inside, outside = trees.children[chain[-1]].tolist()
        has_nan = bool(trees.is_nan_first[chain].any())
        if modes[branch] == _NEQ:
            inside, outside, has_nan = outside, inside, False
        searches.replace(branch, members.get(branch, values[chain]), has_nan, inside, outside)
    return searches.trees()


def _chains(trees: Trees, modes: Array) -> tuple[Array, Array]:
    """Before opset 5, a set is a chain of tests for equality that lead to one child.

    Gives the branches whose chain goes on, and those with which it does. No other way leads to the
    latter, so a chain that is entered has an end.
    """
    ways_in = np.append(trees.children, trees.roots)
    parents = np.bincount(ways_in[ways_in >= 0], minlength=len(modes))
    first, second = trees.children.T
    after = np.maximum(second, 0)
    is_continued = (modes == _EQ) & (second >= 0) & (modes[after] == _EQ) & (parents[after] == 1)
    is_continued &= (trees.features[after] == trees.features) & (first[after] == first)
    return is_continued, np.isin(np.arange(len(modes)), second[is_continued])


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
