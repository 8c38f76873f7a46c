"""Rounds float weights to the formats that a user can ask for."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from treadle.errors import ModelError
from treadle.graph.blocks import BF16, F16, BlockFormat, BlockMatrix, Blocks, identity_of
from treadle.ir.dtypes import Array, DType

#: Levels that a block's largest weight is tried at. Past 8 it is clipped, and the rest are finer.
_Q4_REACHES = 8.0, 7.0, 7.5, 8.5, 9.0


def converted(weights: Array | BlockMatrix, choice: str, name: str) -> BlockMatrix:
    """A [rows, length] matrix as "q8", "q4", "f16" or "bf16". It is rounded when it is read.

    Scales are bf16, which has the range of f32. Their precision does not matter, because the codes
    are chosen for the scale as it is stored.
    """
    rows, length = weights.shape
    rounded: Callable[[BlockFormat, Array], Blocks]
    if choice == "q8":
        block = next((size for size in (128, 64) if length % size == 0), 32)
        wanted, rounded = BlockFormat(8, block, DType.bf16, 128, byte_activations=True), _to_q8
    elif choice == "q4":
        wanted, rounded = BlockFormat(4, 32, DType.bf16, 8, byte_activations=True), _to_q4
    else:
        wanted, rounded = {"f16": F16, "bf16": BF16}[choice], _to_halves
    if isinstance(weights, BlockMatrix) and weights.format == wanted:
        return weights

    def read(chosen: Array) -> Blocks:
        part = np.zeros((len(chosen), wanted.padded(length)), np.float32)
        if isinstance(weights, BlockMatrix):
            part[:, :length] = weights.read(chosen).decode()[:, :length]
        else:
            part[:, :length] = weights[chosen]
        _check_range(part, wanted, choice, name)
        return rounded(wanted, part)

    source = weights if isinstance(weights, BlockMatrix) else identity_of(weights)
    return BlockMatrix(wanted, (rows, length), read, source)


def _check_range(weights: Array, wanted: BlockFormat, choice: str, name: str) -> None:
    if wanted.is_half:
        with np.errstate(over="ignore"):
            extremes = np.array([weights.min(), weights.max()]).astype(wanted.dtype.numpy)
            if np.isfinite(extremes).all():
                return
            lost = np.isfinite(weights) & ~np.isfinite(weights.astype(wanted.dtype.numpy))
    else:
        lost = ~np.isfinite(weights)
    if lost.any():
        remedy = "Use 'bf16', or keep" if wanted != BF16 else "Keep"
        raise ModelError(
            f"the weights of {name} hold {weights[lost][0]:g}, which {choice} cannot. "
            f"{remedy} the model's own weights."
        )


def _to_halves(wanted: BlockFormat, weights: Array) -> Blocks:
    return Blocks(wanted, weights.astype(wanted.dtype.numpy))


def _to_q8(wanted: BlockFormat, weights: Array) -> Blocks:
    blocks = weights.reshape(-1, wanted.block)
    # A little more, so that rounding the scale clips nothing.
    scales = (np.abs(blocks).max(axis=1) * np.float32((1 + 2**-8) / 127)).astype(wanted.dtype.numpy)
    return _coded(wanted, weights, _levels(blocks, scales[:, None], -127, 127), scales)


def _to_q4(wanted: BlockFormat, weights: Array) -> Blocks:
    """Levels reach further below zero than above, so a block's largest weight goes on that side."""
    blocks = np.ascontiguousarray(weights.reshape(-1, wanted.block).T)
    low, high = blocks.min(axis=0), blocks.max(axis=0)
    largest = np.where(high > -low, high, low)
    shares = blocks / np.where(largest == 0, 1, largest)
    dot = partial(np.einsum, "kb,kb->b")
    best, steps = np.zeros_like(largest), np.zeros_like(largest)
    for reach in _Q4_REACHES:
        levels = np.rint(shares * np.float32(-reach)).clip(-8, 7)
        overlap = dot(levels, shares)
        step = overlap / np.maximum(dot(levels, levels), 1)  # By least squares.
        is_better = overlap * step > best
        best, steps = np.where(is_better, overlap * step, best), np.where(is_better, step, steps)
    scales = (steps * largest).astype(wanted.dtype.numpy)
    return _coded(wanted, weights, _levels(blocks, scales, -8, 7).T, scales)


def _levels(blocks: Array, scales: Array, low: int, high: int) -> Array:
    steps = scales.astype(np.float32)
    return np.asarray(np.rint(blocks / np.where(steps == 0, 1, steps)).clip(low, high))


def _coded(wanted: BlockFormat, like: Array, levels: Array, scales: Array) -> Blocks:
    codes = (levels + wanted.zero).astype(np.uint8).reshape(like.shape)
    return Blocks(wanted, codes, scales.reshape(len(like), -1))
