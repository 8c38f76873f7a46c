"""The schedule of one computation: its loops, their order, and how each one runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir.index import Index, IndexExpr
from treadle.schedule.axis import Axis, Size, as_index, names
from treadle.schedule.refusals import caller, refusal
from treadle.schedule.terms import axis_symbols


@frozen(eq=False)
class Split:
    """`parent` is `outer * inner.extent + inner`. The last `outer` may cut `inner` short."""

    parent: Axis
    outer: Axis
    inner: Axis
    #: Which of the two keeps its extent when the stage computes only a part of its result.
    fixes_inner: bool


@frozen(eq=False)
class Fuse:
    """`fused` counts through `parents` in row-major order."""

    parents: tuple[Axis, ...]
    fused: Axis


@frozen
class Mark:
    """How a loop runs, if not in turn."""

    kind: Literal["parallel", "vectorize", "unroll", "bind"]
    source: str
    #: The tag of the thread axis that the loop is bound to.
    thread: str = ""


class Stage:
    """A step either keeps the result as it is, or raises `ScheduleError`."""

    def __init__(self, name: str, axes: Sequence[Axis], reduce_axes: Sequence[Axis]) -> None:
        self.name = name
        self.restart(axes, reduce_axes)

    def restart(self, axes: Sequence[Axis], reduce_axes: Sequence[Axis]) -> None:
        """Goes back to one plain loop for each axis."""
        self.axes, self.reduce_axes = tuple(axes), tuple(reduce_axes)
        #: Outermost first.
        self.loops = [*axes, *reduce_axes]
        self.relations: list[Split | Fuse] = []
        self.marks: dict[Axis, Mark] = {}

    def split(
        self, parent: Axis, factor: Size | Index | None = None, nparts: Size | None = None
    ) -> tuple[Axis, Axis]:
        """Gives (outer, inner). `factor` is the extent of the inner, `nparts` that of the outer."""
        position, action = self._free_position(parent, "split"), self._action("split", parent)
        if (factor is None) == (nparts is None):
            raise refusal(action, "It needs either a factor or nparts.", "Give exactly one.")
        given = nparts if factor is None else factor
        count = given if isinstance(given, IndexExpr) else as_index(given, action)
        if ix.at_most(count, 0) or axis_symbols(count):
            cause = f"{count} is not a positive size."
            raise refusal(action, cause, "Use a positive number, or a variable that is no axis.")
        count = ix.maximum(count, 1)
        other = ix.ceildiv(parent.extent, count)
        extents = (count, other) if factor is None else (other, count)
        outer = Axis.over(f"{parent.name}.outer", extents[0], parent.is_reduction)
        inner = Axis.over(f"{parent.name}.inner", extents[1], parent.is_reduction)
        self.loops[position : position + 1] = outer, inner
        self.relations.append(Split(parent, outer, inner, fixes_inner=nparts is None))
        return outer, inner

    def tile(
        self, x_parent: Axis, y_parent: Axis, x_factor: Size, y_factor: Size
    ) -> tuple[Axis, Axis, Axis, Axis]:
        """Gives (x_outer, y_outer, x_inner, y_inner), which is also the order of the loops."""
        x_outer, x_inner = self.split(x_parent, x_factor)
        y_outer, y_inner = self.split(y_parent, y_factor)
        self.reorder(x_outer, y_outer, x_inner, y_inner)
        return x_outer, y_outer, x_inner, y_inner

    def fuse(self, *axes: Axis) -> Axis:
        """Makes one loop of adjacent ones. Of none, it makes an outermost loop that runs once."""
        positions = sorted(self._free_position(axis, "fuse") for axis in axes)
        if len(axes) == 1:
            return axes[0]
        first, action = min(positions, default=0), self._action("fuse", *axes)
        if positions != list(range(first, first + len(axes))):
            cause = f"They are not adjacent among the loops {names(self.loops)}."
            raise refusal(action, cause, "Reorder them first.")
        if len({axis.is_reduction for axis in axes}) > 1:
            cause = "Only some of them are reduced."
            raise refusal(action, cause, "Fuse the reduction axes apart from the others.")
        parents = tuple(self.loops[first : first + len(axes)])
        name = ".".join([*(axis.name for axis in parents), "fused"])
        is_reduction = any(axis.is_reduction for axis in parents)
        fused = Axis.over(name, ix.product(axis.extent for axis in parents), is_reduction)
        self.loops[first : first + len(axes)] = [fused]
        self.relations.append(Fuse(parents, fused))
        return fused

    def reorder(self, *axes: Axis) -> None:
        """Puts these loops in this order, in the places that they hold between them."""
        positions = sorted({self.position(axis, "reorder") for axis in axes})
        if len(positions) != len(axes):
            action = self._action("reorder", *axes)
            raise refusal(action, "A loop is named twice.", "Name each loop once.")
        for position, axis in zip(positions, axes, strict=True):
            self.loops[position] = axis

    def parallel(self, var: Axis) -> None:
        """Makes each iteration a task. Inside another parallel loop, the tasks run in turn."""
        self._mark(var, Mark("parallel", caller()))

    def vectorize(self, var: Axis) -> None:
        """Runs a loop in vectors."""
        self._mark(var, Mark("vectorize", caller()))

    def unroll(self, var: Axis) -> None:
        """Repeats the body for each iteration, wherever their number is known."""
        self._mark(var, Mark("unroll", caller()))

    def extents(self, roots: Mapping[Axis, Index]) -> dict[Axis, Index]:
        """The extent of every axis, when some of the computation's own have others than usual."""
        extents = {axis: roots.get(axis, axis.extent) for axis in (*self.axes, *self.reduce_axes)}
        for relation in self.relations:
            if isinstance(relation, Fuse):
                extents[relation.fused] = ix.product(extents[axis] for axis in relation.parents)
            else:
                fixed = relation.inner if relation.fixes_inner else relation.outer
                other = relation.outer if relation.fixes_inner else relation.inner
                extents[fixed] = fixed.extent
                extents[other] = ix.ceildiv(extents[relation.parent], fixed.extent)
        return extents

    def position(self, axis: Axis, verb: str, source: str = "") -> int:
        """Where a loop is among the others. `verb` is what the user wanted to do with it."""
        for position, loop in enumerate(self.loops):
            if loop is axis:
                return position
        cause = (
            f"It is not an axis of {self.name}: it belongs to another stage, "
            "or cache_write or rfactor has replaced it."
            if isinstance(axis, Axis)
            else f"It is a {type(axis).__name__}, not an axis."
        )
        for relation in self.relations:
            if isinstance(relation, Split) and relation.parent is axis:
                cause = f"It is stale: it was split into {names((relation.outer, relation.inner))}."
            elif isinstance(relation, Fuse) and any(each is axis for each in relation.parents):
                cause = f"It is stale: it was fused into {relation.fused.name}."
        remedy = f"Use one of the loops that {self.name} has now: {names(self.loops) or 'none'}."
        raise refusal(f"{verb} {axis!r} of {self.name}", cause, remedy, source)

    def _free_position(self, axis: Axis, verb: str) -> int:
        position = self.position(axis, verb)
        if mark := self.marks.get(axis):
            cause = f"It was given to {mark.kind} at {mark.source}."
            remedy = "Split and fuse first, and then say once how each loop runs."
            raise refusal(self._action(verb, axis), cause, remedy)
        return position

    def _mark(self, axis: Axis, mark: Mark) -> None:
        verb = "parallelize" if mark.kind == "parallel" else mark.kind
        self.position(axis, verb)
        old = self.marks.get(axis)
        if (
            old
            and (old.kind, old.thread) != (mark.kind, mark.thread)
            and "bind" in (old.kind, verb)
        ):
            self._free_position(axis, verb)
        if axis.is_reduction and mark.kind in ("parallel", "vectorize"):
            raise refusal(
                self._action(verb, axis),
                "It is a reduction axis, so all its iterations update the same element.",
                f"Give each its own partial result with s.rfactor({self.name}, axis), "
                f"and {verb} that stage's new axis.",
            )
        self.marks[axis] = mark

    def _action(self, verb: str, *axes: Axis) -> str:
        return f"{verb} {names(axes)} of {self.name}"
