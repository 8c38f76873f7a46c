"""Reads from Tensile's parameters how a workgroup covers its tile."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from treadle.frozen import frozen

#: Values by Tensile's names. Lists are tuples, and a map is a tuple of its pairs.
Parameters: TypeAlias = Mapping[str, Any]
Pair: TypeAlias = tuple[int, int]


class RejectedError(Exception):
    """These parameters make no kernel, for the reason given."""


@frozen
class Geometry:
    """How a workgroup covers its tile, in pairs of (M, N)."""

    #: M, N, K and the blocks, or nothing.
    instruction: tuple[int, ...]
    tile: Pair
    repeats: Pair
    grid: Pair
    local_split: int
    depth: int


def stagger_steps(given: Parameters, step_bytes: int) -> int:
    """The steps between two starting places. Tensile rounds them up to a power of two."""
    steps = -(-given.get("StaggerUStride", 256) // step_bytes)
    return 1 << max(steps - 1, 0).bit_length()


def geometry(given: Parameters) -> Geometry:
    numbers = given.get("MatrixInstruction", ())
    *group, split = given.get("WorkGroup", (16, 16, 1))
    if split not in (1, wanted := given.get("LocalSplitU", split)):
        raise RejectedError(f"LocalSplitU is {wanted}, but WorkGroup's third number is {split}")
    macro = given.get("MacroTile") or (given.get("MacroTile0", 0), given.get("MacroTile1", 0))
    unit, repeats, grid = _spread(given, numbers, (group[0], group[1]))

    def share(other: Pair) -> Pair:
        return macro[0] // (unit[0] * other[0]), macro[1] // (unit[1] * other[1])

    if all(macro) and len(numbers) != 9:
        if "ThreadTile" not in given:
            repeats = share(grid)
        elif "WorkGroup" not in given and all(repeats):
            grid = share(repeats)
    tile = unit[0] * repeats[0] * grid[0], unit[1] * repeats[1] * grid[1]
    if all(macro) and tile != macro:
        raise RejectedError(
            f"MacroTile is {macro[0]}x{macro[1]}, but the threads cover {tile[0]}x{tile[1]}"
        )
    depth = given.get("DepthU", -1)
    if depth < 1:
        depth = math.lcm(16, wanted * (numbers[2] if numbers else 1))
    return Geometry(numbers[:4], tile, repeats, grid, wanted, depth)


def _spread(given: Parameters, numbers: tuple[int, ...], group: Pair) -> tuple[Pair, Pair, Pair]:
    """What one thread or instruction makes, how often, and how many threads or waves do so."""
    high, wide = given.get("ThreadTile", (4, 4))
    if not numbers:
        return (1, 1), (high, wide), group
    m, n, _, blocks = numbers[:4]
    blocks_down = min(numbers[4] if len(numbers) == 9 else max(group[0] // m, 1), blocks)
    unit = m * blocks_down, n * (blocks // blocks_down)
    if len(numbers) == 9:
        return unit, (numbers[5], numbers[6]), (numbers[7], numbers[8])
    if "ThreadTile" in given and wide % n:
        raise RejectedError(f"ThreadTile's second number, {wide}, is not a multiple of {n}")
    waves, rest = divmod(group[0] * group[1], given.get("WavefrontSize", 64))
    down = min(max(group[0] // unit[0], 1), waves)
    if rest or waves % down:
        raise RejectedError(f"a WorkGroup of {group[0]}x{group[1]} is not a grid of whole waves")
    return unit, (high, max(wide // n, 1)), (down, waves // down)
