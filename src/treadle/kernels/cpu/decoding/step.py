"""One token's attention, whose speed is that of memory. A vector's lanes lie along a head.

Each key and value is converted in a register, for all the heads of queries that share it. While a
block's keys are multiplied its values are fetched, and while its values are, the next block's keys.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from treadle.graph.nodes import KEY_BLOCK
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr, Type
from treadle.kernels.cpu.decoding.blocks import Block, Share, in_bunches, larger, vectors_of
from treadle.kernels.decoding import LEAST_SCORE
from treadle.loops.vectorize import Lanes, accumulator, vector_for

#: A register tile has this many keys, or vectors of a value, for each of its heads.
_TILE = 4
_MOST_HEADS = 6
#: The share of the next keys that is fetched during the softmax, so that memory is never idle.
_FETCHED_EARLY = 0.25


def attend(share: Share, token: Index, position: Index) -> None:
    c, b, s = share.cached, share.cached.frame.b, _Step(share)
    with b.loop("member", c.group) as member:
        s.start(token, member)
    with share.blocks(c.first_key(position), position + 1) as block:
        in_bunches(c, c.group, s.heads, partial(s.multiply, block))
        with b.loop("member", c.group) as member:
            s.weigh(block, token, member)
        in_bunches(c, c.group, s.heads, partial(s.mix, block))
    with b.loop("member", c.group) as member:
        total = b.let(ex.reduce_lanes("add", s.totals.load(member, 0, lanes=s.lanes)))
        share.write(token, member, s.mixed[member], s.largest.load(member), total)


class _Step:
    def __init__(self, share: Share) -> None:
        self.share, self.c, frame = share, share.cached, share.cached.frame
        self.b, self.lanes, group = frame.b, frame.lanes, self.c.group
        #: The register tiles that the heads take, and the heads in each.
        self.bunches = -(-group // min((frame.target.vector_registers - 4) // _TILE, _MOST_HEADS))
        self.heads = -(-group // self.bunches)
        self.zeros = ir.Const(Type(DType.f32, self.lanes), 0)
        self.queries = frame.scratch("queries", [group, ix.round_up(self.c.depth, self.lanes)])
        #: The products of `_TILE` keys share a vector, each in several lanes yet to be added.
        self.products = frame.scratch("products", [group, KEY_BLOCK // _TILE, self.lanes])
        self.weights = frame.scratch("weights", [group, KEY_BLOCK])
        self.mixed = frame.scratch("mixed", [group, ix.round_up(self.c.features, self.lanes)])
        self.totals = frame.scratch("totals", [group, self.lanes])
        self.largest, self.fading = (frame.scratch(name, [group]) for name in ("largest", "fading"))

    def start(self, token: Index, member: Index) -> None:
        b, c, head = self.b, self.c, self.share.head * self.c.group + member
        b.write(self.queries, [member, self.queries.shape[1] - self.lanes], self.zeros)
        vector_for(
            b,
            c.depth,
            self.lanes,
            lambda i: b.write(self.queries, [member, i], c.query(token, head, i)),
        )
        vector_for(
            b, self.mixed.shape[1], self.lanes, lambda i: b.write(self.mixed, [member, i], 0)
        )
        b.write(self.totals, [member, 0], self.zeros)
        b.write(self.largest, [member], LEAST_SCORE)

    def multiply(self, block: Block, first_member: Index, members: int) -> None:
        b = self.b
        with b.loop("tile", ix.ceildiv(block.count, _TILE)) as tile:
            keys = [tile * _TILE + n for n in range(_TILE)]
            # Past the end, the last key stands in.
            rows = [b.symbol(ix.minimum(key, block.count - 1), "row") for key in keys]
            sums = [
                [accumulator(b, "add", DType.f32, self.lanes) for _ in rows] for _ in range(members)
            ]
            tiles = KEY_BLOCK // _TILE
            block.values.prefetch(first_member // self.heads * tiles + tile, self.bunches * tiles)

            def add_products(first: Index, count: int) -> None:
                for lanes in vectors_of(self.c, first, count):
                    queries = [
                        b.let(self.queries.load(first_member + n, lanes.first, lanes=self.lanes))
                        for n in range(members)
                    ]
                    for column, row in enumerate(rows):
                        key = b.let(block.keys.vector(row, lanes))
                        for query, own in zip(queries, sums, strict=True):
                            b.assign(own[column], ex.fma(query, key, own[column]))

            in_bunches(self.c, self.c.depth, _TILE * self.lanes, add_products)
            for n, own in enumerate(sums):
                b.write(self.products, [first_member + n, tile, 0], self._folded(own))

    def weigh(self, block: Block, token: Index, member: Index) -> None:
        """A step of the online softmax. What was summed before is to be scaled by `fading`."""
        b, c, lanes = self.b, self.c, self.lanes
        old, vectors = b.let(self.largest.load(member)), KEY_BLOCK // lanes

        def prefetch(step: Index) -> None:
            steps = 2 * vectors
            block.next_keys.prefetch(member * steps + step, c.group * steps, 0, _FETCHED_EARLY)

        largest = b.variable(ex.splat(old, lanes), "largest")
        with b.loop("vector", ix.ceildiv(block.count, lanes)) as vector:
            prefetch(vector)
            tiles = (vector * (lanes // _TILE) + n for n in range(lanes // _TILE))
            products = self._folded(
                [b.let(self.products.load(member, n, 0, lanes=lanes)) for n in tiles]
            )
            keys = Lanes(b, lanes, block.start + vector * lanes, block.count - vector * lanes)
            scores = c.capped(products)
            if bias := c.bias:
                scores = ex.add(scores, keys.map(lambda key: c.frame.read(bias, (token, key))))
            scores = b.let(ex.select(keys.mask, scores, -math.inf), "scores")
            b.write(self.weights, [member, vector * lanes], scores)
            b.assign(largest, larger(scores, largest))
        most: Expr = largest
        for shift in range(lanes.bit_length() - 1):
            swapped = ex.shuffle(most, most, tuple(lane ^ 1 << shift for lane in range(lanes)))
            most = b.let(larger(b.let(swapped), most), "most")
        fading = c.weight(ex.splat(old, lanes), most)
        total = b.variable(ex.mul(self.totals.load(member, 0, lanes=lanes), fading), "total")
        with b.loop("vector", ix.ceildiv(block.count, lanes)) as vector:
            prefetch(vectors + vector)
            weights = c.weight(self.weights.load(member, vector * lanes, lanes=lanes), most)
            b.write(self.weights, [member, vector * lanes], weights)
            b.assign(total, ex.add(total, weights))
        b.write(self.totals, [member, 0], total)
        for kept, same in ((self.largest, most), (self.fading, fading)):
            b.write(kept, [member], ex.shuffle(same, same, (0,)))

    def mix(self, block: Block, first_member: Index, members: int) -> None:
        b, heads = self.b, [first_member + n for n in range(members)]
        across = -(-self.c.features // (width := _TILE * self.lanes))
        steps = self.bunches * across * KEY_BLOCK

        def mix_features(first: Index, count: int) -> None:
            vectors = vectors_of(self.c, first, count)
            sums = [[accumulator(b, "add", DType.f32, self.lanes) for _ in vectors] for _ in heads]
            tile = first_member // self.heads * across + first // width
            with b.loop("key", block.count) as key:
                block.next_keys.prefetch(tile * KEY_BLOCK + key, steps, _FETCHED_EARLY)
                weights = [b.let(ex.splat(self.weights.load(n, key), self.lanes)) for n in heads]
                for column, lanes in enumerate(vectors):
                    value = b.let(block.values.vector(key, lanes))
                    for weight, own in zip(weights, sums, strict=True):
                        b.assign(own[column], ex.fma(weight, value, own[column]))
            for member, own in zip(heads, sums, strict=True):
                for lanes, total in zip(vectors, own, strict=True):
                    old = self.mixed.load(member, lanes.first, lanes=self.lanes)
                    b.write(
                        self.mixed,
                        [member, lanes.first],
                        ex.fma(old, self.fading.load(member), total),
                    )

        in_bunches(self.c, self.c.features, width, mix_features)

    def _folded(self, vectors: Sequence[Expr]) -> Expr:
        """Adds neighbouring lanes until all the vectors fit in one, in their order."""
        if len(vectors) == 1:
            return vectors[0]
        half = len(vectors) // 2
        pair = self._folded(vectors[:half]), self._folded(vectors[half:])
        even, odd = (ex.shuffle(*pair, tuple(range(n, 2 * self.lanes, 2))) for n in (0, 1))
        return self.b.let(ex.add(even, odd), "folded")
