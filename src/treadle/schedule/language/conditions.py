"""What can be told about a condition before the kernel runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from treadle.ir import index as ix
from treadle.ir.index import Index
from treadle.ir.nodes import BOOL
from treadle.schedule.terms import I32, IndexTerm, Literal, Operation, Term


def conjuncts(conditions: Iterable[Term]) -> Iterator[Term]:
    """The parts that must all hold, apart from those that plainly do."""
    for each in conditions:
        if isinstance(each, Operation) and each.name == "and":
            yield from conjuncts(each.operands)
        elif not (isinstance(each, Literal) and each.value):
            yield each


def margin(condition: Term) -> Index | None:
    """An index that is not negative just where the condition holds, if there is one.

    An int64 argument may lie so near an end of its range that the difference would overflow.
    """
    match condition:
        case Operation(_, (IndexTerm() as left, IndexTerm() as right), "lt" | "le" as name):
            room = right.index - left.index - (name == "lt")
            return room if left.type == I32 or not ix.may_be_extreme(room) else None
    return None


def decide(condition: Term) -> bool | None:
    """Whether it always holds or never does. None if neither can be proved."""
    if (room := margin(condition)) is not None:
        return True if ix.is_nonnegative(room) else False if ix.at_most(room, -1) else None
    match condition:
        case Literal(value=value) if condition.type == BOOL:
            return bool(value)
        case Operation(_, (IndexTerm() as left, IndexTerm() as right), "eq" | "ne" as name):
            if left.index == right.index:
                return name == "eq"
            if ix.at_most(left.index + 1, right.index) or ix.at_most(right.index + 1, left.index):
                return name == "ne"
        case Operation(_, (operand,), "not"):
            return None if (inner := decide(operand)) is None else not inner
        case Operation(_, operands, "and" | "or" as name):
            verdicts, decisive = set(map(decide, operands)), name == "or"
            return decisive if decisive in verdicts else None if None in verdicts else not decisive
    return None


def guards_of(term: Term) -> list[Term | None]:
    """For each operand, the condition without which it reads no memory and calls nothing."""
    match term:
        case Operation(_, (condition, _, _), "select") if condition.type == BOOL:
            return [None, condition, ~condition]
        case Operation(_, (first, _), "and" | "or" as name) if term.type == BOOL:
            return [None, first if name == "and" else ~first]
    return [None] * len(term.operands)
