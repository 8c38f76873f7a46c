"""Weights that are stored small: as integers with a scale for each block, or as 16-bit floats.

A matrix is [rows, length]. A row is one output channel or one embedding, and blocks run along it:

    weight = level(code) * scale + offset

`Blocks` is what that means, and every file's format is spelled in it with no loss. How the bits
lie in an artifact is up to a target's `kernels.layouts.BlockLayout`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import field, fields, replace

import numpy as np

from treadle.errors import ModelError
from treadle.frozen import frozen
from treadle.ir.dtypes import Array, DType

#: Every block of integers is a multiple of this long.
GRANULE = 16
#: About so many weights are unpacked at a time.
_CHUNK = 1 << 18


@frozen
class BlockFormat:
    #: Of a code, which is unsigned: 2 to 8. With 16, the codes are the weights themselves.
    bits: int
    #: The weights that share a scale.
    block: int
    #: Of the scales and the offsets, or of weights that have 16 bits.
    dtype: DType
    #: A code's level is its entry in `table`, or else the code less its block's zero point, or
    #: else the code less `zero`.
    zero: int = 0
    table: tuple[float, ...] = ()
    has_zero_points: bool = False
    has_offsets: bool = False
    #: If not 0, a *group* of blocks shares a scale and an offset, and each block multiplies them by
    #: integers of this many bits. Those are signed unless there are offsets.
    sub_bits: int = 0
    blocks_per_group: int = 1
    #: Whether a product by these weights may round its other operand to 8 bits, block by block.
    byte_activations: bool = False

    def __post_init__(self) -> None:
        assert self.is_half or (2 <= self.bits <= 8 and self.block % GRANULE == 0), self
        assert len(self.table) in (0, 1 << self.bits), self
        assert sum(map(bool, (self.zero, self.table, self.has_zero_points))) <= 1, self
        assert self.sub_bits or self.blocks_per_group == 1, self

    def __str__(self) -> str:
        if self.is_half:
            return str(self.dtype)
        kind = "table" if self.table else "affine" if self.is_affine else "int"
        return f"{kind}{self.bits}/{self.block}{'/a8' * self.byte_activations}"

    @property
    def is_half(self) -> bool:
        return self.bits == 16

    @property
    def is_affine(self) -> bool:
        return self.has_zero_points or self.has_offsets

    @property
    def group(self) -> int:
        return self.block * self.blocks_per_group

    @property
    def bits_per_weight(self) -> float:
        if self.is_half:
            return self.bits
        factors = 1 + self.has_offsets
        per_block = factors * self.sub_bits + self.has_zero_points * self.bits
        return self.bits + per_block / self.block + factors * 8 * self.dtype.size / self.group

    def padded(self, length: int) -> int:
        """A row's length in whole groups."""
        return -(-length // self.group) * self.group


F16, BF16 = BlockFormat(16, 1, DType.f16), BlockFormat(16, 1, DType.bf16)


@frozen(eq=False)
class Blocks:
    """Some rows, with an element for each number. Codes past a row's length are arbitrary."""

    format: BlockFormat
    #: u8 [rows, padded length]
    codes: Array
    #: [rows, groups]
    scales: Array | None = None
    offsets: Array | None = None
    #: u8 [rows, blocks]
    zero_points: Array | None = None
    #: i8 [rows, blocks]
    subscales: Array | None = None
    suboffsets: Array | None = None

    def levels(self) -> Array:
        if self.format.table:
            return np.array(self.format.table, np.float32)[self.codes]
        levels = self.codes.astype(np.float32)
        if self.zero_points is not None:
            levels -= self.zero_points.repeat(self.format.block, 1)
        elif self.format.zero:
            levels -= self.format.zero
        return levels

    def block_scales(self) -> Array:
        return self._for_each_block(self.scales, self.subscales, 1)

    def block_offsets(self) -> Array:
        return self._for_each_block(self.offsets, self.suboffsets, 0)

    def decode(self) -> Array:
        """The weights, in f32. This is what a format means."""
        weights = self.levels()
        blocks = weights.reshape(len(weights), -1, self.format.block)
        with np.errstate(all="ignore"):
            if self.scales is not None:
                blocks *= self.block_scales()[..., None]
            if self.offsets is not None:
                blocks += self.block_offsets()[..., None]
        return blocks.reshape(weights.shape)

    def _for_each_block(self, shared: Array | None, own: Array | None, neutral: int) -> Array:
        rows, length = self.codes.shape
        if shared is None:
            return np.full((rows, length // self.format.block), neutral, np.float32)
        numbers = shared.astype(np.float32).repeat(self.format.blocks_per_group, 1)
        return numbers if own is None else np.asarray(numbers * own)


@frozen(eq=False)
class BlockMatrix:
    """It holds only a way to read its rows, so a file's weights stay mapped, and stay packed."""

    format: BlockFormat
    shape: tuple[int, int]
    #: Unpacks the rows whose numbers are in an array, which is not empty.
    read: Callable[[Array], Blocks]
    #: Says where the weights come from, so that matrices which were made separately can be equal.
    #: Equal ones are stored once.
    source: Hashable = field(default_factory=object)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BlockMatrix) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> Hashable:
        return self.format, self.shape, self.source

    @property
    def nbytes(self) -> int:
        """With no gaps."""
        weights = self.shape[0] * self.format.padded(self.shape[1])
        return int(weights * self.format.bits_per_weight / 8)

    def chunks(self, multiple: int = 1) -> Iterator[tuple[int, Blocks]]:
        """Every row, a few at a time, with the number of the first."""
        rows, length = self.shape
        count = max(_CHUNK // max(length, 1) // multiple, 1) * multiple
        for first in range(0, rows, count):
            yield first, self.read(np.arange(first, min(first + count, rows)))

    def decode(self) -> Array:
        weights = np.empty(self.shape, np.float32)
        for first, blocks in self.chunks():
            weights[first : first + len(blocks.codes)] = blocks.decode()[:, : self.shape[1]]
        return weights

    def take(self, rows: slice | range | Array) -> BlockMatrix:
        chosen = np.arange(self.shape[0])[rows]
        return BlockMatrix(
            self.format, (len(chosen), self.shape[1]), lambda own: self.read(chosen[own])
        )

    def with_byte_activations(self) -> BlockMatrix:
        """The same weights. Those of 16 bits are always multiplied as floats."""
        if self.format.is_half or self.format.byte_activations:
            return self
        allowing = replace(self.format, byte_activations=True)
        return replace(
            self, format=allowing, read=lambda rows: replace(self.read(rows), format=allowing)
        )


def identity_of(array: Array) -> Hashable:
    """Equal for equal views of the same memory, for as long as something holds the array."""
    return array.ctypes.data, array.dtype, array.shape, array.strides


def halves(array: Array) -> BlockMatrix:
    """A matrix of f16 or bf16, which is not copied."""
    half = BlockFormat(16, 1, DType.of(array))
    shape = len(array), array.shape[1]
    return BlockMatrix(half, shape, lambda rows: Blocks(half, array[rows]), identity_of(array))


def concatenate(matrices: Sequence[BlockMatrix]) -> BlockMatrix:
    """The rows of one after those of another, so that several products can be one."""
    kinds = dict.fromkeys((each.format, each.shape[1]) for each in matrices)
    if len(kinds) != 1:
        listed = " and ".join(f"{length} of {kind}" for kind, length in kinds)
        raise ModelError(f"rows of {listed} cannot be in one matrix")
    ((common, length),) = kinds
    starts = np.cumsum([0, *(each.shape[0] for each in matrices)])

    def read(rows: Array) -> Blocks:
        owners = np.searchsorted(starts, rows, side="right") - 1
        parts = [matrices[int(n)].read(rows[owners == n] - starts[n]) for n in np.unique(owners)]
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.argsort(owners, kind="stable"))
        arrays = {
            each.name: np.concatenate([getattr(part, each.name) for part in parts])[order]
            for each in fields(Blocks)[1:]
            if getattr(parts[0], each.name) is not None
        }
        return Blocks(common, **arrays)

    return BlockMatrix(common, (int(starts[-1]), length), read)
