"""Places tensors: constants among the weights, and the rest in slots of one reused arena."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from treadle.graph import nodes as g
from treadle.graph.nodes import Value
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import dense_strides
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index
from treadle.ir.program import ArenaMap, Tenant, Weight
from treadle.ir.sizes import Values, roots_of
from treadle.kernels.group import Group, constant_of
from treadle.plan.sizes import largest

#: Stands in for a symbol when sizes are compared to choose a slot. Any choice is correct.
USUAL_SIZE = 64
#: Of the free slots, so that a choice takes no longer in a larger model.
_MOST_CONSIDERED = 64


def bytes_of(value: Value) -> Index:
    return ix.product(value.shape) * value.dtype.size


def bytes_spanned(group: Group, value: Value) -> Index:
    """From a tensor's first element to the end of its last."""
    if value not in group.wholes:
        return bytes_of(value)
    strides = dense_strides(group.wholes[value], group.minor[value])
    last = ix.total((size - 1) * stride for size, stride in zip(value.shape, strides, strict=True))
    return ix.maximum(last + 1, 0) * value.dtype.size


class Weights:
    """Constants in the order of their first use, so that a run reads them front to back."""

    def __init__(self, alignment: int) -> None:
        self._alignment = alignment
        self.entries: list[Weight] = []
        self.size = 0
        self._offsets: dict[Hashable, int] = {}

    def offset(self, value: Value, packing: tuple[Callable[[Array], Array], int] | None) -> int:
        array = constant_of(value)
        assert array is not None
        if (value, packing) not in self._offsets:
            pack, size = packing or (np.ascontiguousarray, array.nbytes)
            self._offsets[value, packing] = self.size
            self.entries.append(Weight(self.size, lambda: pack(array)))
            self.size += -(-size // self._alignment) * self._alignment
        return self._offsets[value, packing]


@dataclass(eq=False)
class Slot:
    """A stretch of the arena that holds one tensor after another."""

    number: int = 0
    #: What it must hold, and the largest of those for a usual input.
    sizes: list[Index] = field(default_factory=list)
    usual: int = 0
    pointer: ir.Var = field(default_factory=lambda: ir.Var(ir.pointer_to(DType.u8), "slot"))

    def widen(self, size: Index) -> None:
        if not self.sizes or not ix.at_most(size, self.sizes[-1]):
            if self.sizes and ix.at_most(self.sizes[-1], size):
                self.sizes.pop()
            self.sizes.append(size)

    def size(self) -> Index:
        return largest([0, *dict.fromkeys(self.sizes)])


class Arena:
    """Slots, and not offsets, are planned, because they stay valid whatever the sizes come to."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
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
            slot = Slot(len(self.slots))
            self.slots.append(slot)
        slot.widen(size)
        slot.usual = max(slot.usual, usual)
        return slot

    def hold(self, slot: Slot, size: Index, site: int) -> None:
        """Notes that from this launch on, a slot that has been taken holds another tensor."""
        self._vacate(slot, site)
        self._present[slot] = Tenant(slot.number, size, site, site)

    def release(self, slot: Slot, site: int) -> None:
        self._vacate(slot, site)
        self._free.append(slot)

    def map(self, scratch: Index) -> ArenaMap[Index]:
        return ArenaMap(scratch, tuple(slot.size() for slot in self.slots), tuple(self._past))

    def _vacate(self, slot: Slot, site: int) -> None:
        if tenant := self._present.pop(slot, None):
            self._past.append(replace(tenant, stop=site))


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
