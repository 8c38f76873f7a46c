"""Keeps accesses inside their memory: by a proof, or else by a check when the kernel runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Var
from treadle.schedule.language.buffers import DeclaredBuffer
from treadle.schedule.language.conditions import margin
from treadle.schedule.terms import Operation, Term, axis_symbols

#: The corners of more axes than this are too many to try.
MOST_AXES = 8


class Faults:
    """A failed check skips its access and notes a status, which the function returns at its end.

    So no thread leaves early, and every one still reaches its barriers.
    """

    def __init__(self, b: Builder, doubts_reads: bool) -> None:
        """`doubts_reads` is false if the reads of every compute are known to be in bounds."""
        self._b, self.doubts_reads = b, doubts_reads
        self.record = Var(ir.pointer_to(DType.i32), "fault")
        self.messages: dict[str, int] = {}
        #: How many checks have been built.
        self.count = 0

    def check(self, is_inside: Expr | None, mask: Expr | None, cause: str) -> Expr | None:
        """The mask for an access that would otherwise have `mask`."""
        if is_inside is None:
            return mask
        b, is_inside = self._b, self._b.let(is_inside, "is_inside")
        number = self.messages.setdefault(f"{b.source}: {cause}", len(self.messages))
        self.count += 1
        with b.if_(ex.both(mask, ex.apply("not", is_inside))):
            b.store(self.record, 0, abi.FIRST_CHECK + number)
        return ex.both(mask, is_inside)

    def has_none(self) -> Expr:
        return ex.apply("eq", ex.load(self.record, 0), abi.OK)

    def around(self, body: Sequence[ir.Stmt]) -> None:
        """Builds the function's body, with the record if it needs one."""
        b = self._b
        if self.count:
            cell = b.allocate(DType.i32, [1], "fault").pointer
            b.add(ir.Let(self.record, ex.reinterpret(cell, self.record.type), source=b.source))
            b.store(self.record, 0, abi.OK)
        b.add(*body)
        b.return_(ex.convert(ex.load(self.record, 0), DType.i64) if self.count else abi.OK)


def reach(buffer: DeclaredBuffer) -> tuple[Index, Index]:
    """The first and the last offset from its `data`."""
    ends = [(size - 1) * step for size, step in zip(buffer.extents, buffer.steps, strict=True)]
    first: Index = 0
    last = ix.total(ends)
    if buffer.declared_strides:
        first, last = (ix.total(pick(end, 0) for end in ends) for pick in (ix.minimum, ix.maximum))
        is_empty = 1 - ix.product(ix.minimum(size, 1) for size in buffer.extents)
        last -= is_empty * (last - first + 1)
    lanes = buffer.item.lanes
    return (buffer.offset + first) * lanes, (buffer.offset + last + 1) * lanes - 1


def margins(condition: Term, holds: bool = True) -> Iterator[Index]:
    """Indices that are not negative where a condition holds, or where it does not."""
    if (room := margin(condition)) is not None:
        yield room if holds else -1 - room
    elif isinstance(condition, Operation) and condition.name in ("not", "and" if holds else "or"):
        for each in condition.operands:
            yield from margins(each, holds != (condition.name == "not"))


def is_proved(room: Index, facts: Sequence[Index]) -> bool:
    """Whether `room` is not negative wherever none of `facts` is."""
    rooms = [room, *(room - fact for fact in facts)]
    return any(map(ix.is_nonnegative, rooms)) or (
        len(axis_symbols(room)) <= MOST_AXES and _holds_at_corners(room, ())
    )


def is_linear(index: Index, symbol: Symbol) -> bool:
    return ix.stride_of(index, symbol) is not None


def _holds_at_corners(room: Index, lengths: tuple[Index, ...]) -> bool:
    """This also uses that the loops around an access are not empty, so sizes are positive."""
    if axes := axis_symbols(room):
        axis = max(axes, key=lambda each: each.key)
        if axis.low is None or axis.high is None or not is_linear(room, axis):
            return False
        ends = (ix.substitute(room, {axis: end}) for end in (axis.low, axis.high))
        return all(_holds_at_corners(each, (*lengths, axis.high - axis.low)) for each in ends)
    shifted: dict[Symbol, Index] = {}
    for length in lengths:
        for size in ix.symbols_of(length):
            if isinstance(least := size - length, int):
                shifted[size] = least + Symbol(size.name)
    return ix.is_nonnegative(ix.substitute(room, shifted))
