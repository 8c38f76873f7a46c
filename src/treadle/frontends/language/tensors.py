"""A stored tensor, which is read a few rows at a time, and only as the artifact is written."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.language.ggml import BLOCK_TYPES
from treadle.frontends.names import printable
from treadle.frozen import frozen
from treadle.graph.blocks import BF16, F16, BlockMatrix, Blocks
from treadle.graph.rounding import converted
from treadle.ir.dtypes import Array, DType

#: By the names that GGUF and safetensors share.
FLOAT_TYPES = {"F32": DType.f32, "F16": DType.f16, "BF16": DType.bf16}
_COMPARED_ROWS = 256


@frozen
class Tensor:
    """It counts as a matrix whose rows run along the last axis."""

    #: As its file has it.
    name: str
    type: str
    shape: tuple[int, ...]
    #: Gives the bytes of the rows from one number until before another, in any dtype and shape.
    read: Callable[[int, int], Array]

    @property
    def is_quantized(self) -> bool:
        return self.type in BLOCK_TYPES

    def values(self) -> Array:
        """All of it, in f32."""
        if self.is_quantized:
            return self._blocks().decode().reshape(self.shape)
        whole = self.read(0, math.prod(self.shape[:-1])).view(FLOAT_TYPES[self.type].numpy)
        return whole.astype(np.float32, copy=False).reshape(self.shape)

    def matrix(self, weights: str | None) -> Array | BlockMatrix:
        """As it is stored, or as `weights` says. What is quantized is never rounded again."""
        if weights == "f32" or (weights is None and self.type == "F32"):
            return self.values()
        if weights is None or self.is_quantized or weights == self.type.lower():
            return self._blocks()

        def read(rows: Array) -> Blocks:
            floats = self._rows(rows).view(FLOAT_TYPES[self.type].numpy)
            return converted(floats, weights, printable(self.name)).read(np.arange(len(rows)))

        empty = converted(np.empty((0, self.shape[-1]), np.float32), weights, self.name)
        return BlockMatrix(empty.format, self._extents, read)

    def is_stored_as(self, other: Tensor) -> bool:
        """Whether it has the same type, shape and bytes."""
        if (self.type, self.shape) != (other.type, other.shape):
            return False
        count = self._extents[0]
        spans = ((at, min(at + _COMPARED_ROWS, count)) for at in range(0, count, _COMPARED_ROWS))
        return self is other or all(
            self.read(*span).tobytes() == other.read(*span).tobytes() for span in spans
        )

    def reordered(self, order: Array) -> Tensor:
        """Along its first axis."""

        def read(start: int, stop: int) -> Array:
            if len(self.shape) == 1:
                return np.asarray(self.values()[order])
            return self._rows(order[start:stop])

        return replace(self, type="F32" if len(self.shape) == 1 else self.type, read=read)

    @property
    def _extents(self) -> tuple[int, int]:
        return math.prod(self.shape[:-1]), self.shape[-1]

    def _blocks(self) -> BlockMatrix:
        if kind := BLOCK_TYPES.get(self.type):
            return BlockMatrix(kind.format, self._extents, lambda at: kind.unpack(self._rows(at)))
        half = F16 if self.type == "F16" else BF16
        return BlockMatrix(
            half, self._extents, lambda at: Blocks(half, self._rows(at).view(half.dtype.numpy))
        )

    def _rows(self, rows: Array) -> Array:
        """The bytes of each."""
        start, stop = int(rows.min()), int(rows.max()) + 1
        span = self.read(start, stop).view(np.uint8).reshape(stop - start, -1)
        is_in_order = len(rows) == len(span) and (rows[1:] > rows[:-1]).all()
        return span if is_in_order else span[rows - start]


def row_bytes(name: str, kind: str, length: int) -> int:
    if kind in FLOAT_TYPES:
        return length * FLOAT_TYPES[kind].size
    if kind not in BLOCK_TYPES:
        raise ModelError(
            f"the tensor {printable(name)} has the type {kind}, which is not supported",
            f"Treadle reads {', '.join([*FLOAT_TYPES, *BLOCK_TYPES])}.",
        )
    groups, rest = divmod(length, BLOCK_TYPES[kind].format.group)
    if rest:
        raise ModelError(f"the tensor {printable(name)} has rows of {length}, which {kind} cannot")
    return groups * BLOCK_TYPES[kind].record.itemsize
