"""Reductions and scans across the threads of a workgroup: by wave shuffles, then shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.builder import Builder
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.ir.operations import identity

#: Makes one tuple of scalars from two. It must be associative and commutative.
Combine: TypeAlias = Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]]

#: Every thread combines this many partial results itself, which is cheaper than more barriers.
MOST_READ_BY_ALL = 16


@frozen
class Team:
    """The `size` threads, `stride` apart, that work on one result.

    A workgroup of `threads` divides into such teams, so `size * stride` divides `threads`. What a
    team does together, every thread of the workgroup must reach.
    """

    b: Builder
    thread: Index
    threads: int
    wave_size: int
    size: int
    stride: int = 1

    @property
    def member(self) -> Index:
        """This thread's position in its team."""
        return self.thread // self.stride % self.size

    @property
    def number(self) -> Index:
        """This team's position in the workgroup."""
        return self.thread // (self.stride * self.size) * self.stride + self.thread % self.stride

    @property
    def count(self) -> int:
        """Of the teams in the workgroup."""
        return self.threads // self.size

    def share_out(self, extent: Index, body: Callable[[Index], object]) -> None:
        """Runs `body` once at each position of `range(extent)`, with the members side by side."""
        with self.b.loop("turn", ix.ceildiv(extent, self.size)) as turn:
            position = turn * self.size + self.member
            with self.b.if_(None if extent % self.size == 0 else ex.less(position, extent)):
                body(self.b.symbol(position, "position", 0, extent - 1))

    def reduce(self, values: Sequence[Expr], combine: Combine) -> Sequence[Expr]:
        """Gives every member the values of all the members combined."""
        values, run = [self.b.let(value) for value in values], self._members_in_a_wave()
        for step in range(run.bit_length() - 1):
            lane = ex.apply("xor", self.thread % self.wave_size, self.stride << step)
            partner = self.b.symbol(lane, "partner", 0, self.wave_size - 1)
            others = [self.b.exchange(value, partner) for value in values]
            values = self._combined(combine, values, others)
        return values if run == self.size else self._reduce_runs(values, combine, run)

    def reduce_by(self, operation: str, value: Expr) -> Expr:
        return self.reduce([value], lambda left, right: [ex.apply(operation, *left, *right)])[0]

    def scan(self, operation: str, value: Expr) -> tuple[Expr, Expr]:
        """The values of the members up to this one combined, and those of all the members."""
        b, run, value = self.b, self._members_in_a_wave(), self.b.let(value)
        lane, place = self.thread % self.wave_size, self.member % run
        for step in range(run.bit_length() - 1):
            earlier = b.exchange(value, ix.maximum(lane - (self.stride << step), 0))
            joined = ex.apply(operation, earlier, value)
            value = b.let(ex.select(ex.less((1 << step) - 1, place), joined, value))
        if run == self.size:
            return value, b.exchange(value, lane + (run - 1 - place) * self.stride)

        dtype, own = value.type.dtype, self.member // run
        partials = b.allocate(dtype, (self.size // run, self.count), "partials", "shared")
        with b.if_(ex.less(run - 2, place)):
            b.write(partials, (own, self.number), value)
        b.barrier()
        before = total = ex.as_expr(identity(operation, dtype), dtype)
        for part in range(self.size // run):
            total = b.let(ex.apply(operation, total, partials.load(part, self.number)))
            before = b.let(ex.select(ex.less(part, own), total, before))
        b.barrier()
        return b.let(ex.apply(operation, before, value)), total

    def _members_in_a_wave(self) -> int:
        """The longest runs of members that shuffles can combine: a power of two, in one wave."""
        if self.threads % self.wave_size or self.wave_size % self.stride:
            return 1
        return math.gcd(self.size, self.wave_size // self.stride)

    def _reduce_runs(self, values: Sequence[Expr], combine: Combine, run: int) -> Sequence[Expr]:
        b, parts, own = self.b, self.size // run, self.member // run
        shape, is_first = (parts, self.count), ex.less(self.member % run, 1)
        partials = [b.allocate(each.type.dtype, shape, "partials", "shared") for each in values]

        def load(part: Index) -> list[Expr]:
            return [b.let(buffer.load(part, self.number)) for buffer in partials]

        def store(results: Sequence[Expr]) -> None:
            for buffer, result in zip(partials, results, strict=True):
                b.write(buffer, (own, self.number), result)

        with b.if_(is_first):
            store(values)
        b.barrier()
        while parts > MOST_READ_BY_ALL:
            kept = (parts + 1) // 2
            with b.if_(ex.both(is_first, ex.less(own + kept, parts))):
                store(self._combined(combine, load(own), load(own + kept)))
            b.barrier()
            parts = kept
        values = load(0)
        for part in range(1, parts):
            values = self._combined(combine, values, load(part))
        # A loop around this reduction would overwrite the partial results while others read them.
        b.barrier()
        return values

    def _combined(
        self, combine: Combine, left: Sequence[Expr], right: Sequence[Expr]
    ) -> list[Expr]:
        right = [self.b.let(value) for value in right]
        return [self.b.let(value) for value in combine(left, right)]
