"""Lowers one stage of a kernel, as each of its threads sees it.

A bound loop is no loop: its position is the thread's own from the start. A thread that has no
part in a stage still runs it as far as the last barrier, and only then tests its limits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Const, Expr, Type
from treadle.schedule.compute import Values
from treadle.schedule.lower import MOST_ACCUMULATORS, Lowering, Place, Positions, Reader, Writer
from treadle.schedule.nest import Loop
from treadle.schedule.refusals import refusal
from treadle.schedule.workgroup import Team


@frozen
class WaveTile:
    """A matrix instruction that stands for the loops from `depth` on. No tile is partial."""

    depth: int
    limits: tuple[Index, ...]
    term_limits: tuple[Index, ...]
    #: Of one lane's sums.
    sums: Type
    multiply: Callable[[Positions, Expr], Expr]
    store: Callable[[Positions, Expr], None]


class ThreadLowering(Lowering):
    def across(
        self, teams: Sequence[Team], identities: Values, storing: Shape, has_initial: bool
    ) -> None:
        """A reduction of which each member of some teams has a part.

        None of `storing` is negative in a thread that stores the result. With `has_initial`, the
        reduction starts from something other than its identity.
        """
        reduction = self.compute.reduction
        assert reduction

        def store(place: Place, values: Values) -> None:
            if has_initial:
                values = reduction.combine(self._initial(place), values)
            self._store(place, [self.b.let(each) for each in values])

        def finish(place: Place, values: Values) -> None:
            for team in teams:
                values = team.reduce(values, reduction.combine)
            self.walk((), place.limited(self.limits + storing), lambda p: store(p, values))

        self._in_registers(self.loops, identities, self._step, finish)

    def by_waves(self, tile: WaveTile) -> None:
        self.limits += tile.limits
        self.term_limits += tile.term_limits

        def step(place: Place, read: Reader, write: Writer) -> None:
            write(place, [tile.multiply(place.at, *read(place))])

        def finish(place: Place, values: Values) -> None:
            self.walk((), place.limited(self.limits), lambda p: tile.store(p.at, *values))

        self._in_registers(self.loops[: tile.depth], [Const(tile.sums, 0)], step, finish)

    def _in_registers(
        self,
        loops: Sequence[Loop],
        initial: Values,
        step: Callable[[Place, Reader, Writer], None],
        finish: Writer,
    ) -> None:
        """A reduction in which every thread reaches each `finish`, whatever its limits."""
        loops = [replace(x, mark=None) if x.kind == "vectorize" else x for x in loops]
        first = next((n for n, x in enumerate(loops) if self._is_reduced(x)), len(loops))
        tile = [x for x in loops[first:] if not x.axis.is_reduction and x.extent != 1]
        b, count = self.b, ix.product(loop.extent for loop in tile)
        if not isinstance(count, int) or count > MOST_ACCUMULATORS:
            cause = f"Each thread would hold {count} partial results."
            remedy = "Reorder the reduction loops to be inside the others."
            raise refusal(f"reduce {self.nest.stage.name} across threads", cause, remedy, b.source)

        def reduce(place: Place) -> None:
            load, write = self._totals(tile, [each.type for each in initial])

            def read(place: Place) -> Values:
                return [b.let(each) for each in load(place)]

            self._aside(tile, place, lambda p: write(p, initial))
            limited = place.limited(self.limits + self.term_limits)
            self.walk(loops[first:], limited, lambda p: step(p, read, write))
            self._aside(tile, place, lambda p: finish(p, read(p)))

        self.walk(loops[:first], self.start, reduce)

    def _is_reduced(self, loop: Loop) -> bool:
        return loop.reduces or (loop.axis.is_reduction and loop.symbol in self.start.at)
