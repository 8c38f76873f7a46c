"""Fragments on a GPU. Each lane holds its parts of the tiles of a matrix instruction."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.schedule.device.matrix import load_fragment, store_fragment
from treadle.schedule.program.fragments import Fragment, Fragments
from treadle.targets.matrix import INSTRUCTIONS, Layout, MatrixInstruction
from treadle.targets.target import Target

#: No layout gives a lane more than one in so many of a tile's elements.
_SHARERS = 16


class WaveFragments(Fragments):
    def __init__(self, b: Builder, target: Target, lane: Callable[[int], Index]) -> None:
        """`lane` gives the thread's place in a wave of some size."""
        super().__init__(b)
        assert target.gpu
        self._chip, self._lane = target.name, lane
        self._instructions = [INSTRUCTIONS[name] for name in target.gpu.matrix_instructions]

    def _room(self, count: Index) -> Index:
        return ix.ceildiv(count, _SHARERS)

    def _fill(self, fragment: Fragment, value: Expr) -> None:
        lanes = self._layout(fragment).elements
        for place in self._parts(fragment).values():
            self.b.store(fragment.pointer, place, ex.splat(value, lanes))

    def _move(self, fragment: Fragment, memory: Buffer, is_store: bool) -> None:
        layout, lane = self._layout(fragment), self._lane(self._instruction(fragment).wave_size)
        if is_store and fragment.axes != "mn":
            raise self._refusal("Only an accumulator can be stored.", "Store what it came from.")
        for corner, place in self._parts(fragment).items():
            tile = Buffer(memory.address(*corner), memory.shape, memory.strides)
            if is_store:
                part = self.b.let(ex.load(fragment.pointer, place, layout.elements))
                store_fragment(self.b, tile, layout, lane, part)
            else:
                part = load_fragment(tile, layout, fragment.axes, lane)
                self.b.store(fragment.pointer, place, part)

    def _multiply(self, d: Fragment, a: Fragment, b: Fragment, c: Fragment) -> None:
        instruction = self._instruction(a)
        if d.total is not instruction.accumulator or self._layout(d) != instruction.c:
            cause = f"{self._chip} cannot add products of {a.dtype.value} to {d.dtype.value}."
            raise self._refusal(cause, f"Use an accumulator of {instruction.accumulator.value}.")

        def part(fragment: Fragment, *corner: int) -> Expr:
            place = self._parts(fragment)[corner]
            return ex.load(fragment.pointer, place, self._layout(fragment).elements)

        for (row, column), place in self._parts(d).items():
            total = ex.convert(part(c, row, column), instruction.accumulator)
            for k in range(0, d.shape[2], instruction.shape[2]):
                factors = part(a, row, k), part(b, k, column)
                total = self.b.matrix_multiply(instruction.name, *factors, total)
            self.b.store(d.pointer, place, ex.convert(total, d.dtype))

    def _instruction(self, fragment: Fragment) -> MatrixInstruction:
        factors = {DType.f32: DType.f16, DType.i32: DType.i8}
        dtype = factors.get(fragment.total, fragment.dtype)
        dtype = dtype if fragment.axes == "mn" else fragment.dtype
        for each in self._instructions:
            pairs = zip(fragment.shape, each.shape, strict=True)
            if each.dtype is dtype and all(size % step == 0 for size, step in pairs):
                return each
        shapes = [f"{list(x.shape)} of {x.dtype.value}" for x in self._instructions]
        raise self._refusal(
            f"{self._chip} has no matrix instruction for {list(fragment.shape)} of {dtype.value}.",
            f"Use a multiple of {' or '.join(dict.fromkeys(shapes))}."
            if shapes
            else "Use no wmma.",
        )

    def _layout(self, fragment: Fragment) -> Layout:
        instruction = self._instruction(fragment)
        return {"mk": instruction.a, "kn": instruction.b, "mn": instruction.c}[fragment.axes]

    def _parts(self, fragment: Fragment) -> dict[tuple[int, ...], Index]:
        """Where the lane has its part of each of the instruction's tiles, by the tile's corner."""
        shape, lanes = self._instruction(fragment).shape, self._layout(fragment).elements
        steps = [shape["mnk".index(axis)] for axis in fragment.axes]
        corners = itertools.product(*map(range, (0, 0), fragment.extents, steps))
        start = fragment.number * (math.prod(fragment.extents) // _SHARERS)
        return {corner: start + n * lanes for n, corner in enumerate(corners)}
