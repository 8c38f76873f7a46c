"""Emits a device kernel's expressions. Its only accesses are plain loads and stores."""

from __future__ import annotations

import math

from treadle.codegen.llvm.code import Code
from treadle.codegen.llvm.expressions import Expressions
from treadle.codegen.llvm.indices import step
from treadle.codegen.llvm.memory import emit_load, emit_store
from treadle.codegen.llvm.narrow import NarrowIndices
from treadle.codegen.llvm.syntax import Value, type_of
from treadle.codegen.llvm.vendors import Vendor
from treadle.ir import nodes as ir
from treadle.ir.index import Index
from treadle.ir.nodes import Expr, Type, Var

#: Of the widest load or store.
_WIDEST = 16


class DeviceExpressions(Expressions):
    def __init__(self, code: Code, vendor: Vendor) -> None:
        super().__init__(code)
        self._vendor = vendor
        self.indices = NarrowIndices(code)
        #: The pointers that are known to be aligned for more than one element.
        self.alignments: dict[Var, int] = {}

    def index(self, index: Index) -> Value:
        return self.indices.emit(index, "i64")

    def address(self, pointer: Expr, offset: Index | Expr) -> Value:
        base, size = self.emit(pointer), pointer.type.dtype.size
        if isinstance(offset, Expr):
            return step(self.code, base, size, self.emit(offset))
        return self.indices.address(base, size, offset, pointer.type.scope == "global")

    def alignment(self, pointer: Expr, offset: Index | Expr = 0) -> int:
        size = pointer.type.dtype.size
        match pointer:
            case Var():
                base = self.alignments.get(pointer, size)
            case ir.Address(_, inner, moved):
                base = self.alignment(inner, moved)
            case ir.Reinterpret(_, inner) if inner.type.scope:
                base = self.alignment(inner)
            case _:
                base = size
        multiple = 1 if isinstance(offset, Expr) else self.indices.multiple_of(offset)
        return max(size, math.gcd(_WIDEST, base, multiple * size))

    def store(self, store: ir.Store) -> None:
        code, pointer, type_ = self.code, store.pointer, store.value.type
        value, mask, offset = self.emit(store.value), self.mask(store.mask), _plain(store.offset)
        if _is_whole(type_, offset, mask):
            address = self.address(pointer, offset)
            emit_store(code, type_, address, value, mask, self.alignment(pointer, offset))
            return
        for lane in range(type_.lanes):
            address, active = self._lane_access(pointer, offset, mask, lane)
            emit_store(code, Type(type_.dtype), address, self._lane(value, lane), active)

    def _emit(self, node: Expr) -> Value:
        match node:
            case ir.Load(type_, pointer, offset, mask):
                return self._load(type_, pointer, _plain(offset), self.mask(mask))
            case ir.Const(Type(scope=scope), 0) if scope:
                return Value(self._vendor.pointers[scope], "null")
            case ir.Reinterpret(Type(scope=scope), word) if scope and not word.type.scope:
                return self.code.cast("inttoptr", self.emit(word), self._vendor.pointers[scope])
        return super()._emit(node)

    def _load(self, type_: Type, pointer: Expr, offset: Index | Expr, mask: Value | None) -> Value:
        code = self.code
        if _is_whole(type_, offset, mask):
            address = self.address(pointer, offset)
            return emit_load(code, type_, address, mask, self.alignment(pointer, offset))
        vector = Value(type_of(type_), "poison")
        for lane in range(type_.lanes):
            access = self._lane_access(pointer, offset, mask, lane)
            element = emit_load(code, Type(type_.dtype), *access)
            instruction = f"insertelement {vector}, {element}, i32 {lane}"
            vector = code.pure(vector.type, instruction, vector, element)
        return vector

    def _lane_access(
        self, pointer: Expr, offset: Index | Expr, mask: Value | None, lane: int
    ) -> tuple[Value, Value | None]:
        if isinstance(offset, ir.FromIndex):
            address = self.address(pointer, offset.index + lane * offset.stride)
        elif isinstance(offset, Expr):
            count = self._lane(self.emit(offset), lane)
            address = step(self.code, self.emit(pointer), pointer.type.dtype.size, count)
        else:
            address = self.address(pointer, offset + lane)
        return address, mask and self._lane(mask, lane)

    def _lane(self, value: Value, lane: int) -> Value:
        """A scalar stands for every lane."""
        _, by, element = value.type.rpartition(" x ")
        instruction = f"extractelement {value}, i32 {lane}"
        return self.code.pure(element[:-1], instruction, value) if by else value


def _plain(offset: Index | Expr) -> Index | Expr:
    """Offsets that are consecutive, as the first of them."""
    if isinstance(offset, ir.FromIndex) and (offset.stride == 1 or offset.type.lanes == 1):
        return offset.index
    return offset


def _is_whole(type_: Type, offset: Index | Expr, mask: Value | None) -> bool:
    """Whether the lanes lie side by side, and are all active or all not."""
    is_together = not isinstance(offset, Expr) and (mask is None or mask.type == "i1")
    return is_together or type_.lanes == 1
