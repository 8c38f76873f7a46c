"""Which lane holds which element of a matrix instruction's operands.

The formulas restate AMD's matrix instruction calculator and NVIDIA's PTX ISA. They are written
apart from `targets.matrix`, on purpose: a mistake in either shows as a wrong product.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from treadle.frozen import frozen
from treadle.sim.llvm.text import size_of
from treadle.targets import Target

#: From a lane and the number of one of its elements to two coordinates.
Place: TypeAlias = Callable[[int, int], tuple[int, int]]

_MFMA = re.compile(r"llvm\.amdgcn\.mfma\.\w32\.(16|32)x\1x(\d+)\.?(f32|f16|bf16|i8)(?:\.1k)?")
_WMMA = re.compile(r"llvm\.amdgcn\.wmma\.\w32\.16x16x16\.(f16|bf16|iu8)\.\w+\.\w+")
_MMA = re.compile(r"llvm\.nvvm\.mma\.m(8|16)n8k(\d+)\.row\.col\.(f32\.f32|bf16|f64|s8)")
_ELEMENTS = {"f16": "half", "bf16": "i16", "f32": "float", "f64": "double", "i8": "i8"}


@frozen
class Layout:
    lanes: int
    m: int
    n: int
    k: int
    #: Of A and B: "f16", "bf16", "f32", "f64" or "i8".
    dtype: str
    #: These give (row, depth), (column, depth) and (row, column).
    a: Place
    b: Place
    c: Place
    #: How many lanes hold each element of A and B.
    copies: int = 1
    #: Whether subnormal operands and results count as zero.
    flushes: bool = False

    @property
    def total(self) -> str:
        """The LLVM type in which products are added up."""
        return {"f64": "double", "i8": "i32"}.get(self.dtype, "float")

    @property
    def slot_bytes(self) -> int:
        """Room for A or B as `total`s, and then for its own bits if there are copies to compare."""
        original = size_of(_ELEMENTS[self.dtype]) if self.copies > 1 else 0
        return self.k * max(self.m, self.n) * (size_of(self.total) + original)

    def fragment_type(self, operand: str) -> str:
        element = self.total if operand == "c" else _ELEMENTS[self.dtype]
        return f"<{len(self.places(operand, 0))} x {element}>"

    def places(self, operand: str, lane: int) -> list[tuple[int, int]]:
        """Of a lane's elements of "a", "b" or "c", in the order of its registers."""
        place, count = {
            "a": (self.a, self.m * self.k * self.copies),
            "b": (self.b, self.n * self.k * self.copies),
            "c": (self.c, self.m * self.n),
        }[operand]
        return [place(lane, element) for element in range(count // self.lanes)]


def layout_of(intrinsic: str, target: Target) -> Layout | None:
    if intrinsic == "llvm.amdgcn.mfma.f64.16x16x4f64":
        return _mfma(16, 4, "f64")
    if found := _MFMA.fullmatch(intrinsic):
        size, depth, dtype = int(found[1]), int(found[2]), found[3]
        # The shallower forms multiply several blocks at once.
        is_one_block = size * depth >= {"f32": 64, "bf16": 128}.get(dtype, 256)
        is_one_block &= size * depth >= 256 or not intrinsic.endswith(".1k")
        flushes = target.cpu == "gfx90a" and dtype in ("f16", "bf16")
        return replace(_mfma(size, depth, dtype), flushes=flushes) if is_one_block else None
    if found := _WMMA.fullmatch(intrinsic):
        generation = _rdna3 if target.cpu.startswith("gfx11") else _rdna4
        return generation(target.wave_size, found[1].replace("iu8", "i8"))
    if found := _MMA.fullmatch(intrinsic):
        dtype = {"f32.f32": "f16", "s8": "i8"}.get(found[3], found[3])
        is_volta_form = (found[1], dtype) == ("8", "f16")
        return None if is_volta_form else _mma(int(found[1]), int(found[2]), dtype)
    return None


def _mfma(size: int, depth: int, dtype: str) -> Layout:
    groups = 64 // size

    def factor(lane: int, element: int) -> tuple[int, int]:
        return lane % size, depth // groups * (lane // size) + element

    def total(lane: int, element: int) -> tuple[int, int]:
        if dtype == "f64":
            return 4 * element + lane // size, lane % size
        return 4 * groups * (element // 4) + 4 * (lane // size) + element % 4, lane % size

    return Layout(64, size, size, depth, dtype, factor, factor, total)


def _rdna3(lanes: int, dtype: str) -> Layout:
    groups = lanes // 16

    def factor(lane: int, element: int) -> tuple[int, int]:
        return lane % 16, element

    def total(lane: int, element: int) -> tuple[int, int]:
        return groups * element + lane // 16, lane % 16

    return Layout(lanes, 16, 16, 16, dtype, factor, factor, total, copies=groups)


def _rdna4(lanes: int, dtype: str) -> Layout:
    def along(lane: int, element: int) -> int:
        return 8 * (lane // 16 % 2) + 4 * (lane // 32) + element

    def factor(lane: int, element: int) -> tuple[int, int]:
        if dtype == "i8":
            return lane % 16, along(lane, element)
        return lane % 16, 8 * (element // 4) + 4 * (lane // 16) + element % 4

    def total(lane: int, element: int) -> tuple[int, int]:
        return along(lane, element), lane % 16

    return Layout(lanes, 16, 16, 16, dtype, factor, factor, total)


def _mma(rows: int, depth: int, dtype: str) -> Layout:
    """Four neighbouring lanes share a row of A, or a column of B, a register each at a time."""
    packed = {"f64": 1, "i8": 4}.get(dtype, 2)

    def a(lane: int, element: int) -> tuple[int, int]:
        register, within = divmod(element, packed)
        step, half = divmod(register, rows // 8)
        return lane // 4 + 8 * half, (4 * step + lane % 4) * packed + within

    def b(lane: int, element: int) -> tuple[int, int]:
        step, within = divmod(element, packed)
        return lane // 4, (4 * step + lane % 4) * packed + within

    def c(lane: int, element: int) -> tuple[int, int]:
        return lane // 4 + 8 * (element // 2), 2 * (lane % 4) + element % 2

    return Layout(32, rows, 8, depth, dtype, a, b, c)
