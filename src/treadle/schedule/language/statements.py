"""The statements that users write, for the body of an intrinsic or an extern."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field

from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import BOOL, Type
from treadle.schedule.refusals import caller, refusal
from treadle.schedule.terms import (
    Named,
    Term,
    TermLike,
    as_term,
    cast,
    index_term,
    literal,
    type_name,
    walk,
)


class AddressOf(Term):
    """Operands: a pointer and an offset."""


class Fetch(Term):
    """Consecutive elements of memory. Operands: a pointer and an offset."""


class Statement(Term):
    """By itself, runs its operands in turn. It has no value, and is a term so that it is walked."""

    source: str = field(default_factory=caller, kw_only=True)


class Write(Statement):
    """Operands: a pointer, an offset and a value."""


class Repeat(Statement):
    """Operands: the start, the stop and the body."""

    variable: Symbol
    kind: str


class While(Statement):
    """Operands: the condition and the body."""


class Branch(Statement):
    """Operands: the condition, and one or two bodies."""


class Definition(Statement):
    """Gives a name to its operand's present value, for the rest of the block."""

    variable: Named


class Allocation(Statement):
    """Uninitialised memory, for the rest of the block."""

    pointer: Named
    count: Index
    scope: str


class ThreadScope(Statement):
    """Its operand is run at each position along an axis of the grid."""

    variable: Symbol
    tag: str
    extent: Index


class Barrier(Statement):
    """Waits for the workgroup's threads, which then see what each has stored."""


def storage_sync(storage_scope: str = "shared") -> Statement:
    """A barrier: every thread of the workgroup waits here for the others."""
    if storage_scope not in ("shared", "shared.dyn", "warp"):
        cause = "Only the threads of one workgroup can wait for each other."
        remedy = 'Use "shared", or start another kernel with new_scope.'
        raise refusal(f"synchronize the scope {storage_scope!r}", cause, remedy)
    return Barrier(BOOL, ())


def thread_scopes(statement: Term) -> list[ThreadScope]:
    """Each before those inside it."""
    return [each for each in walk([statement]) if isinstance(each, ThreadScope)]


def as_statement(value: object) -> Statement:
    """A call or a list of statements will also do."""
    if isinstance(value, Statement):
        return value
    if isinstance(value, list | tuple):
        return Statement(BOOL, tuple(map(as_statement, value)))
    if not isinstance(value, Term | int):
        remedy = "Give a call, a buffer's vstore, or an IR builder's get()."
        raise refusal(f"run {value!r}", "It is not a statement.", remedy)
    return Statement(BOOL, (as_term(value),))


def element_offset(name: str, indices: Sequence[object], strides: Shape) -> Term:
    terms = [as_term(each) for each in indices]
    are_whole = all(each.type.dtype.is_integer and each.type.lanes == 1 for each in terms)
    if len(terms) != len(strides) or not are_whole:
        cause = f"It needs {len(strides)} indices, each a whole number."
        raise refusal(f"index {name} by {terms}", cause, "Give one for each axis.")
    steps = (each.astype("int64") * index_term(s) for each, s in zip(terms, strides, strict=True))
    return sum(steps, index_term(0))


def fetch(pointer: Named, offset: Term, type_: Type) -> Term:
    _check_dtype(pointer, type_, "load")
    return Fetch(type_, (pointer, offset))


def write(pointer: Named, offset: Term, value: TermLike) -> Statement:
    element = Type(pointer.type.dtype)
    term = literal(value, element) if isinstance(value, int | float) else as_term(value)
    if term.type.dtype.is_integer and element.dtype.is_integer:
        term = cast(term, Type(element.dtype, term.type.lanes))
    _check_dtype(pointer, term.type, "store")
    return Write(BOOL, (pointer, offset, term))


def _check_dtype(pointer: Named, type_: Type, verb: str) -> None:
    if type_.dtype is not pointer.type.dtype or type_.scope:
        cause = f"{pointer.name} holds {pointer.type.dtype.value}."
        remedy = "Use that dtype, and convert with astype or tir.reinterpret."
        raise refusal(f"{verb} {type_name(type_)} in {pointer.name}", cause, remedy)
