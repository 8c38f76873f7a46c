"""The GPUs' matrix instructions: what each computes, and which lane holds which element.

The layouts are those of AMD's matrix instruction calculator and of NVIDIA's PTX ISA.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Type


@frozen
class Layout:
    """How a wave holds a matrix: what each bit of a lane's and of an element's number stands for.

    From the lowest bit up, "m2" is bit 2 of the row, "n0" bit 0 of the column, and "k1" bit 1 of
    the depth. Lanes that differ only in a bit marked "-" hold copies.
    """

    lane_bits: tuple[str, ...]
    element_bits: tuple[str, ...]

    @property
    def elements(self) -> int:
        """In each lane."""
        return 1 << len(self.element_bits)

    def coordinate(self, axis: str, lane: Index, element: Index) -> Index:
        """Where an element of a lane lies along the axis "m", "n" or "k"."""
        return _gather(self.lane_bits, axis, lane) + _gather(self.element_bits, axis, element)

    def offsets(self, axis: str) -> list[int]:
        """How far each element of a lane lies from the lane's first, along an axis."""
        return [ix.evaluate(self.coordinate(axis, 0, n), {}) for n in range(self.elements)]

    def depth_group(self, lane: Index) -> Index:
        """Numbers the groups of lanes that hold the same k, from 0 up."""
        numbers = itertools.count()
        bits = tuple(f"k{next(numbers)}" if bit[0] == "k" else "-" for bit in self.lane_bits)
        return _gather(bits, "k", lane)


def _gather(bits: tuple[str, ...], axis: str, number: Index) -> Index:
    """Bits that stay neighbours move together, which keeps the index short."""
    moves = [(at, int(bit[1:]) - at) for at, bit in enumerate(bits) if bit[0] == axis]
    fields = []
    for (shift, _), run in itertools.groupby(enumerate(moves), lambda m: (m[1][1], m[1][0] - m[0])):
        positions = [at for _, (at, _) in run]
        field = number // (1 << positions[0]) % (1 << len(positions))
        fields.append(field * (1 << positions[0] + shift))
    return ix.total(fields)


@frozen
class MatrixInstruction:
    """`a[m, k] @ b[k, n] + c[m, n]`, by one wave."""

    name: str
    #: How its name starts in assembly.
    mnemonic: str
    intrinsic: str
    #: m, n and k.
    shape: tuple[int, int, int]
    dtype: DType
    accumulator: DType
    a: Layout
    b: Layout
    c: Layout
    chips: tuple[str, ...]
    #: Whether it is made of f32 instructions, one for each of a lane's elements of a and b.
    is_widened: bool = False

    @property
    def wave_size(self) -> int:
        return 1 << len(self.c.lane_bits)

    @property
    def operand_types(self) -> tuple[Type, Type, Type]:
        """One lane's part of a, b and c. The result has the type of c."""
        a, b = (Type(self.dtype, layout.elements) for layout in (self.a, self.b))
        return a, b, Type(self.accumulator, self.c.elements)


def accumulator_of(dtype: DType) -> DType:
    """What products of this dtype are added up in."""
    return {DType.f64: DType.f64, DType.i8: DType.i32}.get(dtype, DType.f32)


def _row(
    name: str, intrinsic: str, dtype: DType, chips: tuple[str, ...], a: str, c: str, b: str = ""
) -> MatrixInstruction:
    """A layout is written "lane bits | element bits". Unless it is given, b's mirrors a's."""
    layouts = [
        Layout(*(tuple(bits.split()) for bits in text.split("|")))
        for text in (a, b or a.replace("m", "n"), c)
    ]
    m, n, k = (1 << text.count(axis) for text, axis in ((c, "m"), (c, "n"), (a, "k")))
    accumulator, family = accumulator_of(dtype), name.partition("_")[0]
    mnemonic = f"v_{family}_{accumulator}_{m}x{n}x{k}"
    if family == "mma":
        mnemonic = f"mma.sync.aligned.m{m}n{n}k{k}"
    a_layout, b_layout, c_layout = layouts
    return MatrixInstruction(
        name,
        mnemonic,
        intrinsic,
        (m, n, k),
        dtype,
        accumulator,
        a_layout,
        b_layout,
        c_layout,
        chips,
    )


