"""Lays out the slots of the entry, or of one branch, when the inputs' sizes are known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Expr
from treadle.ir.program import ArenaMap
from treadle.plan.memory import Arena, Slot
from treadle.plan.sizes import elements, largest

#: No machine has the memory for this many elements, and sizes below it cannot overflow.
MOST_ELEMENTS = 2.0**48
#: A branch that needs no more than this has its room in the arena, whether it is taken or not.
#: A larger one allocates when it is taken, which costs little beside its work.
MOST_RESERVED_BYTES = 256 << 20


class Region:
    """Slots and the threads' scratch memory, which share one stretch of memory."""

    def __init__(self, b: Builder, threads: Index, alignment: int, gap: int) -> None:
        self._b, self._threads, self._alignment, self._gap = b, threads, alignment, gap
        self.arena, self.scratch, self.scratch_stride = Arena(), Slot(), Symbol("scratch_stride")
        #: Of the tensors in the slots.
        self.shapes: dict[Shape, None] = {}
        #: The regions of the branches in this one, by the room that each has in a slot.
        self.branches: dict[Symbol, Region] = {}

    def starts(self) -> list[Index]:
        """The offset of the scratch memory and of each slot, and then the size of the whole."""
        for shape in self.shapes:
            refuse_if_too_large(self._b, shape)
        stride = ex.as_expr(self.scratch.size() + self._gap)
        self._b.add(ir.Let(self.scratch_stride, stride, source=self._b.source))
        return self._starts(self.scratch_stride)

    def place(self, base: Expr, starts: Sequence[Index]) -> None:
        for slot, start in zip((self.scratch, *self.arena.slots), starts, strict=False):
            self._b.add(ir.Let(slot.pointer, ex.address(base, start), source=self._b.source))

    def room(self) -> Symbol:
        """The bytes to reserve for a branch: all that it needs, or none."""
        b = self._b
        room = b.variable(ex.as_expr(0), "room")
        fitting = (ex.apply("lt", elements(shape), MOST_ELEMENTS) for shape in self.shapes)
        with b.if_(ex.both(*fitting)):
            size = self._starts(self.scratch.size() + self._gap)[-1]
            # The branch has not checked its sizes yet, so this one may have overflowed.
            with b.if_(ex.both(ex.apply("le", 0, size), ex.less(size, MOST_RESERVED_BYTES))):
                b.assign(room, size)
        return b.symbol(room, "room")

    def map(self) -> ArenaMap[Index]:
        """For reports, which list the slots of each branch after those around it."""
        own, no_rooms = self.arena.map(self.scratch.size()), dict.fromkeys(self.branches, 0)
        scratch, tenants = [own.scratch], list(own.tenants)
        slots = [ix.substitute(size, no_rooms) for size in own.slots]
        for inner in (branch.map() for branch in self.branches.values()):
            tenants += (replace(each, slot=each.slot + len(slots)) for each in inner.tenants)
            scratch.append(inner.scratch)
            slots += inner.slots
        return ArenaMap(largest(scratch), tuple(slots), tuple(tenants))

    def _starts(self, scratch_stride: Index) -> list[Index]:
        starts: list[Index] = [0, scratch_stride * self._threads]
        for slot in self.arena.slots:
            end = starts[-1] + ix.round_up(slot.size(), self._alignment) + self._gap
            starts.append(self._b.symbol(end, "end"))
        return starts


def refuse_if_too_large(b: Builder, shape: Shape) -> None:
    if not ix.at_most(ix.product(shape), int(MOST_ELEMENTS)):
        with b.if_(ex.apply("lt", MOST_ELEMENTS, elements(shape))):
            b.return_(abi.OUT_OF_MEMORY)
