"""What the operators on fragments do. On a CPU a fragment is a compact tile in memory."""

from __future__ import annotations

import math
from collections.abc import Callable

from treadle.errors import ScheduleError
from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir.buffer import Buffer, dense_strides
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.schedule.language.fragments import FRAGMENT_AXES, Fill, FragmentStep, Move
from treadle.schedule.refusals import refusal
from treadle.schedule.terms import Term


@frozen
class Fragment:
    pointer: Expr
    number: Index
    axes: str
    #: m, n and k.
    shape: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return self.pointer.type.dtype

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(self.shape["mnk".index(axis)] for axis in self.axes)

    @property
    def total(self) -> DType:
        """What products are added up in."""
        return DType.f32 if self.dtype.is_float and self.dtype.size < 4 else self.dtype


class Fragments:
    """Of one function."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self._axes: dict[Expr, str] = {}
        #: A multiplication names no shape, so it takes that of the last fill or load.
        self._shapes: dict[Expr, tuple[int, ...]] = {}

    def allocate(self, scope: str, count: Index, allocate: Callable[[Index], Expr]) -> Expr:
        """Room for fragments that have so many elements in all."""
        self._axes[pointer := allocate(self._room(count))] = FRAGMENT_AXES[scope]
        return pointer

    def run(
        self, step: FragmentStep, value: Callable[[Term], Expr], index: Callable[[Term], Index]
    ) -> None:
        def fragment(position: int) -> Fragment:
            data, number = step.operands[position : position + 2]
            if (pointer := value(data)) not in self._axes:
                remedy = "Give the data of a buffer that has a wmma scope and an offset_factor."
                raise self._refusal(f"{data} does not point to the start of fragments.", remedy)
            if isinstance(step, Fill | Move):
                self._shapes[pointer] = step.shape
            if pointer not in self._shapes:
                raise self._refusal(f"Nothing has been put in {data}.", "Fill or load it first.")
            return Fragment(pointer, index(number), self._axes[pointer], self._shapes[pointer])

        first, last = fragment(0), step.operands[-1]
        if isinstance(step, Fill):
            self._fill(first, ex.convert(value(last), first.dtype))
        elif isinstance(step, Move):
            address = value(step.operands[2])
            if not address.type.scope or address.type.dtype is not first.dtype:
                cause = f"{step.operands[2]} is no address of {first.dtype.value} elements."
                raise self._refusal(cause, "Give the access_ptr of a buffer of that dtype.")
            strides = (1, index(last)) if step.is_column_major else (index(last), 1)
            self._move(first, Buffer(address, first.extents, strides), step.is_store)
        else:
            d, a, b, c = each = first, *map(fragment, (2, 4, 6))
            has_roles = [x.axes for x in each] == ["mn", "mk", "kn", "mn"]
            if not has_roles or len({x.shape for x in each}) > 1 or a.dtype is not b.dtype:
                cause = "Its fragments do not fit together."
                remedy = "Give an accumulator, a matrix_a, a matrix_b and an accumulator, alike."
                raise self._refusal(cause, remedy)
            self._multiply(d, a, b, c)

    def _room(self, count: Index) -> Index:
        return count

    def _fill(self, fragment: Fragment, value: Expr) -> None:
        tile = _tile(fragment)
        with self.b.loop("row", tile.shape[0]) as i, self.b.loop("column", tile.shape[1]) as j:
            self.b.write(tile, (i, j), value)

    def _move(self, fragment: Fragment, memory: Buffer, is_store: bool) -> None:
        source, to = (_tile(fragment), memory) if is_store else (memory, _tile(fragment))
        with self.b.loop("row", to.shape[0]) as i, self.b.loop("column", to.shape[1]) as j:
            self.b.write(to, (i, j), source.load(i, j))

    def _multiply(self, d: Fragment, a: Fragment, b: Fragment, c: Fragment) -> None:
        out, (rows, columns, depth) = self.b, d.shape
        with out.loop("row", rows) as i, out.loop("column", columns) as j:
            total = out.variable(ex.convert(_tile(c).load(i, j), d.total), "total")
            with out.loop("depth", depth) as k:
                factors = _tile(a).load(i, k), _tile(b).load(k, j)
                out.assign(total, ex.add(total, ex.mul(*(ex.convert(x, d.total) for x in factors))))
            out.write(_tile(d), (i, j), ex.convert(total, d.dtype))

    def _refusal(self, cause: str, remedy: str) -> ScheduleError:
        return refusal("use a fragment", cause, remedy, self.b.source)


def _tile(fragment: Fragment) -> Buffer:
    shape = fragment.extents
    return Buffer(fragment.pointer, shape, dense_strides(shape), fragment.number * math.prod(shape))
