"""TVM's operators on `wmma` fragments: tiles of a matrix that a wave holds between its lanes."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from treadle.ir.nodes import BOOL
from treadle.schedule.language.statements import Statement
from treadle.schedule.refusals import refusal
from treadle.schedule.terms import Term, TermLike, as_term, walk

#: The axes of the fragments in each scope.
FRAGMENT_AXES = {"wmma.matrix_a": "mk", "wmma.matrix_b": "kn", "wmma.accumulator": "mn"}


class FragmentStep(Statement):
    """Its operands start with a fragment, which is a buffer's `data` and a number."""


class Fill(FragmentStep):
    """The last operand is the value."""

    #: m, n and k.
    shape: tuple[int, ...]


class Move(FragmentStep):
    """The last operands are an address and the stride there."""

    shape: tuple[int, ...]
    is_store: bool
    is_column_major: bool


class Multiply(FragmentStep):
    """The fragments are d, a, b and c, of `d = a @ b + c`."""


def has_fragment_steps(code: Iterable[Term]) -> bool:
    return any(isinstance(each, FragmentStep) for each in walk(code))


def tvm_fill_fragment(
    fragment: Term, m: int, n: int, k: int, index: TermLike, value: TermLike
) -> Statement:
    """Sets each element of a fragment."""
    return Fill(BOOL, _terms(fragment, index, value), _shape(m, n, k))


def tvm_load_matrix_sync(*arguments: Any) -> Statement:
    """Takes (fragment, m, n, k, index, address, stride, layout), and fills the fragment."""
    return _move(False, *arguments)


def tvm_store_matrix_sync(*arguments: Any) -> Statement:
    """Takes (fragment, m, n, k, index, address, stride, layout), and stores the fragment."""
    return _move(True, *arguments)


def tvm_mma_sync(*fragments: TermLike) -> Statement:
    """Takes d, a, b and c, each as a buffer's data and a number, and does d = a @ b + c."""
    if len(fragments) != 8:
        cause = f"It was given {len(fragments)} arguments."
        raise refusal("multiply fragments", cause, "Give the data and the number of d, a, b and c.")
    return Multiply(BOOL, _terms(*fragments))


def _move(is_store: bool, *arguments: Any) -> Statement:
    if len(arguments) != 8 or str(arguments[-1]) not in ("row_major", "col_major"):
        remedy = 'Give (fragment, m, n, k, index, address, stride, "row_major" or "col_major").'
        raise refusal("move a fragment", f"It was given {list(arguments)}.", remedy)
    fragment, m, n, k, *rest, layout = arguments
    return Move(BOOL, _terms(fragment, *rest), _shape(m, n, k), is_store, layout == "col_major")


def _terms(*values: TermLike) -> tuple[Term, ...]:
    return tuple(map(as_term, values))


def _shape(*sizes: int) -> tuple[int, ...]:
    shape = tuple(map(operator.index, sizes))
    if min(shape) < 1:
        raise refusal("use a fragment", f"Its shape is {list(shape)}.", "Use 16, 16 and 16.")
    return shape
