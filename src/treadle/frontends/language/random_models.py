"""Models of a well-known shape with seeded random weights, for timing."""

from __future__ import annotations

import math
import zlib
from functools import partial

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.language import rotary
from treadle.frontends.language.attachments import Vocabulary
from treadle.frontends.language.checkpoint import (
    FAMILIES,
    Checkpoint,
    Description,
    Layer,
)
from treadle.frontends.language.ggml import BLOCK_TYPES
from treadle.frontends.language.tensors import FLOAT_TYPES, Tensor, row_bytes
from treadle.ir.dtypes import Array

#: Layers, width, inner width, heads, heads of keys, and vocabulary.
_SHAPES = {
    "llama-tiny": (2, 256, 512, 4, 2, 512),
    "llama-3.2-1b": (16, 2048, 8192, 32, 8, 128256),
}
#: The type of most matrices, and that of those which matter most.
_MIXES = {
    **{name.lower(): (name, name) for name in ("Q4_0", "Q8_0", "F16", "BF16")},
    "q4_k_m": ("Q4_K", "Q6_K"),
}
#: So many rows have one seed, so that any can be made without the others.
_ROWS = 64
_DEVIATION = 0.02


def random_model(name: str) -> Checkpoint:
    """`name` is a shape and a mix of types, as in llama-3.2-1b-q4_0."""
    shape, _, mix = name.rpartition("-")
    if shape not in _SHAPES or mix not in _MIXES:
        raise ModelError(
            f"there is no built-in language model named {name!r}",
            f"There are {' and '.join(f'{x}-TYPE' for x in _SHAPES)}, in {', '.join(_MIXES)}.",
        )
    depth, width, inner, heads, kv_heads, vocabulary = _SHAPES[shape]
    size, (usual, fine) = width // heads, _MIXES[mix]
    tensors = [_matrix("token_embd", fine, vocabulary, width), _ones("output_norm", width)]
    for layer in range(depth):
        # The layers in which llama.cpp's Q4_K_M spends more bits.
        is_fine = not depth // 8 <= layer < 7 * depth // 8 or (layer - depth // 8) % 3 == 2
        mixed, prefix = fine if is_fine else usual, f"blk.{layer}."
        tensors += (
            _ones(prefix + "attn_norm", width),
            _matrix(prefix + "attn_q", usual, width, width),
            _matrix(prefix + "attn_k", usual, kv_heads * size, width),
            _matrix(prefix + "attn_v", mixed, kv_heads * size, width),
            _matrix(prefix + "attn_output", usual, width, width),
            _ones(prefix + "ffn_norm", width),
            _matrix(prefix + "ffn_gate", usual, inner, width),
            _matrix(prefix + "ffn_up", usual, inner, width),
            _matrix(prefix + "ffn_down", mixed, width, inner),
        )
    layers = (Layer(rotary.plain(500_000.0, size)),) * depth
    sizes = width, inner, heads, kv_heads, size
    description = Description(FAMILIES["llama"], layers, *sizes, 131072, 1e-5, size**-0.5)
    return Checkpoint(description, {each.name: each for each in tensors}, _bytes)


def _bytes() -> Vocabulary:
    """The first 256 ids are bytes, and the others have no text."""
    tokens = {f"<0x{byte:02X}>": byte for byte in range(256)}
    model = {"type": "BPE", "vocab": tokens, "merges": [], "byte_fallback": True}
    return Vocabulary({"model": model, "decoder": {"type": "ByteFallback"}})


def _ones(name: str, width: int) -> Tensor:
    return Tensor(f"{name}.weight", "F32", (width,), lambda *rows: np.ones(width, np.float32))


def _matrix(name: str, kind: str, rows: int, length: int) -> Tensor:
    return Tensor(f"{name}.weight", kind, (rows, length), partial(_rows, name, kind, length))


def _rows(name: str, kind: str, length: int, start: int, stop: int) -> Array:
    chunks = range(start // _ROWS, -(-stop // _ROWS))
    words = _ROWS * row_bytes(name, kind, length) // 8
    seed = zlib.crc32(name.encode())
    bits = np.concatenate([np.random.SFC64([seed, each]).random_raw(words) for each in chunks])
    rows = bits.view(np.uint8).reshape(len(chunks) * _ROWS, -1)[start % _ROWS :][: stop - start]
    if kind in FLOAT_TYPES:
        values = rows.view(np.int16) * np.float32(_DEVIATION * math.sqrt(3) / 2**15)
        return values.astype(FLOAT_TYPES[kind].numpy)
    # Codes and small scales stay random. The f16 ones give the weights their size, and a mean of 0.
    records, form = rows.view(BLOCK_TYPES[kind].record), BLOCK_TYPES[kind].format
    scale = _DEVIATION * math.sqrt(12) / 2 ** (form.bits + max(form.sub_bits - 1, 0))
    signs = 1 - 2 * (records["low"][..., 0] & 1).astype(np.int8)
    records["scale"] = np.float16(scale) * signs
    if form.has_offsets:
        records["offset"] = np.float16(scale * (2**form.bits - 1) / 2) * signs
    return rows
