"""GGUF's types of quantized tensor: each block's fields, and their meaning as `Blocks`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from treadle.frozen import frozen
from treadle.graph.blocks import BlockFormat, Blocks
from treadle.ir.dtypes import Array, DType


@frozen
class BlockType:
    format: BlockFormat
    #: What the file has for one group of weights.
    record: np.dtype[np.void]
    #: From records [rows, groups] to the fields of `Blocks`, each as [rows, groups, ...].
    fields: Callable[[Array], dict[str, Array]]

    def unpack(self, rows: Array) -> Blocks:
        """From the bytes of some rows."""
        fields = self.fields(rows.view(self.record))
        flat = {name: np.ascontiguousarray(x).reshape(len(rows), -1) for name, x in fields.items()}
        return Blocks(self.format, **flat)


def _bits(packed: Array, width: int, run: int) -> Array:
    """Each `run` bytes hold that many numbers in their lowest `width` bits, then more above."""
    if width == run == 1:
        return np.unpackbits(packed, axis=-1, bitorder="little")
    # Whole words are shifted, since NumPy is slow over short rows of bytes.
    word = np.dtype(f"u{min(run, 8)}")
    words = np.ascontiguousarray(packed).view(word).reshape(-1, run // word.itemsize)
    mask = word.type(int.from_bytes(bytes([(1 << width) - 1] * word.itemsize)))
    piece = np.dtype(f"V{run}")
    numbers = np.empty((len(words), 8 // width), piece)
    for place in range(8 // width):
        numbers[:, place] = (words >> word.type(place * width) & mask).view(piece)[:, 0]
    return numbers.view(np.uint8).reshape(*packed.shape[:-1], -1)


def _small(x: Array) -> dict[str, Array]:
    names = x.dtype.names or ()
    codes = _bits(x["low"], 4, 16)
    if "high" in names:
        codes |= _bits(x["high"], 1, 1) * np.uint8(16)
    return {"codes": codes, "scales": x["scale"]} | (
        {"offsets": x["offset"]} if "offset" in names else {}
    )


def _q8(x: Array) -> dict[str, Array]:
    return {"codes": np.ascontiguousarray(x["low"]) ^ np.uint8(128), "scales": x["scale"]}


def _two_levels(x: Array, codes: Array, subscales: Array, suboffsets: Array) -> dict[str, Array]:
    shared = {"codes": codes, "scales": x["scale"], "offsets": -x["offset"]}
    return shared | {"subscales": subscales.view(np.int8), "suboffsets": suboffsets.view(np.int8)}


def _q2_k(x: Array) -> dict[str, Array]:
    return _two_levels(x, _bits(x["low"], 2, 32), x["sub"] & 15, x["sub"] >> 4)


def _q3_k(x: Array) -> dict[str, Array]:
    codes = _bits(x["low"], 2, 32) | _bits(x["high"], 1, 32) * np.uint8(4)
    sub = _bits(x["sub"], 4, 8) | _bits(x["sub_high"], 2, 4) << 4
    return {"codes": codes, "scales": x["scale"], "subscales": sub.view(np.int8) - 32}


def _q4_k(x: Array) -> dict[str, Array]:
    """And Q5_K. The last four blocks keep their top two bits above those of the first four."""
    codes = _bits(x["low"], 4, 32)
    if "high" in (x.dtype.names or ()):
        codes |= _bits(x["high"], 1, 32) * np.uint8(16)
    scales, offsets, rest = (x["sub"][..., start : start + 4] for start in (0, 4, 8))
    subscales, suboffsets = (
        np.concatenate([first & 63, low | first >> 6 << 4], axis=-1)
        for first, low in ((scales, rest & 15), (offsets, rest >> 4))
    )
    return _two_levels(x, codes, subscales, suboffsets)


def _q6_k(x: Array) -> dict[str, Array]:
    codes = _bits(x["low"], 4, 64) | _bits(x["high"], 2, 32) * np.uint8(16)
    return {"codes": codes, "scales": x["scale"], "subscales": x["sub"].view(np.int8)}


def _iq4_xs(x: Array) -> dict[str, Array]:
    sub = _bits(x["sub"], 4, 1) | _bits(x["sub_high"], 2, 1) << 4
    codes = _bits(x["low"], 4, 16)
    return {"codes": codes, "scales": x["scale"], "subscales": sub.view(np.int8) - 32}


def _type(
    fields: Callable[[Array], dict[str, Array]], record: str, bits: int, block: int, **rest: Any
) -> BlockType:
    """In `record`, a field is an f16, or has the number of bytes that follows its name."""
    parts = (each.partition(":") for each in record.split())
    dtype = np.dtype([(name, "u1", (int(n),)) if n else (name, "<f2") for name, _, n in parts])
    # These formats are defined with products in which activations have 8 bits.
    return BlockType(
        BlockFormat(bits, block, DType.f16, byte_activations=True, **rest), dtype, fields
    )


_IQ4 = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_of_16 = partial(_type, block=16, blocks_per_group=16)
_of_32 = partial(_type, block=32, blocks_per_group=8, sub_bits=6)

BLOCK_TYPES = {
    "Q4_0": _type(_small, "scale low:16", 4, 32, zero=8),
    "Q4_1": _type(_small, "scale offset low:16", 4, 32, has_offsets=True),
    "Q5_0": _type(_small, "scale high:4 low:16", 5, 32, zero=16),
    "Q5_1": _type(_small, "scale offset high:4 low:16", 5, 32, has_offsets=True),
    "Q8_0": _type(_q8, "scale low:32", 8, 32, zero=128),
    "Q2_K": _of_16(_q2_k, "sub:16 low:64 scale offset", 2, has_offsets=True, sub_bits=4),
    "Q3_K": _of_16(_q3_k, "high:32 low:64 sub:8 sub_high:4 scale", 3, zero=4, sub_bits=6),
    "Q4_K": _of_32(_q4_k, "scale offset sub:12 low:128", 4, has_offsets=True),
    "Q5_K": _of_32(_q4_k, "scale offset sub:12 high:32 low:128", 5, has_offsets=True),
    "Q6_K": _of_16(_q6_k, "low:128 high:64 sub:16 scale", 6, zero=32, sub_bits=8),
    "IQ4_NL": _type(_small, "scale low:16", 4, 32, table=_IQ4),
    "IQ4_XS": _of_32(_iq4_xs, "scale sub_high:2 sub:4 low:128", 4, table=_IQ4),
}
