"""Chooses the loops over a shape, from the indices that the code for one element really uses.

Fusion hides views and broadcasts inside that code, so the layouts of its operands do not tell.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.builder import Builder
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.operations import OPERATIONS


@frozen
class Axes:
    """Loops over a shape, the outermost first. One may run on through the axes outside its own."""

    rank: int
    #: The axis that each loop moves along. Every other axis stays at 0.
    owners: tuple[int, ...]
    extents: Shape

    def element(self, positions: Shape) -> Shape:
        moved = dict(zip(self.owners, positions, strict=True))
        return tuple(moved.get(axis, 0) for axis in range(self.rank))


class Usage:
    """What the code for one element does with its index."""

    def __init__(self, b: Builder, shape: Shape, body: Callable[[Shape], object]) -> None:
        # They have no upper bounds, so what is linear in them stays so past the end of an axis.
        self._symbols = tuple(Symbol("i") for _ in shape)
        self._shape = shape
        with b.capture() as statements:
            body(tuple(0 if n == 1 else i for i, n in zip(self._symbols, shape, strict=True)))
        self._indices: set[Index] = set()
        self._loads: list[Index] = []
        #: Whether it reads at positions that it finds in memory, or computes as numbers.
        self.gathers = False
        #: Whether it calls a math function.
        self.approximates = False
        #: The bytes of the widest number that it handles.
        self.widest = 1
        self.statements = sum(1 for _ in traverse.statements(tuple(statements)))
        for _, node in traverse.nodes(tuple(statements)):
            if isinstance(node, ir.Expr) and not node.type.scope:
                self.widest = max(self.widest, node.type.dtype.size)
            match node:
                case ir.Load(offset=offset) | ir.Store(offset=offset) | ir.Address(offset=offset):
                    assert not isinstance(offset, ir.Expr)
                    self._indices.add(offset)
                    self._loads += [offset] if isinstance(node, ir.Load) else []
                case ir.FromIndex(index=index):
                    self._indices.add(index)
                case ir.Let(Symbol(), value):
                    self.gathers |= not isinstance(value, ir.FromIndex)
                case ir.Apply(operation=operation):
                    self.approximates |= OPERATIONS[operation].approximate

    def load_strides(self, axis: int) -> list[Index | None]:
        """How far each load moves with a step along an axis, where that is uniform."""
        return [ix.stride_of(offset, self._symbols[axis]) for offset in self._loads]

    def loops(self, order: Iterable[int], first: int = 0) -> Axes:
        """For the axes from `first` on, in this order. Neighbours are one loop if they can be."""
        order, owners, extents = list(order), list[int](), list[Index]()
        for axis in order:
            if (extent := self._shape[first + axis]) == 1:
                continue
            if owners and self._runs_on(first + owners[-1], first + axis):
                owners.pop()
                extent *= extents.pop()
            owners.append(axis)
            extents.append(extent)
        return Axes(len(order), tuple(owners), tuple(extents))

    def _runs_on(self, outer: int, inner: int) -> bool:
        """Whether a step along `outer` is, to every index, a whole pass along `inner`."""
        for index in self._indices:
            far, near = (ix.stride_of(index, self._symbols[axis]) for axis in (outer, inner))
            if near is None or far != near * self._shape[inner]:
                return False
            if not ix.symbols_of(near).isdisjoint(self._symbols):
                return False
        return True


def memory_order(rank: int, minor: int) -> list[int]:
    return sorted(range(rank), key=lambda axis: axis == minor)
