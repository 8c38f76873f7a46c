"""A stage's loops as arithmetic: which element each iteration is, and which iterations exist."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir.index import Index, Shape, Symbol
from treadle.schedule.axis import Axis
from treadle.schedule.stage import Fuse, Mark, Split, Stage
from treadle.schedule.terms import AxisSymbol


@frozen
class Window:
    """The part of an axis that is computed at once: `size` positions from `start` on.

    `size` depends on no loop. So a window may reach past the ends of the axis, and past `last`,
    which is the last position that anything needs. Those positions are left out.
    """

    start: Index
    size: Index
    last: Index

    @staticmethod
    def whole(size: Index) -> Window:
        return Window(0, size, size - 1)


@frozen(eq=False)
class Loop:
    axis: Axis
    #: The most iterations that it has.
    extent: Index
    symbol: Symbol
    mark: Mark | None

    @property
    def kind(self) -> str | None:
        return self.mark.kind if self.mark and self.extent != 1 else None

    @property
    def reduces(self) -> bool:
        return self.axis.is_reduction and self.extent != 1

    @property
    def is_rigid(self) -> bool:
        """Whether it becomes straight-line code, as long as nothing cuts it short."""
        return self.kind in ("unroll", "vectorize") and isinstance(self.extent, int)


@frozen
class Iteration:
    """One iteration of a nest. It exists where none of the limits is negative."""

    indices: Shape
    reduce_indices: Shape
    #: Those that say whether the element exists, and whether this term of its reduction does.
    limits: tuple[Index, ...]
    term_limits: tuple[Index, ...]
    #: The symbols of `Nest.iteration`'s inner part, for the axes that have several positions.
    inner: dict[Axis, Symbol]


class Nest:
    def __init__(
        self,
        stage: Stage,
        windows: Sequence[Window] | None = None,
        term_limits: Callable[[Shape, Shape], Iterable[Index]] | None = None,
    ) -> None:
        self.stage, self._term_limits = stage, term_limits
        self.windows = windows or [Window.whole(axis.extent) for axis in stage.axes]
        sizes = {axis: window.size for axis, window in zip(stage.axes, self.windows, strict=True)}
        self._extents = extents = stage.extents(sizes if windows else {})
        self.loops = [
            Loop(axis, extents[axis], self._symbol(axis), stage.marks.get(axis))
            for axis in stage.loops
        ]
        #: The step that replaced each axis which is no longer a loop.
        self._replaced = {
            parent: step
            for step in stage.relations
            for parent in (step.parents if isinstance(step, Fuse) else [step.parent])
        }
        self._unravelled: dict[tuple[Fuse, Index], dict[Axis, Index]] = {}

    @cached_property
    def innermost(self) -> Iteration:
        return self.iteration(len(self.loops))

    def iteration(self, depth: int) -> Iteration:
        """In the symbols of the first `depth` loops, and new symbols for what lies inside them.

        Splits and fusions that lie wholly inside are undone, which keeps the indices simple.
        """
        at: dict[Axis, Index] = {loop.axis: loop.symbol for loop in self.loops[:depth]}
        inner: dict[Axis, Symbol] = {}
        indices, reduced = self._element(at, inner, {})
        return Iteration(indices, reduced, *self._limits(at, inner), inner)

    def limits(self) -> tuple[Shape, Shape]:
        """Those of `innermost`, which seldom need its indices."""
        return self._limits({loop.axis: loop.symbol for loop in self.loops}, {})

    def element(self, positions: Mapping[Symbol, Index]) -> tuple[Shape, Shape]:
        """The indices and reduction indices where the loops are at. Any other loop is at 0."""
        at = {loop.axis: positions.get(loop.symbol, 0) for loop in self.loops}
        return self._element(at, {}, positions)

    def _element(
        self, at: Mapping[Axis, Index], inner: dict[Axis, Symbol], outer: Mapping[Symbol, Index]
    ) -> tuple[Shape, Shape]:
        stage = self.stage
        indices = tuple(
            axis.start + ix.substitute(window.start, outer) + self._position(axis, at, inner)
            for axis, window in zip(stage.axes, self.windows, strict=True)
        )
        return indices, tuple(x.start + self._position(x, at, inner) for x in stage.reduce_axes)

    def _limits(self, at: Mapping[Axis, Index], inner: dict[Axis, Symbol]) -> tuple[Shape, Shape]:
        extents = self._extents
        limits: dict[bool, list[Index]] = {False: [], True: []}
        for step in reversed(self.stage.relations):
            if isinstance(step, Split) and self._reaches(parent := step.parent, at):
                size = extents[parent]
                if extents[step.outer] * extents[step.inner] != size:
                    limits[parent.is_reduction].append(size - 1 - self._position(parent, at, inner))
        for axis, window in zip(self.stage.axes, self.windows, strict=True):
            if window != Window.whole(axis.extent):
                index = window.start + self._position(axis, at, inner)
                limits[False] += index, axis.extent - 1 - index
                if window.last != window.start + window.size - 1:
                    limits[False].append(window.last - index)
        if self._term_limits:
            limits[True] += self._term_limits(*self._element(at, inner, {}))
        return _open(limits[False]), _open(limits[True])

    def _reaches(self, axis: Axis, at: Mapping[Axis, Index]) -> bool:
        """Whether any of the loops that were made of an axis is among these."""
        step = self._replaced.get(axis)
        if step is None:
            return axis in at
        parts = [step.fused] if isinstance(step, Fuse) else [step.outer, step.inner]
        return any(self._reaches(part, at) for part in parts)

    def _position(self, axis: Axis, at: Mapping[Axis, Index], inner: dict[Axis, Symbol]) -> Index:
        step, extents = self._replaced.get(axis), self._extents
        if step is None or not self._reaches(axis, at):
            if extents[axis] == 1:
                return 0
            if axis not in at and axis not in inner:
                inner[axis] = self._symbol(axis)
            return at[axis] if axis in at else inner[axis]
        if isinstance(step, Split):
            outer = self._position(step.outer, at, inner)
            return outer * extents[step.inner] + self._position(step.inner, at, inner)
        # Simplifying quotients is most of the cost of lowering, so each is done once.
        key = step, self._position(step.fused, at, inner)
        if key not in self._unravelled:
            indices = ix.unravel(key[1], [extents[each] for each in step.parents])
            self._unravelled[key] = dict(zip(step.parents, indices, strict=True))
        return self._unravelled[key][axis]

    def _symbol(self, axis: Axis) -> Symbol:
        return AxisSymbol(axis.name, 0, self._extents[axis] - 1)


def _open(limits: Iterable[Index]) -> tuple[Index, ...]:
    return tuple(limit for limit in dict.fromkeys(limits) if not ix.is_nonnegative(limit))
