"""The meaning, in NumPy, of the operators on a paged cache of keys and values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from treadle.graph.nodes import KEY_BLOCK, CachedAttention
from treadle.ir.dtypes import Array


def append(cache: Array, pages: Array, slots: Array, *parts: Array) -> Array:
    result = np.array(cache)
    result[pages, :, slots] = np.concatenate(parts, axis=1)
    return result


@np.errstate(all="ignore")
def attention(op: CachedAttention, arrays: Sequence[Array], shape: tuple[int, ...]) -> Array:
    q, keys, values, table, sequences, positions, *bias = arrays
    (tokens, heads, depth), (_, groups, page, features) = q.shape, values.shape
    parts = shape[2] if op.is_partial else 1
    result = np.empty((tokens, heads, parts, features + 2))
    for token, part in np.ndindex(tokens, parts):
        stop = int(positions[token]) + 1
        seen = np.arange(max(stop - (op.window or stop), 0), stop)
        seen = seen[seen // KEY_BLOCK % parts == part]
        rows = table[sequences[token], seen // page], slice(None), seen % page
        k, v = (x[rows].astype(np.float64).swapaxes(0, 1) for x in (keys, values))
        scores = q[token].reshape(groups, -1, depth) @ k.swapaxes(1, 2) * op.scale
        scores = op.cap * np.tanh(scores / op.cap) if op.cap else scores
        scores = scores + bias[0][token, seen] if bias else scores
        largest = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.where(np.isneginf(scores), 0, np.exp(scores - largest))
        row = np.concatenate([weights @ v, largest, weights.sum(-1, keepdims=True)], axis=-1)
        result[token, :, part] = row.reshape(heads, -1)
    return (result if op.is_partial else merge(result)).astype(np.float32)


@np.errstate(all="ignore")
def merge(parts: Array) -> Array:
    largest = parts[..., -2:-1]
    whole = (parts * np.exp(largest - largest.max(2, keepdims=True))).astype(np.float64)
    return np.asarray(whole[..., :-2].sum(2) / whole[..., -1:].sum(2), parts.dtype)
