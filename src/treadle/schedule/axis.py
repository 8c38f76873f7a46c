"""Axes: what a tensor expression ranges over, and what a schedule makes loops of."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from treadle.ir import index as ix
from treadle.ir.index import Index, Symbol
from treadle.schedule.ranges import span
from treadle.schedule.refusals import refusal
from treadle.schedule.terms import (
    I32,
    AxisSymbol,
    IndexTerm,
    Term,
    Variable,
    as_term,
    axis_symbols,
    index_term,
)

#: An index as users see it.
Size: TypeAlias = "int | Term"

_THREAD_TAGS = (
    *(f"{level}Idx.{direction}" for level in ("block", "thread") for direction in "xyz"),
    *("vthread", "vthread.x", "vthread.y", "vthread.z", "cthread"),
)


class FixedSize(int):
    """A plain number that also answers to `.value`, as TVM's constants do."""

    @property
    def value(self) -> int:
        return int(self)


class Range(NamedTuple):
    min: Size
    extent: Size


class Axis(Variable):
    """Runs through `range(start, start + extent)`."""

    start: Index
    extent: Index
    is_reduction: bool
    #: Which of those positions count, where the range depends on another axis.
    conditions: tuple[Term, ...]

    @staticmethod
    def over(name: str, extent: Index, is_reduction: bool = False, start: Index = 0) -> Axis:
        symbol = AxisSymbol(name, start, start + extent - 1)
        return Axis(I32, (), symbol, start, extent, is_reduction, ())

    @property
    def dom(self) -> Range:
        return Range(as_size(self.start), as_size(self.extent))


class ThreadAxis(Variable):
    """One dimension of a device's grid, to which `bind` ties a loop."""

    thread_tag: str


def reduce_axis(dom: tuple[Size, Size] | Range, name: str = "rv") -> Axis:
    """An axis to reduce over, from `dom[0]` up to but not including `dom[1]`."""
    action = f"make the axis {name}"
    if isinstance(dom, Range):
        dom = dom.min, dom.min + dom.extent
    if not isinstance(dom, tuple | list) or len(dom) != 2:
        raise refusal(action, f"Its range is {dom!r}.", "Give a pair: (start, stop).")
    start = as_index(dom[0], action)
    stop = as_extent(dom[1], action) if start == 0 else as_index(dom[1], action)
    others = axis_symbols(start, stop)
    first, last = span(start, others), span(stop, others)
    if first is None or last is None:
        cause = f"No bounds are known for its range, {start} to {stop}."
        raise refusal(action, cause, "Use a fixed range, and give the reduction a where=.")
    axis = Axis.over(name, ix.maximum(last.high - first.low, 0), True, first.low)
    if not others:
        return axis
    conditions = index_term(start) <= axis, axis < index_term(stop)
    return Axis(I32, (), axis.index, axis.start, axis.extent, True, conditions)


def thread_axis(dom: object = None, tag: str = "", name: str = "") -> ThreadAxis:
    """`thread_axis("threadIdx.x")`. The extent is that of the loop which is bound to it."""
    tag = dom if isinstance(dom, str) else tag
    if tag not in _THREAD_TAGS:
        remedy = f"Use one of {', '.join(_THREAD_TAGS)}."
        raise refusal(f"make the thread axis {tag!r}", "There is no such axis.", remedy)
    return ThreadAxis(I32, (), AxisSymbol(name or tag), tag)


def as_index(value: object, action: str) -> Index:
    # Scripts for TVM write shapes such as (n / 32, 32).
    term = as_term(int(value) if isinstance(value, float) and value.is_integer() else value)
    if not isinstance(term, IndexTerm):
        raise refusal(
            action,
            f"{term} is not made of whole numbers, sizes and axes alone.",
            "Use those with +, -, *, min, max, and // or % by what is sure to be positive. "
            "For a range that depends on data, use te.extern.",
        )
    return term.index


def as_extent(value: object, action: str) -> Index:
    """A variable that is used as an extent is from then on known not to be negative."""
    index = as_index(value, action)
    if isinstance(value, Variable) and isinstance(index, Symbol) and index.low is None:
        index.bound(0, index.high)
    if isinstance(index, int) and index < 0:
        raise refusal(action, f"{index} is not a size.", "Use a number that is not negative.")
    return index


def as_shape(shape: object, action: str) -> tuple[Index, ...]:
    sizes = shape if isinstance(shape, Iterable) else [shape]
    return tuple(as_extent(size, action) for size in sizes)


def as_size(index: Index) -> Size:
    if isinstance(index, Symbol):
        return Variable(I32, (), index)
    return FixedSize(index) if isinstance(index, int) else index_term(index)


def names(axes: Iterable[Axis]) -> str:
    return ", ".join(axis.name for axis in axes)
