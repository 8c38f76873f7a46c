"""Index polynomials and addresses, summed from the outermost loop inward so that prefixes hoist."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from functools import partial, reduce
from operator import attrgetter

from treadle.codegen.llvm.code import Code
from treadle.codegen.llvm.syntax import Value, integer
from treadle.ir import index as ix
from treadle.ir.index import Atom, Derived, Index, Monomial
from treadle.ir.intervals import wrapped

_depth = attrgetter("depth")


def emit_index(code: Code, index: Index) -> Value:
    if isinstance(index, int):
        return integer(index)
    if isinstance(index, Atom):
        return _atom(code, index)
    terms, constant = split_constant(index)
    total = _sum(code, _terms(code, terms))
    return (
        _displaced(code, total, partial(code.binary, "add", right=integer(constant)))
        if constant
        else total
    )


def emit_address(code: Code, pointer: Value, size: int, offset: Index) -> Value:
    """`pointer` moved by `offset` elements of `size` bytes.

    Each loop level adds one step. The constant comes last, where it becomes a displacement, so
    the accesses of an unrolled tile share everything else.
    """
    terms, constant = split_constant(offset)
    if terms:
        key = pointer.text, size, terms
        moved = code.known.get(key)
        if moved is None:
            moved = pointer
            levels = itertools.groupby(
                _terms(code, terms), lambda term: code.home(max(term.depth, pointer.depth))
            )
            for _, level in levels:
                moved, count = _meeting(code, moved, _sum(code, level))
                moved = step(code, moved, size, count)
            code.remember(key, moved)
        pointer = moved
    if constant < 0 and code.hides_addresses:
        return hidden(code, step(code, pointer, size, integer(constant)))
    pointer = hidden(code, pointer)
    move = partial(step, code, size=size, count=integer(constant))
    return _displaced(code, pointer, move) if constant else pointer


def sealed(code: Code, value: Value) -> Value:
    """The value for a loop inside its scope, such that LLVM cannot see how it was computed.

    Otherwise LLVM's strength reduction tries every way to reassociate the polynomial, which is
    already hoisted, and that takes half of its time. It still sees constant displacements.
    """
    if not code.seals or value.text not in code.computed:
        return value
    if value.text in code.displaced:
        base, move = code.displaced[value.text]
        return _displaced(code, sealed(code, base), move)
    frozen = code.pure(value.type, f"freeze {value}", value)
    code.computed.discard(frozen.text)
    return frozen


def _displaced(code: Code, base: Value, move: Callable[[Value], Value]) -> Value:
    moved = move(base)
    code.displaced[moved.text] = base, move
    return moved


def _meeting(code: Code, left: Value, right: Value) -> tuple[Value, Value]:
    """Two operands. One that is from outside the other's loop is sealed."""
    first, second = code.home(left.depth), code.home(right.depth)
    if first < second:
        return sealed(code, left), right
    return left, sealed(code, right) if second < first else right


def hidden(code: Code, pointer: Value) -> Value:
    """For the Vector Engine, LLVM aborts if it finds a negative displacement in an address.

    It cannot look for one behind this empty assembly, which costs no instruction.
    """
    if not code.hides_addresses:
        return pointer
    return code.pure("ptr", f'call ptr asm "", "=r,0"({pointer})', pointer)


def step(code: Code, pointer: Value, size: int, count: Value) -> Value:
    """A vector of counts gives a vector of pointers."""
    lanes, by, _ = count.type.rpartition(" x ")
    instruction = f"getelementptr i{8 * size}, {pointer}, {count}"
    return code.pure(f"{lanes} x ptr>" if by else pointer.type, instruction, pointer, count)


def split_constant(index: Index) -> tuple[ix.Terms, int]:
    terms = ix.terms_of(index)
    return (terms[1:], wrapped(terms[0][1])) if terms and not terms[0][0] else (terms, 0)


def _terms(code: Code, terms: ix.Terms) -> list[Value]:
    return sorted([_term(code, atoms, factor) for atoms, factor in terms], key=_depth)


def _term(code: Code, atoms: Monomial, factor: int) -> Value:
    product, *others = sorted([_atom(code, atom) for atom in atoms], key=_depth)
    for other in others if factor == 1 else [integer(wrapped(factor)), *others]:
        product = code.binary("mul", *_meeting(code, product, other))
    return product


def _sum(code: Code, terms: Iterable[Value]) -> Value:
    return reduce(lambda total, term: code.binary("add", *_meeting(code, total, term)), terms)


def _atom(code: Code, atom: Atom) -> Value:
    if atom in code.known:
        return code.known[atom]
    assert isinstance(atom, Derived), f"{atom} is not defined"
    left, right = emit_index(code, atom.left), emit_index(code, atom.right)
    if atom.kind != "floordiv":
        return code.remember(atom, code.overloaded(f"s{atom.kind}", left, right))
    return code.remember(atom, quotient(code, left, right, atom.is_nonnegative))


def quotient(code: Code, dividend: Value, divisor: Value, is_nonnegative: bool) -> Value:
    if not isinstance(divisor.number, int) or divisor.number <= 0:
        divisor = code.overloaded("umax", divisor, integer(1, divisor.type))
    elif divisor.number.bit_count() == 1:
        count = integer(divisor.number.bit_length() - 1)
        return code.binary("lshr" if is_nonnegative else "ashr", dividend, count)
    if is_nonnegative:
        return code.binary("udiv", dividend, divisor)
    # For a negative dividend, a // b is ~(~a // b).
    sign = code.binary("ashr", dividend, integer(int(dividend.type[1:]) - 1, dividend.type))
    quotient = code.binary("udiv", code.binary("xor", dividend, sign), divisor)
    return code.binary("xor", quotient, sign)
