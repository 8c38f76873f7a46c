"""Where values merge: after a branch, at the head of a loop, at a block's arguments.

This is where memory scopes are inferred. Everywhere else a memref keeps its operand's pointer,
and a callee is inlined, which specialises it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.frontends.mlir.memrefs import Memref, Place, Root, count_numbers
from treadle.frontends.mlir.syntax import MemrefType, Value, VectorType
from treadle.frontends.mlir.translator import Item, Translator, Vector, element_of
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Scope, Var


class Slots:
    """Mutable variables for some values. They are declared where this is made."""

    def __init__(self, t: Translator, values: Sequence[Value]) -> None:
        self._slots = [_slot(t, each) for each in values]

    def set(self, items: Sequence[Item]) -> None:
        for slot, item in zip(self._slots, items, strict=True):
            slot.set(item)

    def get(self) -> list[Item]:
        """What they hold now, which a later `set` does not change."""
        return [slot.get() for slot in self._slots]


def _slot(t: Translator, value: Value) -> _MemrefSlot | _VectorSlot | _ScalarSlot:
    if isinstance(value.type, MemrefType):
        return _MemrefSlot(t, value, value.type)
    if isinstance(value.type, VectorType):
        return _VectorSlot(t, value, value.type.shape)
    return _ScalarSlot(t, value)


class _VectorSlot:
    def __init__(self, t: Translator, value: Value, shape: tuple[int, ...]) -> None:
        self._lanes, self._shape = Slots(t, [element_of(value)] * math.prod(shape)), shape

    def set(self, item: Item) -> None:
        assert isinstance(item, Vector)
        self._lanes.set(list(item.elements.flat))

    def get(self) -> Item:
        return Vector.of(self._lanes.get(), self._shape)


class _ScalarSlot:
    def __init__(self, t: Translator, value: Value) -> None:
        if value.type == "unranked":
            cause = "an unranked memref cannot pass through a branch or a loop"
            raise t.error(cause, "Cast it to a ranked type first.")
        self._t, self._value = t, value
        self._variable = t.b.variable(ex.as_expr(0, value.dtype), value.name)

    def set(self, item: Item) -> None:
        assert not isinstance(item, Memref | Vector)
        self._t.b.assign(self._variable, item)

    def get(self) -> Item:
        t, value = self._t, self._value
        read = t.b.let if isinstance(value.type, DType) else t.index
        return read(self._variable, value.name)


class _MemrefSlot:
    def __init__(self, t: Translator, value: Value, type_: MemrefType) -> None:
        self._t, self._type, self._name, self._root = t, type_, value.name, Root(choices=set())
        self._scopes: set[Scope] = {"global"}
        if t.kernel:
            self._scopes = t.kernel.scopes.setdefault((value, tuple(t.calls)), set())
        self._places = {scope: self._declare(scope) for scope in sorted(self._scopes)}
        self._numbers = [t.b.variable(ex.as_expr(0), "size") for _ in range(count_numbers(type_))]

    def _declare(self, scope: Scope) -> tuple[Var, Var]:
        null = ir.Const(ir.pointer_to(self._type.dtype, scope), 0)
        return self._t.b.variable(null, self._name), self._t.b.variable(ex.FALSE, f"is_{scope}")

    def set(self, item: Item) -> None:
        assert isinstance(item, Memref) and self._root.choices is not None
        t = self._t
        self._root.choices.add(item.root)
        given = {place.pointer.type.scope or "global": place for place in item.places}
        for scope in sorted(given.keys() - self._places.keys()):
            assert t.kernel
            t.kernel.is_stale = True
            self._scopes.add(scope)
            self._places[scope] = self._declare(scope)
        for scope, (pointer, is_there) in self._places.items():
            if scope in given:
                t.b.assign(pointer, given[scope].pointer)
            if len(self._places) > 1:
                t.b.assign(is_there, (given[scope].condition or 1) if scope in given else 0)
        for variable, number in zip(self._numbers, item.numbers(self._type), strict=True):
            t.b.assign(variable, number)

    def get(self) -> Item:
        t = self._t
        numbers = [t.index(each, "size") for each in self._numbers]
        places = [
            Place(
                t.pointer(pointer, numbers[0], self._name),
                t.b.let(is_there) if len(self._places) > 1 else None,
            )
            # Nothing has reached a slot that only dead code sets.
            for pointer, is_there in list(self._places.values()) or [self._declare("global")]
        ]
        return t.note_sizes(Memref.described(self._type, places, self._root, numbers))
