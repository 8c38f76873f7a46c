"""Expands parameters that have several values into the solutions that they stand for."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from typing import Any, TypeAlias

from treadle.gemm.formats import parameters
from treadle.gemm.formats.document import Node
from treadle.gemm.formats.source import Candidate, Source

MAX_SOLUTIONS = 100_000

#: Alternatives, each of which sets some parameters.
Axis: TypeAlias = list[dict[str, Node]]


def axis_of(name: str, node: Node) -> Axis:
    """One value may stand for a list of one."""
    parameters.check_name(name, node)
    values = node.one_or_many()
    if name in parameters.LISTS and not any(isinstance(each.value, list) for each in values):
        values = [node]
    if not values or node.value is None:
        raise node.error(f"{name} has no values. Give it one, or leave it out.")
    return [{name: each} for each in values]


def expand(axes: list[Axis], node: Node, source: Source, is_batched: bool) -> list[Candidate]:
    earlier = sum(each.count for request in source.requests for each in request.candidates)
    if (count := earlier + math.prod(map(len, axes))) > MAX_SOLUTIONS:
        raise node.error(
            f"the fork space has {count:,} solutions, and the limit for a file is "
            f"{MAX_SOLUTIONS:,}. Give the parameters fewer values."
        )
    names = {name for axis in axes for each in axis for name in each}
    source.unused |= names - parameters.USED.keys()
    counted = [_count_alike(axis, is_batched).items() for axis in axes]
    candidates = []
    for choice in itertools.product(*counted):
        values = {name: value for pairs, _ in choice for name, value in pairs}
        varied = [pairs for (pairs, _), axis in zip(choice, counted, strict=True) if len(axis) > 1]
        words = [f"{name}={_show(value)}" for pairs in varied for name, value in pairs]
        label = " ".join([node.place, *words])
        candidates.append(Candidate(values, label, math.prod(n for _, n in choice)))
    return candidates


def _count_alike(axis: Axis, is_batched: bool) -> Counter[tuple[tuple[str, Any], ...]]:
    return Counter(tuple(parameters.read_used(each, is_batched).items()) for each in axis)


def _show(value: object) -> str:
    return f"[{','.join(map(_show, value))}]" if isinstance(value, tuple) else str(value)
