"""Constant tensors of small integers, which stay as the file has them until a kernel packs them."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from treadle.frozen import frozen
from treadle.graph.blocks import identity_of
from treadle.ir.dtypes import Array


@frozen(eq=False)
class Codes:
    name: str
    shape: tuple[int, ...]
    bits: int
    is_signed: bool
    #: u8. A byte holds `per_byte` neighbours along the last axis, the first in its lowest bits.
    data: Array
    per_byte: int = 1

    @staticmethod
    def of_bytes(name: str, array: Array) -> Codes:
        return Codes(name, array.shape, 8, array.dtype.kind == "i", array.view(np.uint8))

    @staticmethod
    def of_rows(name: str, shape: tuple[int, ...], bits: int, data: Array) -> Codes:
        """Unsigned integers, of which each row begins a new byte."""
        return Codes(name, shape, bits, False, data.reshape(*shape[:-1], -1), 8 // bits)

    @staticmethod
    def of_stream(name: str, shape: tuple[int, ...], bits: int, signed: bool, data: Array) -> Codes:
        """Integers with no gap between one row and the next."""
        per_byte = 8 // bits
        if shape and shape[-1] % per_byte == 0:
            rows = data.reshape(*shape[:-1], shape[-1] // per_byte)
            return Codes(name, shape, bits, signed, rows, per_byte)
        each = _spread(data, bits, per_byte)[: math.prod(shape)]
        return Codes(name, shape, bits, signed, each.reshape(shape))

    @property
    def bias(self) -> int:
        """What `unsigned` and `lines` add to every integer."""
        return self.is_signed << self.bits - 1

    def unsigned(self) -> Array:
        data = self.data
        if self.per_byte > 1:
            data = _spread(data, self.bits, self.per_byte)[..., : self.shape[-1]]
        return np.asarray(data ^ self.bias)

    def integers(self) -> Array:
        """As bytes."""
        return np.asarray(self.unsigned() - np.int16(self.bias), "i1" if self.is_signed else "u1")

    def flattened(self, axis: int) -> Codes:
        """As a matrix, whose columns are the axes from this one on."""
        shape = math.prod(self.shape[:axis]), math.prod(self.shape[axis:])
        return replace(self, shape=shape, data=self.data.reshape(shape[0], -1))

    def lines(self, axis: int, chosen: Array) -> Array:
        """Some of the lines along an axis, which are numbered in the order of the other axes."""
        *outer, last = np.unravel_index(chosen, (*self.shape[:axis], *self.shape[axis + 1 :]))
        moved = np.moveaxis(self.data, axis, -1)
        if axis == len(self.shape) - 1 or self.per_byte == 1:
            lines = _spread(moved[*outer, last], self.bits, self.per_byte)[:, : self.shape[axis]]
        else:
            shifts = (last % self.per_byte * self.bits).astype(np.uint8)[:, None]
            lines = moved[*outer, last // self.per_byte] >> shifts & (1 << self.bits) - 1
        return lines ^ self.bias if self.is_signed else lines

    def identity(self, axis: int) -> object:
        """Equal for equal `lines`, though one tensor may be a transposed view of the other."""
        return identity_of(np.moveaxis(self.data, axis, -1)), self.bits, self.is_signed


def _spread(data: Array, bits: int, per_byte: int) -> Array:
    """A byte for each integer."""
    if per_byte == 1:
        return data
    each = np.empty((*data.shape[:-1], data.shape[-1] * per_byte), np.uint8)
    for place in range(per_byte):
        each[..., place::per_byte] = data >> place * bits & (1 << bits) - 1
    return each
