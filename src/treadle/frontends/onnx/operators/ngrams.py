"""Counts of n-grams of tokens."""

from collections.abc import Sequence

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.onnx.items import Strings
from treadle.frontends.onnx.ml import numbers_of
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import Array, DType
from treadle.ir.operations import INTEGERS


def _occurrences(rows: Value, grams: Array, most_skipped: int) -> Value:
    """[rows, grams]: how often each n-gram occurs, with any even gap of up to `most_skipped`."""
    length, size = rows.shape[1], grams.shape[1]
    gaps = ops.add(ops.iota(most_skipped + 1 if size > 1 else 1, 0, 3), 1)
    starts = ops.iota(length, 1, 3)
    matches = ops.less(ops.add(starts, ops.mul(gaps, size - 1)), length)
    for number in range(size):
        positions = ops.minimum(ops.add(starts, ops.mul(gaps, number)), length - 1)
        tokens = ops.take(rows, positions, 1)
        matches = ops.both(matches, ops.equal(tokens, ops.constant(grams[:, number].copy())))
    return ops.squeeze(ops.reduce(ops.cast(matches, DType.f32), "add", [1, 2]), [1, 2])


@operator("TfIdfVectorizer", since=9, strings=True)
def count_ngrams(
    x: Value | Strings,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Strings | None = None,
    weights: Sequence[float] = (),
) -> Value:
    if isinstance(x, Strings):
        x, pool_int64s = x.codes, numbers_of(pool_strings).tolist() if pool_strings else ()
    ops.check_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    ops.check_extents("max_skip_count", [max_skip_count], 0)
    ops.check_extents("ngram_indexes", ngram_indexes, 0)
    ops.common_dtype([x], INTEGERS, "TfIdfVectorizer")
    ops.check_rank(x, "the input", 1, 2)
    rows, columns = ops.flatten(ops.cast(x, DType.i64), -1), []
    pools = np.split(np.array(pool_int64s, np.int64), ngram_counts)[1:]
    if not pool_int64s or not pools or any(len(p) % n for n, p in enumerate(pools, 1)):
        raise ModelError("ngram_counts does not divide the pool into whole n-grams")
    for size, pool in enumerate(pools, 1):
        grams = pool.reshape(-1, size)
        if min_gram_length <= size <= max_gram_length:
            columns.append(_occurrences(rows, grams, max_skip_count))
        else:
            columns.append(ops.full((rows.shape[0], len(grams)), 0, DType.f32))
    counts = ops.concat(columns, 1)
    ops.check_length(
        "ngram_indexes", ngram_indexes, sum(len(p) // n for n, p in enumerate(pools, 1))
    )
    counts = ops.minimum(counts, 1) if mode == "IDF" else counts
    if weights and mode != "TF":
        ops.check_length("weights", weights, len(ngram_indexes))
        counts = ops.mul(counts, ops.constant(np.array(weights, np.float32)))
    width, places = max(ngram_indexes) + 1, ops.constant(np.array(ngram_indexes, np.int64))
    y = ops.scatter(
        ops.full((width, rows.shape[0]), 0, DType.f32), places, ops.swap_axes(counts, 0, 1), "add"
    )
    return ops.reshape(ops.swap_axes(y, 0, 1), (*x.shape[:-1], width))
