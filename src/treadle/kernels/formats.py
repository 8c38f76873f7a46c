"""The forms in which a product's constant weights are stored. A new one is a row of `FORMATS`.

A *block* is what one column of the weights gives to one step of a multiplier: one weight, or a few
that are neighbours along k. A format says how a block is stored and read. The order of the blocks,
in panels or in tiles, is each family's own, and it fills their edges with bits that are all zero.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr


@frozen
class WeightFormat:
    name: str
    #: The multiplier gets `depth` weights of this dtype from a block.
    dtype: DType
    depth: int
    #: A block is one element of this dtype.
    stored: DType
    #: From weights [..., k, columns] to blocks [..., k / depth, columns]. Zeros fill the last.
    pack: Callable[[Array], Array]
    #: The weights that blocks stand for. This is what the format means.
    decode: Callable[[Array], Array]
    #: Takes what `ex.load` does, and gives the multiplier's operand from each lane's block.
    load: Callable[[Expr, Index, int, Expr | None], Expr] = ex.load

    @property
    def suffix(self) -> str:
        """For the name of a function that loads blocks. Plain loads are all the same code."""
        return "" if self.load is ex.load else f"_{self.name}"


def _plain(dtype: DType) -> WeightFormat:
    def pack(weights: Array) -> Array:
        with np.errstate(over="ignore"):
            return weights.astype(dtype.numpy, copy=False)

    return WeightFormat(str(dtype), dtype, 1, dtype, pack, lambda blocks: blocks)


def _in_words(dtype: DType, word: DType) -> WeightFormat:
    """As many weights as fill a word, with the first in its lowest bits."""
    depth = word.size // dtype.size

    def pack(weights: Array) -> Array:
        *outer, length, columns = weights.shape
        blocks = np.zeros((*outer, -(-length // depth), columns, depth), dtype.numpy)
        for place in range(depth):
            part = weights[..., place::depth, :]
            blocks[..., : part.shape[-2], :, place] = part
        return blocks.view(word.numpy)[..., 0]

    def decode(blocks: Array) -> Array:
        *outer, _, columns = blocks.shape
        weights = np.ascontiguousarray(blocks)[..., None].view(dtype.numpy)
        return weights.swapaxes(-1, -2).reshape(*outer, -1, columns)

    return WeightFormat(f"{dtype}x{depth}", dtype, depth, word, pack, decode)


def _widened(half: DType) -> WeightFormat:
    def load(pointer: Expr, offset: Index, lanes: int, mask: Expr | None) -> Expr:
        return ex.convert(ex.load(pointer, offset, lanes, mask), DType.f32)

    def decode(blocks: Array) -> Array:
        return blocks.astype(np.float32)

    return WeightFormat(f"wide_{half}", DType.f32, 1, half, _plain(half).pack, decode, load)


F32, F64 = _plain(DType.f32), _plain(DType.f64)
BF16 = _in_words(DType.bf16, DType.f32)
INT8 = _in_words(DType.i8, DType.i32)
#: Bytes are widened to these for a processor that cannot multiply them as they are.
INT16, INT32 = _in_words(DType.i16, DType.i32), _plain(DType.i32)
#: For an f32 multiplier, by the dtype that the weights have in the model.
WIDENED = {half: _widened(half) for half in (DType.f16, DType.bf16)}

FORMATS = (
    F32,
    F64,
    BF16,
    INT8,
    INT16,
    INT32,
    *map(_plain, (DType.f16, DType.bf16, DType.i8)),
)


def choose_format(dtype: DType, depth: int) -> WeightFormat:
    """The first that suits a multiplier which takes `depth` weights of `dtype` in a step."""
    return next(each for each in FORMATS if (each.dtype, each.depth) == (dtype, depth))
