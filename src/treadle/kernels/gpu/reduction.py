"""Any reduction on a GPU, which includes the products and windows that have no template.

Where a result's terms lie side by side, a team of neighbouring threads reads them as a row. Where
the terms of neighbouring results do, neighbouring threads take a column each, and a team divides a
column only if there are too few columns to keep the GPU busy.
"""

from __future__ import annotations

from collections.abc import Callable

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels.frame import Frame
from treadle.kernels.gpu import grid
from treadle.kernels.gpu.access import along, contiguity, map_lanes, vector_width
from treadle.kernels.sums import Totals, reduce_in_turn
from treadle.loops.vectorize import accumulator
from treadle.schedule.compute import Compute, Reduction
from treadle.schedule.workgroup import Team

#: A row with fewer terms than this is left to one thread, which reads less than a line.
SHORTEST_SHARED_ROW = 8


def job(frame: Frame, compute: Compute) -> grid.Job:
    assert isinstance(compute.reduction, Reduction)
    operation, dtype = compute.reduction.operation, frame.result.dtype
    shape, terms, minor = compute.shape, compute.reduction.shape, frame.group.minor[frame.result]
    rank, results = len(shape), ix.product(shape)
    length = grid.likely_length(results, ix.product(terms))

    def term(at: Shape) -> Expr:
        return compute.terms(at[:rank], at[rank:])[0]

    def reduce_alone(at: Shape) -> None:
        total = reduce_in_turn(frame.b, operation, dtype, terms, lambda r: term((*at, *r)))
        compute.store(at, total)

    def reduce_together(team: Team, at: Shape, is_wanted: Expr | None) -> None:
        """The members take turns along axis `inner` of the terms, `lanes` terms at a time."""
        vectors = along(terms, inner, terms[inner] // lanes)

        def of_vector(flat: Index) -> Expr:
            r = grid.unravel(flat, vectors, inner)
            first = r[inner] * lanes
            vector = map_lanes(frame, lanes, first, lambda i: term((*at, *along(r, inner, i))))
            return ex.reduce_lanes(operation, vector)

        total = reduce_by_team(team, operation, dtype, ix.product(vectors), of_vector)
        with frame.b.if_(ex.both(is_wanted, ex.less(team.member, 1))):
            compute.store(at, total)

    scores = contiguity(frame, (*shape, *terms), term)
    inner = max(range(len(terms)), key=lambda axis: (scores[rank + axis], axis))
    is_row = scores[rank + inner] > scores[minor] and grid.estimate(length) >= SHORTEST_SHARED_ROW
    lanes = vector_width(frame, (*shape, *terms), rank + inner, term) if is_row else 1
    if is_row:
        layout = grid.teams_along_rows(frame, results, length // lanes)
    else:
        layout = grid.teams_down_columns(results, length)
    if layout[0] == 1:
        return grid.for_each(frame, shape, minor, reduce_alone)
    return grid.one_team_each(frame, shape, minor, layout, reduce_together)


def reduce_by_team(
    team: Team, operation: str, dtype: DType, extent: Index, term: Callable[[Index], Expr]
) -> Expr:
    """Gives every member the terms of `range(extent)` combined. The members take turns."""
    b, turns = team.b, ix.ceildiv(extent, team.size)
    total = accumulator(b, operation, dtype)
    with Totals(b, [total], turns, operation).loop("turn", turns) as turn:
        position = turn * team.size + team.member
        with b.if_(None if extent % team.size == 0 else ex.less(position, extent)):
            element = term(b.symbol(position, "position", 0, extent - 1))
            b.assign(total, ex.apply(operation, total, element))
    return team.reduce_by(operation, total)
