"""Products by the weights of `graph.blocks`: a kernel for few rows, and one for many."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from treadle.graph import nodes as g
from treadle.ir import index as ix
from treadle.ir.index import Index
from treadle.kernels.frame import Frame
from treadle.kernels.gpu.blocks import streaming, tiled
from treadle.kernels.group import Group

#: Up to this many rows, reading the weights again for every few costs less than a tile's waste.
MOST_STREAMED = 32


def kernels_for(group: Group) -> list[tuple[str, Callable[[Frame], None]]]:
    """Each that the number of rows may call for. In any run, all but one have no workgroups.

    As branches of one kernel, one row would be left with the occupancy of many.
    """
    if not isinstance(group.root.op, g.Project):
        return []
    rows = ix.product(group.root.outputs[0].shape[:-1])
    at_once = 2 if ix.at_most(rows, 2) else 4

    def exceeds(count: int) -> Index:
        return ix.minimum(ix.maximum(rows - count, 0), 1)

    ranges: list[tuple[str, Callable[..., None], Index]] = [
        ("project_row", partial(streaming.build, rows=1), 1 - exceeds(1)),
        (
            "project_rows",
            partial(streaming.build, rows=at_once),
            exceeds(1) - exceeds(MOST_STREAMED),
        ),
        ("project", tiled.build, exceeds(MOST_STREAMED)),
    ]
    return [(name, partial(build, wanted=wanted)) for name, build, wanted in ranges if wanted != 0]
