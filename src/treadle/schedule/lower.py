"""Lowers a scheduled computation to loop IR.

A limit on the iterations becomes the extent of the last loop that it depends on, or else a guard.
Where limits may cut unrolled, vectorized or tensorized loops short, one test picks between clean
code for a full tile and ordinary loops for the edge.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import field, replace
from typing import TypeAlias

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.builder import Builder
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Expr, Type
from treadle.loops.vectorize import vector_tile
from treadle.schedule.compute import Compute, Values
from treadle.schedule.nest import Loop, Nest
from treadle.schedule.ranges import span

#: Where each loop that is open has got to.
Positions: TypeAlias = Mapping[Symbol, Index]

#: Partial results beyond this many would not fit any machine's registers. Each unrolled
#: copy has its own on the stack, so those are limited too.
MOST_ACCUMULATORS = 2048
#: Unrolled loops that would repeat a statement more often than this stay loops.
MOST_COPIES = 1024


@frozen
class Tensorized:
    """Code that stands for a full tile of the loops from `depth` on."""

    depth: int
    #: None is negative where the tile has all its elements, and where it has all its terms.
    limits: tuple[Index, ...]
    term_limits: tuple[Index, ...]
    body: Callable[[Positions], None] | None
    reset: Callable[[Positions], None] | None
    update: Callable[[Positions], None] | None


@frozen
class Surroundings:
    """What a nest needs from the function that it is part of."""

    #: Opens a parallel or bound loop, given its stop and start, as `Builder.loop` does a plain one.
    spread: Callable[[Loop, Index, Index], AbstractContextManager[Index]]
    #: Of the target's vectors. With 1, a loop that was to be vectorized runs in turn.
    lanes: int = 1
    #: Builds what belongs at the top of a loop's body. It is told how often that is repeated.
    enter: Callable[[Loop, Positions, int], None] = lambda loop, at, copies: None
    tensorized: Tensorized | None = None
    #: None is negative in a GPU's thread that has elements to compute, and that has terms to add.
    limits: tuple[Index, ...] = ()
    term_limits: tuple[Index, ...] = ()


@frozen
class Place:
    """A point inside some loops."""

    at: Positions = field(default_factory=dict)
    #: Those that no extent or guard has enforced yet.
    limits: tuple[Index, ...] = ()
    #: The symbol of the vectorized loop that is open.
    lane: Symbol | None = None
    copies: int = 1
    is_edge: bool = False
    #: In loops that only set or move partial results, and so need nothing that others compute.
    is_aside: bool = False
    #: The last loop ahead at whose top all of a workgroup's threads must arrive, and the limits
    #: that may not be enforced until then.
    meeting: Symbol | None = None
    held: tuple[Index, ...] = ()

    def limited(self, limits: tuple[Index, ...]) -> Place:
        if self.meeting is None:
            return replace(self, limits=self.limits + limits)
        return replace(self, held=self.held + limits)

    def released(self) -> Place:
        return replace(self, limits=self.limits + self.held, meeting=None, held=())

    def resolve(self, indices: Iterable[Index]) -> Shape:
        return tuple(ix.substitute(index, self.at) for index in indices)


Body: TypeAlias = Callable[[Place], None]
Reader: TypeAlias = Callable[[Place], Values]
Writer: TypeAlias = Callable[[Place, Values], None]


class Lowering:
    def __init__(
        self, compute: Compute, nest: Nest, b: Builder, around: Surroundings, start: Place
    ) -> None:
        """`start` has the positions of other stages' loops around this one, and of bound loops."""
        self.compute, self.nest, self.b, self.around, self.start = compute, nest, b, around, start
        self.loops = [replace(x, extent=1) if x.symbol in start.at else x for x in nest.loops]
        limits, term_limits = nest.limits()
        self.limits, self.term_limits = limits + around.limits, term_limits + around.term_limits
        self.symbols = {loop.symbol for loop in nest.loops}
        self.rigid = {loop.symbol for loop in nest.loops if loop.is_rigid}

    def run(self) -> None:
        place = self.start.limited(self.limits)
        if self.around.tensorized:
            self.tensorize(self.around.tensorized, place)
        else:
            self.whole(self.loops, place)

    def whole(self, loops: Sequence[Loop], place: Place) -> None:
        """Computes the elements that these loops cover, from start to finish."""
        if self.compute.reduction is None:
            self.walk(loops, place, lambda p: self._store(p, self._terms(p)))
            return
        outer, inner = _at_first_reduction(loops)

        def reduce(place: Place) -> None:
            if _held_from(inner, place) == 0:
                self._accumulate(inner, place, is_whole=True)
            else:
                self._reset(inner, place)
                self._update(inner, self._with_terms(place))

        self.walk(outer, place, reduce)

    def tensorize(self, tile: Tensorized, place: Place) -> None:
        around, inside = self.loops[: tile.depth], self.loops[tile.depth :]
        outer, between = _at_first_reduction(around)
        limits = tile.limits + tile.term_limits

        def either(
            limits: Sequence[Index],
            fast: Callable[[Positions], None] | None,
            plain: Callable[[Sequence[Loop], Place], None],
        ) -> Body:
            if fast is None:
                return lambda p: plain(inside, p)
            return lambda p: self._branch(
                p.resolve(limits),
                lambda: fast(p.at),
                lambda: plain(inside, replace(p, is_edge=True)),
            )

        def in_parts(place: Place) -> None:
            self._aside(between, place, either(tile.limits, tile.reset, self._reset))
            self.walk(between, self._with_terms(place), either(limits, tile.update, self._update))

        is_whole = tile.body and not between
        self.walk(outer, place, either(limits, tile.body, self.whole) if is_whole else in_parts)

    def walk(self, loops: Sequence[Loop], place: Place, body: Body) -> None:
        due = [limit for limit in place.limits if not self._unopened(limit, place)]
        place = replace(place, limits=tuple(each for each in place.limits if each not in due))
        condition = _holds(place.resolve(due))
        if condition is ex.FALSE:
            return
        with self.b.if_(condition):
            if not loops:
                body(place)
            elif loops[0].symbol in self.start.at:
                self._iterate(loops, place, body)
            elif loops[0].is_rigid:
                self._full_or_edge(place, lambda p: self._loop(loops, p, body))
            else:
                self._loop(loops, place, body)

    def _aside(self, loops: Sequence[Loop], place: Place, body: Body) -> None:
        """Visits each element once."""
        spatial = [loop for loop in loops if not loop.axis.is_reduction]
        self.walk(spatial, replace(place.released(), is_aside=True), body)

    def _loop(self, loops: Sequence[Loop], place: Place, body: Body) -> None:
        b, loop = self.b, loops[0]
        start, stop, place = self._range(loop, place)
        count = stop - start

        def iterate(position: Index, place: Place = place) -> None:
            self._iterate(loops, replace(place, at={**place.at, loop.symbol: position}), body)

        def in_lanes(offset: Index) -> None:
            iterate(start + offset, replace(place, lane=loop.symbol))

        if ix.at_most(count, 0):
            return
        if loop.kind == "unroll" and isinstance(count, int) and count * place.copies <= MOST_COPIES:
            for offset in range(count):
                iterate(start + offset, replace(place, copies=count * place.copies))
        elif loop.kind == "vectorize" and self.around.lanes > 1 and place.lane is None:
            vector_tile(b, ix.maximum(count, 0), self.around.lanes, in_lanes)
        else:
            is_spread = loop.kind in ("parallel", "bind") and place.lane is None
            with (
                self.around.spread(loop, stop, start)
                if is_spread
                else b.loop(loop.axis.name, stop, start)
            ) as position:
                iterate(position)

    def _iterate(self, loops: Sequence[Loop], place: Place, body: Body) -> None:
        """The body of the first loop, which is open."""
        if not place.is_aside:
            self.around.enter(loops[0], place.at, place.copies)
        self.walk(loops[1:], place.released() if loops[0].symbol is place.meeting else place, body)

    def _range(self, loop: Loop, place: Place) -> tuple[Index, Index, Place]:
        """Narrows a loop by the limits that are linear in it, and the same in every lane."""
        start: Index = 0
        stop, others = loop.extent, []
        for limit in place.limits:
            slope = None
            if self._unopened(limit, place) == {loop.symbol}:
                resolved = ix.substitute(limit, place.at)
                if place.lane not in ix.symbols_of(limit):
                    slope = ix.stride_of(resolved, loop.symbol)
            if not isinstance(slope, int) or slope == 0:
                others.append(limit)
            elif slope < 0:
                stop = ix.minimum(stop, (resolved - loop.symbol * slope) // -slope + 1)
            else:
                start = ix.maximum(start, ix.ceildiv(loop.symbol * slope - resolved, slope))
        return start, stop, replace(place, limits=tuple(others))

    def _full_or_edge(self, place: Place, body: Body) -> None:
        """Builds `body` without the limits that only rigid loops can break, and again with them."""
        worst: dict[Index, Index] = {}
        if not place.is_edge and place.lane is None:
            for limit in place.limits:
                unopened = self._unopened(limit, place)
                reach = unopened <= self.rigid and span(ix.substitute(limit, place.at), unopened)
                if reach and not ix.at_most(reach.low, -1):
                    worst[limit] = reach.low
        full = replace(place, limits=tuple(each for each in place.limits if each not in worst))
        self._branch(worst.values(), lambda: body(full), lambda: body(replace(place, is_edge=True)))

    def _branch(
        self, limits: Iterable[Index], full: Callable[[], None], edge: Callable[[], None]
    ) -> None:
        condition = _holds(limits)
        if condition is None:
            full()
        elif condition is ex.FALSE:
            edge()
        else:
            with self.b.if_(condition):
                full()
            with self.b.else_():
                edge()

    def _reset(self, loops: Sequence[Loop], place: Place) -> None:
        self._aside(loops, place, lambda p: self._store(p, self._initial(p)))

    def _update(self, loops: Sequence[Loop], place: Place) -> None:
        """Adds these loops' terms to the partial results that are in memory."""
        depth = _held_from(loops, place)
        if depth == len(loops):
            self.walk(loops, place, lambda p: self._step(p, self._load, self._store))
        else:
            self.walk(loops[:depth], place, lambda p: self._accumulate(loops[depth:], p, False))

    def _accumulate(self, loops: Sequence[Loop], place: Place, is_whole: bool) -> None:
        """Runs loops with their partial results in registers."""
        b, reduction = self.b, self.compute.reduction
        assert reduction
        tile = [loop for loop in loops if not loop.axis.is_reduction and loop.extent != 1]
        with_terms = self._with_terms if is_whole else lambda place: place

        def first(place: Place) -> Values:
            return self._initial(place) if is_whole else self._load(place)

        def in_variables(place: Place) -> None:
            totals = [b.variable(value, "total") for value in first(place)]

            def assign(_: Place, values: Values) -> None:
                for total, value in zip(totals, values, strict=True):
                    b.assign(total, value)

            self.walk(loops, with_terms(place), lambda p: self._step(p, lambda _: totals, assign))
            self._store(place, [b.let(total) for total in totals])

        def in_arrays(place: Place) -> None:
            read, write = self._totals(tile, reduction.types)
            self._aside(tile, place, lambda p: write(p, first(p)))
            self.walk(loops, with_terms(place), lambda p: self._step(p, read, write))
            self._aside(tile, place, lambda p: self._store(p, read(p)))

        if tile or place.held:
            self._full_or_edge(place, in_arrays)
        else:
            in_variables(place)

    def _totals(self, tile: Sequence[Loop], types: Iterable[Type]) -> tuple[Reader, Writer]:
        """Makes arrays that have a partial result for each iteration of these loops."""
        b, shape = self.b, [loop.extent for loop in tile]
        count = ix.evaluate(ix.product(shape), {})
        arrays = [(b.allocate(x.dtype, [count, x.lanes], "totals"), x.lanes) for x in types]

        def cell(place: Place) -> Shape:
            return ix.ravel(place.resolve(loop.symbol for loop in tile), shape), 0

        def write(place: Place, values: Values) -> None:
            for (array, _), value in zip(arrays, values, strict=True):
                b.write(array, cell(place), value)

        return lambda p: [array.load(*cell(p), lanes=lanes) for array, lanes in arrays], write

    def _step(self, place: Place, read: Reader, write: Writer) -> None:
        reduction = self.compute.reduction
        assert reduction
        at = self.nest.element(place.at)
        with self.b.if_(reduction.where(*at)):
            values = reduction.combine(read(place), self.compute.terms(*at))
            # Each new value depends on all the old ones.
            write(place, [self.b.let(each) for each in values] if len(values) > 1 else values)

    def _initial(self, place: Place) -> Values:
        assert self.compute.reduction
        return self.compute.reduction.initial(self.nest.element(place.at)[0])

    def _terms(self, place: Place) -> Values:
        return self.compute.terms(*self.nest.element(place.at))

    def _load(self, place: Place) -> Values:
        assert self.compute.load
        return self.compute.load(self.nest.element(place.at)[0])

    def _store(self, place: Place, values: Values) -> None:
        self.compute.store(self.nest.element(place.at)[0], *values)

    def _with_terms(self, place: Place) -> Place:
        return place.limited(self.term_limits)

    def _unopened(self, limit: Index, place: Place) -> frozenset[Symbol]:
        return (ix.symbols_of(limit) & self.symbols).difference(place.at)


def _holds(limits: Iterable[Index]) -> Expr | None:
    conditions = [ex.less(-1, limit) for limit in limits]
    return ex.FALSE if ex.FALSE in conditions else ex.both(*conditions)


def _at_first_reduction(loops: Sequence[Loop]) -> tuple[Sequence[Loop], Sequence[Loop]]:
    first = next((n for n, loop in enumerate(loops) if loop.reduces), len(loops))
    return loops[:first], loops[first:]


def _held_from(loops: Sequence[Loop], place: Place) -> int:
    """The outermost reduction loop whose partial results all fit in registers."""
    depth, count = len(loops), 1
    for n, loop in reversed(list(enumerate(loops))):
        if loop.reduces:
            in_vector = place.lane is not None or any(o.kind == "vectorize" for o in loops[:n])
            if count == 1 or not in_vector:
                depth = n
        elif loop.extent != 1:
            count *= ix.evaluate(loop.extent, {}) if loop.is_rigid else MOST_ACCUMULATORS + 1
            if count > MOST_ACCUMULATORS or count * place.copies > 16 * MOST_ACCUMULATORS:
                break
    return depth
