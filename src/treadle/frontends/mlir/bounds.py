"""Refuses, at compile time, an access of the host's that is sure to be out of bounds."""

from __future__ import annotations

from collections.abc import Mapping

from treadle.frontends.mlir.unit import Unit
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.index import Index, Symbol


def check_bounds(unit: Unit, block: ir.Block, lasts: Mapping[Symbol, int]) -> None:
    """`lasts` has the last value of each loop around the block. A branch may be a guard."""
    for each in block:
        if isinstance(each, ir.For) and isinstance(each.stop, int):
            check_bounds(unit, each.body, {**lasts, each.variable: each.stop - 1})
        elif access := unit.accesses.get(each.value if isinstance(each, ir.Let) else each):
            for axis, (index, size) in enumerate(
                zip(access.indices, access.memref.shape, strict=True)
            ):
                for value in _extremes(index, lasts):
                    if value < 0 or ix.at_most(size, value):
                        cause = f"index {axis} reaches {value}, and that axis has size {size}"
                        raise access.location.error(cause, "Keep it from 0 to below the size.")


def _extremes(index: Index, lasts: Mapping[Symbol, int]) -> list[int]:
    """Values that the index is sure to take."""
    if not ix.symbols_of(index) <= lasts.keys():
        return []
    start = dict.fromkeys(lasts, 0)
    base = ix.evaluate(index, start)
    rises = {x: ix.evaluate(index, start | {x: last}) > base for x, last in lasts.items()}
    corners = [{x: last * (rises[x] == up) for x, last in lasts.items()} for up in (False, True)]
    return [ix.evaluate(index, corner) for corner in corners]
