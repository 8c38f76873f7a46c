"""Checks on what a schedule is given: reads that leave their tensor, and store predicates."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from treadle.ir import index as ix
from treadle.ir.index import Index, Symbol
from treadle.schedule.language.conditions import decide, guards_of
from treadle.schedule.language.stages import TensorStage
from treadle.schedule.language.tensor import ComputeOp, Read
from treadle.schedule.program.bounds import MOST_AXES, is_linear, is_proved, margins
from treadle.schedule.refusals import refusal
from treadle.schedule.terms import IndexTerm, Term, axis_symbols, substitute, symbols_in


def check_reads(op: ComputeOp, first_row: Index = 0) -> Iterator[tuple[Index, str]]:
    """Refuses a read that is out of bounds at some corner of the operation's domain.

    Where that depends on sizes, yields what must not be negative when the kernel runs, and why.
    """
    ranges = {x.index: (x.start, x.start + x.extent - 1) for x in (*op.axis, *op.reduce_axis)}
    if op.axis:
        ranges[op.axis[0].index] = first_row, op.axis[0].extent - 1
    # Not negative if the operation has nothing to do.
    idle: Index = -1
    for low, high in ranges.values():
        idle = ix.maximum(idle, low - high - 1)
    if ix.is_nonnegative(idle):
        return
    reads = [*_guarded_reads(op.terms, op.conditions), *_guarded_reads(op.initial, ())]
    for read, guards in reads:
        for term, size in zip(read.operands, read.tensor.extents, strict=True):
            if not isinstance(term, IndexTerm):
                continue
            for room in term.index, size - 1 - term.index:
                if ix.is_nonnegative(room):
                    continue
                for corner in _corners(ranges, symbols_in([term, *guards])):
                    left = ix.substitute(room, corner)
                    if ix.is_nonnegative(left) or not all(map(decide, substitute(guards, corner))):
                        continue
                    where = " and ".join(f"{axis} is {at}" for axis, at in corner.items())
                    cause = f"{op.name} reads {read}" + (f" where {where}" if where else "")
                    cause += f", but {read.tensor.name} has shape {list(read.tensor.extents)}."
                    if ix.at_most(left, -1):
                        remedy = "Change a shape, or guard the read with te.if_then_else."
                        raise refusal(f"compute {op.name}", cause, remedy, op.source)
                    yield ix.maximum(left, idle), cause


def has_doubtful_reads(op: ComputeOp) -> bool:
    """Whether a read may be out of bounds, although `check_reads` and its requirements pass."""
    reads = [*_guarded_reads(op.terms, op.conditions), *_guarded_reads(op.initial, ())]
    for read, guards in reads:
        facts = [each for guard in guards for each in margins(guard)]
        for term, size in zip(read.operands, read.tensor.extents, strict=True):
            if not isinstance(term, IndexTerm):
                return True
            index, axes = term.index, axis_symbols(term.index)
            is_plain = len(axes) <= MOST_AXES and all(is_linear(index, axis) for axis in axes)
            rooms = (index, size - 1 - index) if guards or not is_plain else ()
            if not all(is_proved(room, facts) for room in rooms):
                return True
    return False


def _guarded_reads(
    terms: Iterable[Term], guards: Sequence[Term]
) -> Iterator[tuple[Read, tuple[Term, ...]]]:
    """Each read, with the conditions of each way to it that is not part of an earlier one."""
    seen: dict[Term, list[tuple[Term, ...]]] = defaultdict(list)
    waiting = [(term, tuple(guards)) for term in terms]
    waiting += [(guard, tuple(guards[:n])) for n, guard in enumerate(guards)]
    while waiting:
        term, conditions = waiting.pop()
        ways = (each for each in seen[term] if len(each) <= len(conditions))
        if not any(all(map(operator.is_, way, conditions)) for way in ways):
            seen[term].append(conditions)
            if isinstance(term, Read):
                yield term, conditions
            for operand, guard in [*zip(term.operands, guards_of(term), strict=True)][::-1]:
                waiting.append((operand, conditions if guard is None else (*conditions, guard)))


def _corners(
    ranges: Mapping[Symbol, tuple[Index, Index]], used: frozenset[Symbol]
) -> Iterator[dict[Symbol, Index]]:
    axes = [axis for axis in ranges if axis in used]
    if len(axes) <= MOST_AXES:
        for ends in itertools.product(*(ranges[axis] for axis in axes)):
            yield dict(zip(axes, ends, strict=True))


def check_store_predicate(stage: TensorStage) -> None:
    """Each element must still be stored, by the first or the last of the threads that share it."""
    if stage.store_predicate is None:
        return
    predicate, source = stage.store_predicate
    for is_last in False, True:
        values = {
            thread.index: (axis.extent - 1) * is_last if axis.is_reduction else axis.index
            for thread, axis in stage.threads.items()
        }
        if decide(*substitute([predicate], values)):
            return
    raise refusal(
        f"store {stage.name} only where {predicate}",
        "That may leave some of its elements unwritten.",
        "Test only for thread 0 of a thread axis that one of its reduction loops is bound to.",
        source,
    )
