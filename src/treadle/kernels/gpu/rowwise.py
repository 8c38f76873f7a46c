"""Softmax and normalization on a GPU: a team of threads for each row. Halves are widened."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.ir.operations import identity
from treadle.kernels.frame import Frame
from treadle.kernels.gpu import grid
from treadle.kernels.gpu.access import along, contiguity, map_lanes, vector_width, write_lanes
from treadle.kernels.gpu.reduction import reduce_by_team
from treadle.schedule.workgroup import Team

#: The elements of a row that one thread may hold in registers.
MOST_HELD = 32


def softmax(frame: Frame) -> None:
    b, function = frame.b, "exp_flush" if frame.machine.math == "fast" else "exp"

    def transform(row: _Row) -> None:
        largest = row.reduce("max")
        row.replace(lambda x: ex.apply(function, ex.sub(x, largest)))
        scale = b.let(ex.apply("div", 1, row.reduce("add")), "scale")
        row.replace(lambda x: ex.mul(x, scale))

    _each_row(frame, transform)


def normalize(frame: Frame) -> None:
    """Two sums, because the mean of squares less the square of the mean can lose every digit."""
    b, op = frame.b, frame.node.op
    assert isinstance(op, g.Normalize)
    length = ex.convert(ex.as_expr(frame.result.shape[-1]), DType.f32)

    def centre(row: _Row) -> None:
        mean = b.let(ex.apply("div", row.reduce("add"), length), "mean")
        row.replace(lambda x: ex.sub(x, mean))

    def transform(row: _Row) -> None:
        if op.centered:
            centre(row)
            if not row.is_held:  # A long sum's rounding would be all that is left of a flat row.
                centre(row)
        variance = ex.apply("div", row.reduce("add", lambda x: ex.mul(x, x)), length)
        scale = b.let(ex.apply("div", 1, ex.apply("sqrt", ex.add(variance, op.epsilon))), "scale")
        row.replace(lambda x: ex.mul(x, scale))

    _each_row(frame, transform)


def _each_row(frame: Frame, transform: Callable[[_Row], None]) -> None:
    (x,), last = frame.node.inputs, len(frame.result.shape) - 1
    rows, length = along(x.shape, last, 1), x.shape[last]
    scores = contiguity(frame, x.shape, partial(frame.read, x))
    minor = max(range(last + 1), key=lambda axis: (scores[axis], axis))
    if minor == last:
        lanes = vector_width(frame, x.shape, last, lambda i: frame.write(i, frame.read(x, i)))
        layout = grid.teams_along_rows(frame, ix.product(rows), length // lanes)
    else:
        lanes, layout = 1, grid.teams_down_columns(ix.product(rows), length)

    def run(team: Team, at: Shape, is_wanted: Expr | None) -> None:
        row = _Row(frame, team, at, lanes)
        transform(row)
        with frame.b.if_(is_wanted):
            row.write()

    grid.launch(frame, grid.one_team_each(frame, rows, minor, layout, run))


class _Row:
    """A row that a team changes step by step, in vectors of `lanes`.

    A short row of fixed length is read once, and stays in registers. Any other is read and changed
    again whenever its elements are needed.
    """

    def __init__(self, frame: Frame, team: Team, at: Shape, lanes: int) -> None:
        self._frame, self._team, self._at, self._lanes = frame, team, at[:-1], lanes
        self._vectors = frame.result.shape[-1] // lanes
        self._steps: list[Callable[[Expr], Expr]] = []
        #: For each vector that this thread holds: its position, whether it exists, and its value.
        self._held: list[tuple[Index, Expr | None, Expr]] = []
        if isinstance(self._vectors, int) and self._vectors * lanes <= MOST_HELD * team.size:
            for first in range(0, self._vectors, team.size):
                wanted, last = first + team.member, self._vectors - 1
                position = frame.b.symbol(ix.minimum(wanted, last), "position", 0, last)
                self._held.append((position, ex.less(wanted, last + 1), self._read(position)))

    @property
    def is_held(self) -> bool:
        return bool(self._held)

    def replace(self, change: Callable[[Expr], Expr]) -> None:
        self._steps.append(change)
        self._held = [(at, exists, self._frame.b.let(change(x))) for at, exists, x in self._held]

    def reduce(self, operation: str, term: Callable[[Expr], Expr] = lambda x: x) -> Expr:
        dtype = DType.f32
        start = ex.as_expr(identity(operation, dtype), dtype)

        def combined(vector: Expr) -> Expr:
            return ex.reduce_lanes(operation, term(vector))

        if self.is_held:
            terms = [ex.select(exists, combined(x), start) for _, exists, x in self._held]
            return self._team.reduce_by(operation, reduce(partial(ex.apply, operation), terms))
        return reduce_by_team(
            self._team, operation, dtype, self._vectors, lambda at: combined(self._read(at))
        )

    def write(self) -> None:
        def store(position: Index, vector: Expr) -> None:
            write_lanes(self._frame, (*self._at, position * self._lanes), len(self._at), vector)

        if not self.is_held:
            self._team.share_out(self._vectors, lambda at: store(at, self._read(at)))
        for position, exists, vector in self._held:
            with self._frame.b.if_(exists):
                store(position, vector)

    def _read(self, position: Index) -> Expr:
        frame, (x,), first = self._frame, self._frame.node.inputs, position * self._lanes
        vector = map_lanes(frame, self._lanes, first, lambda i: frame.read(x, (*self._at, i)))
        vector = frame.b.let(ex.convert(vector, DType.f32))
        for change in self._steps:
            vector = frame.b.let(change(vector))
        return vector
