"""Long sums of floats, whose error does not grow with their length.

One chain of additions rounds at the size of its total in every step, and in f32 stops growing at
2 ** 24 terms. So a long sum is a pair. Terms go into its *part*, which after each block of them is
*carried* into the *earlier* total. What that addition rounds away stays in the part, so a carry
loses nothing. It needs no wider dtype, which f64 lacks and most GPUs are slow in.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Const, Expr, Var
from treadle.loops.vectorize import Lanes, accumulator, vector_for

#: The most terms in one chain. With more, even equal ones could be off by more than 1e-5 in f32.
LONGEST_CHAIN = 1024
#: Where each term waits for the last, a carry after this many costs about 2%.
BLOCK = 256


class Totals:
    """The variables to which one loop adds. Short sums, and other reductions, get a plain loop."""

    def __init__(
        self,
        b: Builder,
        parts: Sequence[Var],
        terms: Index,
        operation: str = "add",
        longest: int = LONGEST_CHAIN,
    ) -> None:
        """Each of `parts` will get up to `terms` terms, which is short if within `longest`."""
        is_float_sum = operation == "add" and parts[0].type.dtype.is_float
        self.is_long = is_float_sum and not ix.at_most(terms, longest)
        self._b = b
        self._earlier = {
            part: b.variable(Const(part.type, 0), "earlier") for part in parts if self.is_long
        }

    @contextmanager
    def loop(self, name: str, steps: Index, per_block: int = BLOCK) -> Iterator[Index]:
        """A loop over `range(steps)`, after which each variable holds its whole sum."""
        b = self._b
        if not self.is_long:
            with b.loop(name, steps) as step:
                yield step
            return
        with b.loop("block", ix.ceildiv(steps, per_block)) as block:
            with b.if_(ex.less(0, block)):
                for part, earlier in self._earlier.items():
                    total, rest = _exact_sum(b, earlier, part)
                    b.assign(earlier, total)
                    b.assign(part, rest)
            first, count = block_span(b, block, per_block, steps)
            with b.loop(name, count) as step:
                yield b.symbol(first + step, name, 0, steps - 1)
        for part in self._earlier:
            b.assign(part, self.so_far(part))

    def so_far(self, part: Var, more: Expr | None = None) -> Expr:
        """Inside the loop: the whole sum, with `more` in the place of the part if it is given."""
        return ex.add(self._earlier[part], more or part) if self.is_long else more or part

    def scale(self, part: Var, factor: Expr) -> None:
        """Inside the loop: multiplies the whole sum."""
        for each in (part, self._earlier[part]) if self.is_long else (part,):
            self._b.assign(each, ex.mul(each, factor))


def block_span(b: Builder, block: Index, size: int, length: Index) -> tuple[Index, Index]:
    """Where one of the blocks of `range(length)` starts, and how long it is."""
    first = block * size
    if length % size == 0 and isinstance(length, int):
        return first, min(size, length)
    count = ix.minimum(length - first, size)
    return first, count if isinstance(count, int) else b.symbol(count, "count", 0, size)


@contextmanager
def reducing(
    b: Builder,
    operation: str,
    parts: Sequence[Var],
    shape: Shape,
    terms_each: Index = 1,
    carries: bool = True,
) -> Iterator[Shape]:
    """Loops over `shape`, whose body combines `terms_each` terms into each of `parts`.

    Without `carries` they are plain loops, however long.
    """
    with ExitStack() as loops:
        position = []
        for axis, size in enumerate(shape):
            inner = ix.product(shape[axis + 1 :]) * terms_each
            totals = Totals(b, parts, size * inner if size != 1 and carries else 1, operation)
            per_block = max(BLOCK // max(inner, 1), 1) if isinstance(inner, int) else 1
            position.append(loops.enter_context(totals.loop("term", size, per_block)))
        yield tuple(position)


def reduce_in_turn(
    b: Builder, operation: str, dtype: DType, shape: Shape, term: Callable[[Shape], Expr]
) -> Var:
    """The terms at every position of `shape` combined, one at a time."""
    total = accumulator(b, operation, dtype)
    with reducing(b, operation, [total], shape) as position:
        b.assign(total, ex.apply(operation, total, term(position)))
    return total


def reduce_in_lanes(
    b: Builder,
    operation: str,
    dtype: DType,
    shape: Shape,
    lanes: int,
    term: Callable[[Shape], Expr],
    beside: Callable[[Lanes], None] = lambda _: None,
) -> Expr:
    """The terms at every position of `shape` combined, in vectors along its last axis.

    `beside` adds other work to each vector.
    """
    total, (*outer, length) = accumulator(b, operation, dtype, lanes), shape
    whole, rest = length // lanes, length % lanes

    def add(vector: Lanes) -> None:
        vector.accumulate(total, operation, vector.map(lambda i: term((*at, i))))
        beside(vector)

    with reducing(b, operation, [total], tuple(outer), ix.ceildiv(length, lanes)) as at:
        if whole != 0:
            with Totals(b, [total], whole, operation, BLOCK).loop("vector", whole) as vector:
                add(Lanes(b, lanes, vector * lanes))
        if rest != 0:
            with b.if_(ex.less(0, rest)):
                add(Lanes(b, lanes, whole * lanes, rest))
    return b.let(ex.reduce_lanes(operation, total))


def carry_in_memory(
    b: Builder, parts: Buffer, earlier: Buffer, lanes: int, block: Index, blocks: Index
) -> None:
    """Ends a block of a matrix of sums. After the last one, `parts` holds the whole sums.

    `earlier` need not be cleared, and is not touched where there is a single block.
    """
    if ix.at_most(blocks, 1):
        return
    with b.if_(ex.less(1, blocks)), b.loop("row", parts.shape[0]) as row:

        def carry(column: Index) -> None:
            old = earlier.load(row, column, mask=ex.less(0, block))
            total, rest = _exact_sum(b, b.let(old), b.let(parts.load(row, column)))
            b.write(earlier, (row, column), total)
            b.write(parts, (row, column), ex.select(ex.less(block + 1, blocks), rest, total))

        vector_for(b, parts.shape[1], lanes, carry)


def _exact_sum(b: Builder, left: Expr, right: Expr) -> tuple[Expr, Expr]:
    """The rounded sum and its error, by Knuth's TwoSum. A sum that is not finite has no error."""
    total = b.let(ex.add(left, right), "total")
    of_right = b.let(ex.sub(total, left))
    error = b.let(ex.add(ex.sub(left, ex.sub(total, of_right)), ex.sub(right, of_right)))
    is_finite = ex.apply("lt", ex.apply("abs", error), math.inf)
    return total, b.let(ex.select(is_finite, error, 0), "rest")
