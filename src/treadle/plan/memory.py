"""Places tensors: constants among the weights, and the rest in slots of one reused arena."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from treadle.graph import match
from treadle.graph import nodes as g
from treadle.graph.nodes import Value
from treadle.ir import index as ix
from treadle.ir.dtypes import Array
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.program import ArenaMap, Tenant, Weight
from treadle.ir.sizes import Values, roots_of
from treadle.kernels.group import Group, constant_of
from treadle.kernels.layouts import BlockLayout
from treadle.plan.sizes import bytes_of, largest
from treadle.plan.steps import WEIGHTS, Branch, Buffer, Place, Region

#: Stands in for a symbol when sizes are compared to choose a slot. Any choice is correct.
USUAL_SIZE = 64
#: Of the free slots, so that a choice takes no longer in a larger model.
_MOST_CONSIDERED = 64
#: Bytes. A smaller constant is not worth comparing with those of other subgraphs.
_SMALLEST_COMPARED = 1 << 14


class Weights:
    """Constants in the order of their first use, so that a run reads them front to back."""

    def __init__(self, alignment: int) -> None:
        self._alignment = alignment
        self.entries: list[Weight] = []
        self.size = 0
        self._offsets: dict[Hashable, int] = {}
        #: By a sample of a large constant: the graph that first read it, its key and its bytes.
        self._first: dict[Hashable, tuple[g.Graph, Hashable, Callable[[], Array]]] = {}

    def place(
        self, value: Value, packing: tuple[Callable[[Array], Array], int] | None, graph: g.Graph
    ) -> Place:
        """Subgraphs share equal bytes: the branches of a merged decoder have the same weights."""
        array = constant_of(value)
        assert array is not None
        pack, size = packing or (np.ascontiguousarray, array.nbytes)
        # By the array, because each subgraph that reads it has a value of its own.
        key: Hashable = id(array), packing
        make = partial(pack, array)
        if key not in self._offsets and size >= _SMALLEST_COMPARED:
            likeness = size, array.shape, array.flat[:: array.size // 16 + 1].tobytes()
            owner, other, make_other = self._first.setdefault(likeness, (graph, key, make))
            if owner is not graph and make().tobytes() == make_other().tobytes():
                key = other
        return self._once(key, size, make)

    def place_blocks(self, value: Value, layout: BlockLayout) -> Place:
        matrix = match.packed(value)
        assert matrix
        return self._once((matrix, layout), layout.nbytes, lambda: layout.pack(matrix))

    def _once(self, key: Hashable, size: int, make: Callable[[], Array]) -> Place:
        if key not in self._offsets:
            self._offsets[key] = self.size
            self.entries.append(Weight(self.size, make))
            self.size += -(-size // self._alignment) * self._alignment
        return Place(WEIGHTS, self._offsets[key])


@dataclass(eq=False)
class Slot:
    """A stretch of the arena that holds one tensor after another."""

    buffer: Buffer
    number: int = 0
    #: What it must hold, and the largest of those for a usual input.
    sizes: list[Index] = field(default_factory=list)
    usual: int = 0
    #: All that it has been asked to hold. Equal layers ask again and again.
    asked: set[Index] = field(default_factory=set)

    def widen(self, size: Index) -> None:
        if size in self.asked:
            return
        self.asked.add(size)
        if not self.sizes or not ix.at_most(size, self.sizes[-1]):
            if self.sizes and ix.at_most(self.sizes[-1], size):
                self.sizes.pop()
            self.sizes.append(size)

    def size(self) -> Index:
        return largest([0, *dict.fromkeys(self.sizes)])


class Arena:
    """Slots, and not offsets, are planned, because they stay valid whatever the sizes come to."""

    def __init__(self) -> None:
        self.scratch, self.scratch_stride = Slot(Buffer("scratch")), Symbol("scratch_stride")
        self.branches: list[Branch] = []
        self._shapes: dict[Shape, None] = {}
        self._slots: list[Slot] = []
        self._free: list[Slot] = []
        self._past: list[Tenant[Index]] = []
        self._present: dict[Slot, Tenant[Index]] = {}
        self._usual = Values()

    def take(self, size: Index) -> Slot:
        """The last slot freed that is large enough, as it is the likeliest to be in the cache."""
        self._usual.update(dict.fromkeys(roots_of(size), USUAL_SIZE))
        usual = ix.evaluate(size, self._usual)
        if recent := self._free[-_MOST_CONSIDERED:]:
            fitting = [slot for slot in recent if slot.usual >= usual]
            snug = [slot for slot in fitting if slot.usual <= 4 * usual]
            slot = snug[-1] if snug else min(fitting or recent, key=lambda s: abs(s.usual - usual))
            del self._free[len(self._free) - len(recent) + recent.index(slot)]
        else:
            slot = Slot(Buffer("slot"), len(self._slots))
            self._slots.append(slot)
        slot.widen(size)
        slot.usual = max(slot.usual, usual)
        return slot

    def hold(self, slot: Slot, value: Value, site: int) -> None:
        """Notes that from this launch on, a slot that has been taken holds another tensor."""
        self._vacate(slot, site)
        self._present[slot] = Tenant(slot.number, bytes_of(value), site, site)
        self._shapes[value.shape] = None

    def release(self, slot: Slot, site: int) -> None:
        self._vacate(slot, site)
        self._free.append(slot)

    def region(self) -> Region:
        sizes = tuple(slot.size() for slot in self._slots)
        return Region(
            self.scratch.buffer,
            self.scratch_stride,
            tuple(slot.buffer for slot in self._slots),
            ArenaMap(self.scratch.size(), sizes, tuple(self._past)),
            tuple(self._shapes),
            tuple(self.branches),
        )

    def _vacate(self, slot: Slot, site: int) -> None:
        if tenant := self._present.pop(slot, None):
            self._past.append(replace(tenant, stop=site))


def whole_map(region: Region) -> ArenaMap[Index]:
    """For reports, which list the slots of each branch after those around it."""
    own, no_rooms = region.map, {branch.room: 0 for branch in region.branches}
    scratch, tenants = [own.scratch], list(own.tenants)
    slots = [ix.substitute(size, no_rooms) for size in own.slots]
    for inner in (whole_map(branch.region) for branch in region.branches):
        tenants += (replace(each, slot=each.slot + len(slots)) for each in inner.tenants)
        scratch.append(inner.scratch)
        slots += inner.slots
    return ArenaMap(largest(scratch), tuple(slots), tuple(tenants))


def can_overwrite(group: Group, old: Value, new: Value) -> bool:
    """Whether a kernel reads each element of an input only to make that element of an output.

    A residual sum can then replace its operand, and the memory that it writes is already in
    the cache.
    """
    if (old.dtype, old.shape, group.minor[old]) != (new.dtype, new.shape, group.minor[new]):
        return False
    own = (group.root, *group.epilogue)
    readers = [node for node in group.nodes if old in node.inputs]
    is_aligned = all(node in own and isinstance(node.op, g.Elementwise) for node in readers)
    return is_aligned and not any(isinstance(n.op, g.Transpose | g.Reshape) for n in own)
