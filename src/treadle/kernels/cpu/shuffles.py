"""Rearranges the lanes of several vectors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from treadle.ir import expr as ex
from treadle.ir.nodes import Expr


def picked(vectors: Sequence[Expr], positions: Iterable[int]) -> Expr:
    """The vector of some elements of `vectors`, laid end to end."""
    count = vectors[0].type.lanes
    wanted = [divmod(position, count) for position in positions]
    first, *others = sorted({number for number, _ in wanted})
    result, order = vectors[first], tuple(lane for _, lane in wanted)
    if order != tuple(range(count)):
        result = ex.shuffle(result, result, order)
    for number in others:
        taken = (count + lane if n == number else own for own, (n, lane) in enumerate(wanted))
        result = ex.shuffle(result, vectors[number], tuple(taken))
    return result
