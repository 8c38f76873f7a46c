"""The vector unit's registers and instructions, as loop IR.

A register has 256 lanes of 64 bits. An f32 is the upper half of its lane. An integer, or the bits
of a 16-bit float, is extended to the whole lane by its own sign. Bools are in mask registers.

An intrinsic's suffix lists its result and its operands: `v` is a register, `m` a mask, `s` a
scalar and `l` the vector length. Lanes past that length are undefined, unless a last `v` gives
them.
"""

from __future__ import annotations

from treadle.codegen.rounding import float_bits
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.expr import Operand
from treadle.ir.nodes import I64, Expr, Type, Var

LANES = 256
REGISTER, MASK = Type(DType.f64, LANES), Type(DType.bool_, LANES)
PREFIX = "llvm.ve.vl."

_UNSIGNED = {2: DType.u16, 4: DType.u32, 8: DType.u64}


class Unit(Builder):
    def instruction(self, name: str, returns: Type, *operands: Operand, length: Operand) -> Var:
        """The suffix follows from the types."""
        values = [ex.as_expr(each) for each in operands]
        suffix = "".join(map(_letter, (returns, *(each.type for each in values))))
        return self.call_for(returns, f"{PREFIX}{name}.{suffix}l", *values, _i32(length))

    def vector(self, name: str, *operands: Operand, length: Operand) -> Var:
        return self.instruction(name, REGISTER, *operands, length=length)

    def write_memory(self, name: str, *operands: Operand, length: Operand) -> None:
        values = [ex.as_expr(each) for each in operands]
        suffix = "".join(_letter(each.type) for each in values)
        self.call(f"{PREFIX}{name}.{suffix}l", *values, _i32(length))

    def logic(self, operation: str, *masks: Expr) -> Var:
        name = "neg" if operation == "not" else operation
        return self.call_for(MASK, f"{PREFIX}{name}m.{'m' * (1 + len(masks))}", *masks)

    def broadcast(self, bits: Operand, length: Operand) -> Var:
        return self.vector("vbrdl", bits, length=length)

    def merge(self, mask: Expr, then: Expr, otherwise: Operand, length: Operand) -> Var:
        return self.vector("vmrg", otherwise, then, mask, length=length)

    def extended(self, first: Expr, length: Operand, rest: Expr) -> Var:
        """`length` lanes of one register, and the other lanes of another."""
        return self.vector("vor", 0, first, rest, length=length)

    def words(self, value: Expr, length: Operand) -> Expr:
        """A mask as a register of zeros and ones. A register stays as it is."""
        if value.type != MASK:
            return value
        return self.merge(value, self.broadcast(1, length), 0, length)

    def from_words(self, words: Expr, dtype: DType, length: Operand) -> Expr:
        if dtype is not DType.bool_:
            return words
        return self.instruction("vfmklne", MASK, words, length=length)

    def wrapped(self, words: Expr, dtype: DType, length: Operand) -> Expr:
        """Extends the low bits of each lane, as its dtype demands."""
        spare = 64 - 8 * dtype.size
        if not spare:
            return words
        if not dtype.is_signed:
            return self.vector("vand", (1 << 64 - spare) - 1, words, length=length)
        raised = self.vector("vsll", words, spare, length=length)
        return self.vector("vsral", raised, spare, length=length)

    def lane(self, register: Expr, lane: int, dtype: DType) -> Expr:
        return lane_value(self.call_for(I64, f"{PREFIX}lvsl.svs", register, _i32(lane)), dtype)


def lane_bits(scalar: Expr) -> Expr:
    """The i64 that a lane with this value holds."""
    dtype = scalar.type.dtype
    shift = 32 * (dtype is DType.f32)
    if isinstance(scalar, ir.Const):
        bits = float_bits(scalar.value, dtype) if dtype.is_float else int(scalar.value)
        lowest = int(dtype.lowest) if dtype.is_signed else 0
        return ir.Const(I64, (bits - lowest) % (1 << 8 * dtype.size) + lowest << shift)
    if dtype.is_float:
        scalar = ex.reinterpret(scalar, Type(_UNSIGNED[dtype.size]))
    word = ex.convert(scalar, DType.i64)
    return ex.apply("shl", word, shift) if shift else word


def lane_value(word: Expr, dtype: DType) -> Expr:
    """The inverse of `lane_bits`."""
    if not dtype.is_float:
        return ex.convert(word, dtype)
    word = ex.apply("shr", word, 32) if dtype is DType.f32 else word
    return ex.reinterpret(ex.convert(word, _UNSIGNED[dtype.size]), Type(dtype))


def _letter(type_: Type) -> str:
    return "v" if type_ == REGISTER else "m" if type_ == MASK else "s"


def _i32(number: Operand) -> Expr:
    return ex.convert(ex.as_expr(number, DType.i32), DType.i32)