def _mfma(suffix: str, dtype: DType, chips: tuple[str, ...], a: str, c: str) -> MatrixInstruction:
    name = f"mfma_{suffix}".replace(".", "_")
    return _row(name, f"llvm.amdgcn.mfma.{suffix}", dtype, chips, a, c)


def _wmma(generation: str, dtype: DType, a: str, c: str) -> MatrixInstruction:
    wave = 1 << len(c.partition("|")[0].split())
    suffix = "i32.16x16x16.iu8" if dtype is DType.i8 else f"f32.16x16x16.{dtype}"
    name = f"wmma_{suffix.replace('.', '_')}.{generation}.w{wave}"
    chips = _RDNA3 if generation == "gfx11" else _RDNA4
    return _row(name, f"llvm.amdgcn.wmma.{suffix}", dtype, chips, a, c)


def _mma(
    shape: str, suffix: str, dtype: DType, chips: tuple[str, ...], a: str, b: str
) -> MatrixInstruction:
    c = "n1 n2 m0 m1 m2 | n0" + (" m3" if shape.startswith("m16") else "")
    intrinsic = f"llvm.nvvm.mma.{shape}.row.col.{suffix}"
    return _row(f"mma_{shape}_{dtype}", intrinsic, dtype, chips, a, c, b)


_RDNA3 = "gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151"
_RDNA4 = "gfx1201", "gfx1200"
_CDNA3 = "gfx942", "gfx950"
_CDNA2 = "gfx90a", *_CDNA3
_CDNA = "gfx908", *_CDNA2
_BEFORE_CDNA3 = "gfx908", "gfx90a"
_BLACKWELL = "sm_100", "sm_103", "sm_110", "sm_120", "sm_121"
_AMPERE = "sm_80", "sm_86", "sm_87", "sm_89", "sm_90", *_BLACKWELL
_TURING = "sm_75", *_AMPERE
_M16, _N16, _BYTES = "m0 m1 m2 m3", "n0 n1 n2 n3", "k2 k3 m0 m1 m2"
_C16, _C32 = f"{_N16} m2 m3 | m0 m1", f"{_N16} n4 m2 | m0 m1 m3 m4"
_F16, _BF16, _F32, _F64, _I8 = DType.f16, DType.bf16, DType.f32, DType.f64, DType.i8

