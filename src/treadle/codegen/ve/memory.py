"""Vector loads and stores, and what else must go through memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from treadle.codegen.ve.unit import LANES, Unit, lane_bits, lane_value
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr, Var

_WORD = 8
#: The endings of the instructions that load and store a dtype. None moves fewer than 4 bytes.
_ENDINGS = {
    DType.f32: ("u", "u"),
    DType.i32: ("lsx", "l"),
    DType.u32: ("lzx", "l"),
    **dict.fromkeys((DType.i64, DType.u64, DType.f64), ("", "")),
}


class Place(NamedTuple):
    """Elements a stride apart from `start` on, or with a register there, at its offsets."""

    pointer: Expr
    start: Index | Expr
    stride: Index
    length: Index
    mask: Expr | None


class Memory:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._areas: dict[str, Var] = {}

    @property
    def allocations(self) -> list[ir.Stmt]:
        """For the start of the function."""
        return [ir.Allocate(area, LANES) for area in self._areas.values()]

    def load(self, place: Place) -> Expr:
        """A register, in which the lanes that are masked off are 0."""
        unit, (pointer, start, stride, length, mask) = self._unit, place
        dtype = pointer.type.dtype
        if dtype not in _ENDINGS:
            with self._each_lane(place) as (lane, offset, is_on):
                element = ex.load(pointer, offset, mask=is_on)
                unit.store(self._area("values"), lane, lane_bits(element))
            return unit.vector("vld", _WORD, self._area("values"), length=length)
        ending = _ENDINGS[dtype][0]
        if mask is None and not isinstance(start, Expr):
            first = ex.address(pointer, start)
            return unit.vector(f"vld{ending}", stride * dtype.size, first, length=length)
        # Of the loads, only a gather takes a mask.
        masks = [mask] if mask else []
        found = unit.vector(f"vgt{ending}", self._addresses(place), 0, 0, *masks, length=length)
        return unit.merge(mask, found, 0, length) if mask else found

    def store(self, place: Place, words: Expr) -> None:
        unit, (pointer, start, stride, length, mask) = self._unit, place
        dtype, masks = pointer.type.dtype, [mask] if mask else []
        if dtype not in _ENDINGS:
            values = self.dumped("values", words, length)
            with self._each_lane(place) as (lane, offset, is_on):
                unit.store(pointer, offset, lane_value(ex.load(values, lane), dtype), is_on)
        elif isinstance(start, Expr):
            name = f"vsc{_ENDINGS[dtype][1]}"
            unit.write_memory(name, words, self._addresses(place), 0, 0, *masks, length=length)
        else:
            name, first = f"vst{_ENDINGS[dtype][1]}", ex.address(pointer, start)
            unit.write_memory(name, words, stride * dtype.size, first, *masks, length=length)

    def dumped(self, name: str, value: Expr, length: Index) -> Var:
        """A pointer to a register's lanes, for scalar code to read."""
        words = self._unit.words(value, length)
        self._unit.write_memory("vst", words, _WORD, self._area(name), length=length)
        return self._area(name)

    def shuffle(self, sources: Sequence[Expr], count: int, lanes: Sequence[int]) -> Expr:
        """`sources` point to `count` lanes each. Evenly spaced lanes move together."""
        unit, result = self._unit, self._area("shuffled")
        for position, length in _runs(lanes, count):
            which, first = divmod(lanes[position], count)
            stride = lanes[position + 1] - lanes[position] if length > 1 else 1
            if length <= 2:
                for n in range(length):
                    unit.store(result, position + n, ex.load(sources[which], first + n * stride))
                continue
            start = ex.address(sources[which], first)
            run = unit.vector("vld", stride * _WORD, start, length=length)
            if length == len(lanes):
                return run
            unit.write_memory("vst", run, _WORD, ex.address(result, position), length=length)
        return unit.vector("vld", _WORD, result, length=len(lanes))

    def ramp(self, start: Index, stride: Index, length: Index) -> Expr:
        unit = self._unit
        ramp = unit.vector("vseq", length=length)
        ramp = ramp if stride == 1 else unit.vector("vmulul", stride, ramp, length=length)
        return ramp if start == 0 else unit.vector("vaddul", start, ramp, length=length)

    def _addresses(self, place: Place) -> Expr:
        pointer, start, stride, length, _ = place
        offsets = start if isinstance(start, Expr) else self.ramp(start, stride, length)
        shift, base = pointer.type.dtype.size.bit_length() - 1, ex.reinterpret(pointer, ir.I64)
        return self._unit.vector("vsfa", offsets, shift, base, length=length)

    @contextmanager
    def _each_lane(self, place: Place) -> Iterator[tuple[Index, Index, Expr | None]]:
        unit, (_, start, stride, length, mask) = self._unit, place
        flags = mask and self.dumped("flags", mask, length)
        start = self.dumped("offsets", start, length) if isinstance(start, Expr) else start
        with unit.loop("lane", length) as lane:
            if isinstance(start, Expr):
                offset: Index = unit.symbol(ex.load(start, lane), "offset", low=None)
            else:
                offset = start + lane * stride
            yield lane, offset, flags and ex.apply("ne", ex.load(flags, lane), 0)

    def _area(self, name: str) -> Var:
        return self._areas.setdefault(name, Var(ir.pointer_to(DType.i64, "private"), name))


def _runs(lanes: Sequence[int], count: int) -> Iterator[tuple[int, int]]:
    """The position and length of each stretch that takes even steps within one source."""
    first = 0
    while first < len(lanes):
        end = first + 1
        while (
            end < len(lanes)
            and lanes[end] // count == lanes[first] // count
            and lanes[end] - lanes[end - 1] == lanes[first + 1] - lanes[first]
        ):
            end += 1
        yield first, end - first
        first = end
