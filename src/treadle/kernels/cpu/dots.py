"""The instructions that multiply and add in a register tile.

Each works on 32-bit *words*. A word holds one f32, two bf16 or four bytes that are neighbours
along the sum, and each lane of the total gains the products of two words' elements. Counted in
words, a product is the same for all of them. Only f64 has words of 64 bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Expr, Type
from treadle.kernels import formats
from treadle.kernels.formats import WeightFormat
from treadle.targets.target import Target

EVEN_BYTES = 0x00FF00FF


def multiply_add(left: Expr, right: ex.Operand, total: Expr) -> Expr:
    is_float = total.type.dtype.is_float
    return ex.fma(left, right, total) if is_float else ex.add(total, ex.mul(left, right))


@frozen
class Dot:
    left: DType
    right: WeightFormat
    #: Also the dtype as which words are stored and loaded.
    total: DType
    #: The LLVM intrinsic, and the dtype as which it takes its factors.
    instruction: str = ""
    operands: DType = DType.i32
    #: Whether the instruction gives only the products, which must then be added.
    is_unfused: bool = False
    #: An instruction that comes first, and adds neighbouring products in 16 bits. Those sums
    #: saturate: see `saturation`.
    pairing: str = ""
    #: Whether that gets one byte of each pair at a time, which is exact and twice the work.
    is_careful: bool = False

    @property
    def group(self) -> int:
        """The elements in a word."""
        return self.total.size // self.left.size

    @property
    def cycles(self) -> float:
        """About what one `accumulate` takes in a tile."""
        return 1.0 if self.pairing else 0.7 if self.is_unfused else 0.5

    def accumulate(self, sums: Expr, left: Expr, right: Expr) -> Expr:
        """All three are vectors of words."""
        if not self.instruction:
            return multiply_add(left, right, sums)
        if self.is_careful:
            quick = replace(self, is_careful=False)
            even, odd = (ex.apply("and", left, mask) for mask in (EVEN_BYTES, ~EVEN_BYTES))
            return quick.accumulate(quick.accumulate(sums, even, right), odd, right)
        factors = self._factors(left, right)
        if self.pairing:
            pairs = self.pair_sums(left, right)
            factors = pairs, ir.Const(pairs.type, 1)
        if self.is_unfused:
            return ex.add(sums, ir.Intrinsic(sums.type, self.instruction, factors))
        return ir.Intrinsic(sums.type, self.instruction, (sums, *factors))

    def pair_sums(self, left: Expr, right: Expr) -> Expr:
        halves = Type(DType.i16, 2 * left.type.lanes)
        return ir.Intrinsic(halves, self.pairing, self._factors(left, right))

    def _factors(self, left: Expr, right: Expr) -> tuple[Expr, Expr]:
        factor = Type(self.operands, left.type.lanes * 4 // self.operands.size)
        return ex.reinterpret(left, factor), ex.reinterpret(right, factor)

    def word(self, elements: Sequence[Expr]) -> Expr:
        """From neighbours of the dtype `left`, or from vectors of them."""
        if self.group == 1:
            return elements[0]
        lanes, bits = elements[0].type.lanes, 8 * self.left.size
        unsigned = (ex.reinterpret(x, Type(DType[f"u{bits}"], lanes)) for x in elements)
        placed = (
            ex.apply("shl", ex.convert(x, DType.u32), n * bits) for n, x in enumerate(unsigned)
        )
        return ex.reinterpret(reduce(partial(ex.apply, "or"), placed), Type(self.total, lanes))

    def narrow(self, vector: Expr) -> Expr:
        """Elements of the left operand in the dtype that the instruction reads."""
        if self is _AVX512_BF16:
            return ir.Intrinsic(Type(self.left, 16), _ROUND_TO_BF16, (vector,))
        return ex.convert(vector, self.left)


F32 = Dot(DType.f32, formats.F32, DType.f32)
F64 = Dot(DType.f64, formats.F64, DType.f64)
_I32 = Dot(DType.i32, formats.INT32, DType.i32)

# The loop IR carries a bf16 as its bits. LLVM still reads these intrinsics with integer types.
_ROUND_TO_BF16 = "llvm.x86.avx512bf16.cvtneps2bf16.512"
_AVX512_BF16 = Dot(DType.bf16, formats.BF16, DType.f32, "llvm.x86.avx512bf16.dpbf16ps.512")
_BFDOT = Dot(DType.bf16, formats.BF16, DType.f32, "llvm.aarch64.neon.bfdot.v4f32.v16i8", DType.i8)


def _bytes(left: DType, instruction: str) -> Dot:
    return Dot(left, formats.INT8, DType.i32, instruction, DType.i8)


def _pairs(instruction: str) -> Dot:
    return Dot(DType.i16, formats.INT16, DType.i32, instruction, DType.i16, is_unfused=True)


def _paired_bytes(pairing: str, instruction: str) -> Dot:
    """Three instructions, where 16-bit operands take four and twice the loads."""
    return replace(_bytes(DType.u8, instruction), is_unfused=True, pairing=pairing)


#: The feature and the vector width that each needs, with the best first.
_BF16_DOTS = (("avx512bf16", 64, _AVX512_BF16), ("bf16", 16, _BFDOT))
_INTEGER_DOTS = (
    ("avx512vnni", 64, _bytes(DType.u8, "llvm.x86.avx512.vpdpbusd.512")),
    ("avxvnni", 32, _bytes(DType.u8, "llvm.x86.avx512.vpdpbusd.256")),
    ("dotprod", 16, _bytes(DType.i8, "llvm.aarch64.neon.sdot.v4i32.v16i8")),
    ("avx512bw", 64, _pairs("llvm.x86.avx512.pmaddw.d.512")),
    ("avx2", 32, _pairs("llvm.x86.avx2.pmadd.wd")),
    ("sse2", 16, _pairs("llvm.x86.sse2.pmadd.wd")),
)
_PAIRED_BYTE_DOTS = (
    (
        "avx512bw",
        64,
        _paired_bytes("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    ),
    ("avx2", 32, _paired_bytes("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd")),
    ("ssse3", 16, _paired_bytes("llvm.x86.ssse3.pmadd.ub.sw.128", "llvm.x86.sse2.pmadd.wd")),
)


def bf16_dot(target: Target) -> Dot | None:
    return _first(_BF16_DOTS, target)


def integer_dot(target: Target) -> Dot:
    """The fastest way to multiply 8-bit integers that never saturates."""
    return _first(_INTEGER_DOTS, target) or _I32


def paired_byte_dot(target: Target) -> Dot | None:
    """A way that is faster still where its sums seldom saturate."""
    return _first(_PAIRED_BYTE_DOTS, target) if integer_dot(target).is_unfused else None


def choose_dot(target: Target, precision: str, left: DType) -> Dot:
    """For a product of `left` and constant weights."""
    if left.is_integer:
        return (left is DType.u8 and paired_byte_dot(target)) or integer_dot(target)
    return (precision == "bf16" and bf16_dot(target)) or F32


def _first(table: tuple[tuple[str, int, Dot], ...], target: Target) -> Dot | None:
    for feature, vector_bytes, dot in table:
        if (
            feature in target.features
            and vector_bytes == target.vector_bytes
            and target.most_lanes > 1
        ):
            return dot
    return None