#: Where a chip has several for one dtype, the best for general use comes first.
_ROWS = (
    _mfma("f32.16x16x4f32", _F32, _CDNA, f"{_M16} k0 k1 |", _C16),
    _mfma("f32.32x32x2f32", _F32, _CDNA, f"{_M16} m4 k0 |", _C32),
    _mfma("f32.16x16x32.f16", _F16, ("gfx950",), f"{_M16} k3 k4 | k0 k1 k2", _C16),
    _mfma("f32.16x16x16f16", _F16, _CDNA, f"{_M16} k2 k3 | k0 k1", _C16),
    _mfma("f32.32x32x8f16", _F16, _CDNA, f"{_M16} m4 k2 | k0 k1", _C32),
    _mfma("f32.16x16x16bf16.1k", _BF16, _CDNA2, f"{_M16} k2 k3 | k0 k1", _C16),
    _mfma("f32.32x32x8bf16.1k", _BF16, _CDNA2, f"{_M16} m4 k2 | k0 k1", _C32),
    _mfma("f32.16x16x8bf16", _BF16, _BEFORE_CDNA3, f"{_M16} k1 k2 | k0", _C16),
    _mfma("f32.32x32x4bf16", _BF16, _BEFORE_CDNA3, f"{_M16} m4 k1 | k0", _C32),
    _mfma("f64.16x16x4f64", _F64, _CDNA2, f"{_M16} k0 k1 |", f"{_N16} m0 m1 | m2 m3"),
    _mfma("i32.16x16x16i8", _I8, _BEFORE_CDNA3, f"{_M16} k2 k3 | k0 k1", _C16),
    _mfma("i32.32x32x8i8", _I8, _BEFORE_CDNA3, f"{_M16} m4 k2 | k0 k1", _C32),
    _mfma("i32.16x16x32.i8", _I8, _CDNA3, f"{_M16} k3 k4 | k0 k1 k2", _C16),
    _mfma("i32.32x32x16.i8", _I8, _CDNA3, f"{_M16} m4 k3 | k0 k1 k2", _C32),
    *(
        _wmma(generation, dtype, f"{_M16} {a}", f"{_N16} {c}")
        for generation, dtypes, a, c in (
            ("gfx11", (_F16, _BF16, _I8), "- | k0 k1 k2 k3", "m0 | m1 m2 m3"),
            ("gfx11", (_F16, _BF16, _I8), "- - | k0 k1 k2 k3", "m0 m1 | m2 m3"),
            ("gfx12", (_F16, _BF16), "k2 | k0 k1 k3", "m3 | m0 m1 m2"),
            ("gfx12", (_F16, _BF16), "k2 k3 | k0 k1", "m3 m2 | m0 m1"),
            ("gfx12", (_I8,), "k3 | k0 k1 k2", "m3 | m0 m1 m2"),
            ("gfx12", (_I8,), "k3 k2 | k0 k1", "m3 m2 | m0 m1"),
        )
        for dtype in dtypes
    ),
    _mma(
        "m16n8k16", "f32.f32", _F16, _AMPERE, "k1 k2 m0 m1 m2 | k0 m3 k3", "k1 k2 n0 n1 n2 | k0 k3"
    ),
    _mma("m16n8k8", "f32.f32", _F16, _TURING, "k1 k2 m0 m1 m2 | k0 m3", "k1 k2 n0 n1 n2 | k0"),
    _mma("m16n8k16", "bf16", _BF16, _AMPERE, "k1 k2 m0 m1 m2 | k0 m3 k3", "k1 k2 n0 n1 n2 | k0 k3"),
    _mma("m8n8k4", "f64", _F64, _AMPERE, "k0 k1 m0 m1 m2 |", "k0 k1 n0 n1 n2 |"),
    _mma("m16n8k32", "s8", _I8, _AMPERE, f"{_BYTES} | k0 k1 m3 k4", "k2 k3 n0 n1 n2 | k0 k1 k4"),
    _mma("m16n8k16", "s8", _I8, _AMPERE, f"{_BYTES} | k0 k1 m3", "k2 k3 n0 n1 n2 | k0 k1"),
    _mma("m8n8k16", "s8", _I8, _TURING, "k2 k3 m0 m1 m2 | k0 k1", "k2 k3 n0 n1 n2 | k0 k1"),
)


def _widened(row: MatrixInstruction) -> MatrixInstruction:
    """The order of k is free, so the same tile's f32 instruction takes the lanes as they are."""
    wide = next(each for each in _ROWS if each.dtype is _F32 and each.c == row.c)
    name, mnemonic, intrinsic = f"{row.name}.widened", wide.mnemonic, wide.intrinsic
    return replace(row, name=name, mnemonic=mnemonic, intrinsic=intrinsic, is_widened=True)


def flushes_subnormals(row: MatrixInstruction, chip: str) -> bool:
    """By "MI200 MFMA behavior specifics", in the manual of AMD's MIOpen."""
    return chip == "gfx90a" and chip in row.chips and row.dtype.size == 2 and not row.is_widened


_WIDENED = tuple(_widened(row) for row in _ROWS if flushes_subnormals(row, "gfx90a"))
INSTRUCTIONS = {row.name: row for row in (*_ROWS, *_WIDENED)}


def instructions_of(chip: str, wave_size: int) -> tuple[str, ...]:
    """The keys of `INSTRUCTIONS` for a chip such as "gfx90a" or "sm_80".

    The first for a dtype is the fastest that keeps subnormal numbers.
    """
    rows = [row for row in INSTRUCTIONS.values() if chip in row.chips]
    rows.sort(key=lambda row: flushes_subnormals(row, chip))
    return tuple(row.name for row in rows if row.wave_size == wave_size)
