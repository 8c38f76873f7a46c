"""Attention for decoders: rotary embeddings, and a cache of keys and values in pages.

The tokens of all sequences are the rows of one batch. A sequence owns a list of pages, which is its
row of a table, so sequences of any lengths share a cache and a pass over the weights.
"""

from __future__ import annotations

import numpy as np

from treadle.errors import ModelError
from treadle.frozen import frozen
from treadle.graph import nodes as g
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index

#: The tokens in a page, unless a model says otherwise.
PAGE = g.KEY_BLOCK


@frozen
class Paging:
    """Where each token lies in a cache. All the layers of a model share one."""

    positions: Value
    sequences: Value
    table: Value
    #: The page of each token, and its slot there.
    pages: Value
    slots: Value

    @staticmethod
    def of(
        positions: Value, sequences: Value, table: Value, pages: Index, page: Index = PAGE
    ) -> Paging:
        """For a cache of `pages` pages of `page` tokens.

        Numbers that are out of range are clipped, because a check would make a GPU wait.
        """
        (tokens,), (count, width) = positions.shape, table.shape
        for size in (count, width, pages, page):
            message = "a cache of ", (pages, page), " with a table of ", table.shape
            ops.require(ix.minimum(tokens, 1), "le", size, *message, " has no room for a token")
        positions = ops.clip(positions, 0, width * page - 1)
        sequences = ops.clip(ops.with_shape(sequences, (tokens,), "sequences"), 0, count - 1)
        table = ops.clip(table, 0, pages - 1)
        entries, slots = sequences, positions
        if width != 1:
            entries = ops.add(ops.mul(sequences, width), ops.div(positions, page))
            slots = ops.elementwise("rem", positions, page)
        own = ops.take(ops.reshape(table, [count * width]), entries, 0)
        return Paging(positions, sequences, table, own, slots)

    @staticmethod
    def consecutive(starts: Value, length: Index, capacity: Index) -> Paging:
        """For `length` tokens of each sequence, from its start on, in one page of its own."""
        (batch,), numbers = starts.shape, ops.iota(starts.shape[0], 0, 2)
        positions, sequences = (
            ops.reshape(ops.broadcast_to(x, (batch, length)), [batch * length])
            for x in (ops.add(ops.unsqueeze(starts, [1]), ops.iota(length)), numbers)
        )
        positions = ops.clip(positions, 0, capacity - 1)
        return Paging(positions, sequences, numbers, sequences, positions)

    def append(self, cache: Value, *parts: Value) -> Value:
        """The cache [pages, heads, page, size], with a row [heads, size] for each token."""
        heads = ix.total(part.shape[1] for part in parts)
        ops.require(heads, "eq", cache.shape[1], "the cache ", cache.shape, " needs heads: ", heads)
        shapes = [(*self.slots.shape, part.shape[1], cache.shape[3]) for part in parts]
        rows = [
            ops.cast(ops.with_shape(part, shape, "what is cached"), cache.dtype)
            for part, shape in zip(parts, shapes, strict=True)
        ]
        inputs = cache, self.pages, self.slots, *rows
        return ops.emit(g.Append(), inputs, cache.dtype, cache.shape)

    def attention(self, op: g.CachedAttention, q: Value, keys: Value, values: Value) -> Value:
        heads, groups, sizes = q.shape[1], keys.shape[1], (keys.shape[3], values.shape[3])
        if ix.symbols_of(heads, groups, *sizes) or 0 in (heads, groups, *sizes) or heads % groups:
            raise ModelError(
                f"queries {list(q.shape)} do not fit keys {list(keys.shape)}: their heads must "
                "have fixed sizes, and each head of keys must serve as many heads of queries"
            )
        if op.window is not None and op.window < 1:
            raise ModelError(f"a window of attention must be at least 1, not {op.window}")
        rows = *self.slots.shape, heads
        q = ops.cast(ops.with_shape(q, (*rows, sizes[0]), "the tensor of queries"), DType.f32)
        values = ops.with_shape(values, (*keys.shape[:3], sizes[1]), "the cache of values")
        inputs = q, keys, values, self.table, self.sequences, self.positions
        return ops.emit(op, inputs, DType.f32, (*rows, sizes[1]))


def attend(
    q: Value,
    k: Value,
    v: Value,
    cache: Value,
    where: Paging,
    *,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
) -> tuple[Value, Value]:
    """Causal attention, and the next value of a cache that has keys and then values as its heads.

    q, k, v and the result are [tokens, heads, size].
    """
    cache, groups = where.append(cache, k, v), k.shape[1]
    keys, values = (ops.slice_axis(cache, 1, first, groups) for first in (0, groups))
    return where.attention(g.CachedAttention(scale, window, cap), q, keys, values), cache


@frozen
class Rotation:
    """A rotary embedding, spelled with shifts so that every kernel reads it in whole vectors."""

    #: [tokens, 1, size]: the factor of each element, and that of its partner.
    own: Value
    partner: Value
    #: [size]: whether an element's partner comes `distance` after it, and not before.
    is_first: Value
    distance: int

    @staticmethod
    def of(cos: Value, sin: Value, size: int, *, interleaved: bool = False) -> Rotation:
        """From [tokens, pairs]. The elements after the first `2 * pairs` stay as they are.

        A pair is two neighbours if they are `interleaved`, and else lies `pairs` apart.
        """
        pairs, at = cos.shape[-1], np.arange(size)
        if not isinstance(pairs, int) or not 0 < 2 * pairs <= size:
            raise ModelError(f"cannot rotate {pairs} pairs in a head of {size} elements")
        pair, is_first = (at // 2, at % 2 == 0) if interleaved else (at % pairs, at < pairs)
        is_turned = ops.constant(at < 2 * pairs)
        cos, sin = (ops.take(x, ops.constant(np.minimum(pair, pairs - 1)), 1) for x in (cos, sin))
        sin = ops.mul(sin, ops.constant(np.where(is_first, -1, 1), sin.dtype))
        own, partner = (
            ops.unsqueeze(ops.where(is_turned, x, rest), [1]) for x, rest in ((cos, 1), (sin, 0))
        )
        return Rotation(own, partner, ops.constant(is_first), 1 if interleaved else pairs)

    def __call__(self, x: Value) -> Value:
        """x is [tokens, heads, size]."""
        zero, step = ops.scalar(0, x.dtype), self.distance
        later, earlier = (ops.pad(x, (0, 0, n), (0, 0, -n), zero) for n in (-step, step))
        turned = ops.mul(ops.where(self.is_first, later, earlier), self.partner)
        return ops.elementwise("fma", x, self.own, turned)
