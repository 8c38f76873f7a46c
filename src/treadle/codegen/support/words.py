"""A builder for systems code, in which every value is a 64-bit word and so can be an index."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.expr import Operand
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import I64, Expr
from treadle.targets import Target

WORD = 8


class WordBuilder(Builder):
    """A record is the address of some words, and a field is the number of one of them."""

    def __init__(self, target: Target, source: str) -> None:
        super().__init__(source)
        self.target = target

    def word(self, value: Operand) -> Index:
        """The value as it is at this point."""
        return self.symbol(value, "word", low=None)

    def get(self, record: Index, field: Index) -> Index:
        return self.word(ex.load(_pointer(record), _plain(field)))

    def set(self, record: Index, field: Index, value: Operand) -> None:
        self.store(_pointer(record), _plain(field), value)

    def atomic(
        self,
        operation: Literal["load", "exchange", "add", "compare_exchange"],
        record: Index,
        field: Index,
        *operands: Operand,
    ) -> Index:
        before = ir.Var(I64, "before")
        values = tuple(map(ex.as_expr, operands))
        self.add(
            ir.Atomic(
                before, operation, _pointer(record), _plain(field), values, source=self.source
            )
        )
        return self.word(before)

    def local(self, words: int) -> Index:
        """A record on the stack."""
        return self.word(ex.reinterpret(self.allocate(DType.i64, [words]).pointer, I64))

    def result(self, callee: str | Expr, *arguments: Operand) -> Index:
        return self.word(self.call_for(I64, callee, *arguments))

    def int_result(self, callee: str | Expr, *arguments: Operand) -> Index:
        """Of a function that gives C's `int`."""
        return self.word(
            ex.convert(self.call_for(ir.Type(DType.i32), callee, *arguments), DType.i64)
        )

    def return_if(self, condition: Expr | None, value: Operand = 0) -> None:
        with self.if_(condition):
            self.return_(value)

    @contextmanager
    def forever(self) -> Iterator[None]:
        with self.while_(ir.Const(ir.BOOL, 1)):
            yield


@frozen
class Routine:
    """A native function from words to a word, which is 0 unless its body returns another."""

    name: str
    #: Takes a `WordBuilder`, then the parameters. Keyword-only ones are not the function's.
    body: Callable[..., None]
    #: See `Function.is_cold`. No run of a model that is under way calls such a one often.
    is_cold: bool = False

    def __call__(self, b: WordBuilder, *arguments: Operand) -> Index:
        return b.result(self.name, *arguments)

    @property
    def address(self) -> Expr:
        return ir.FunctionAddress(I64, self.name)

    def build(self, target: Target) -> ir.Function:
        _, *listed = inspect.signature(self.body).parameters.values()
        names = [each.name for each in listed if each.kind is not each.KEYWORD_ONLY]
        parameters = tuple(Symbol(name, low=None) for name in names)
        b = WordBuilder(target, self.name)
        self.body(b, *parameters)
        if not isinstance(b.finish()[-1], ir.Return):
            b.return_(0)
        return ir.Function(self.name, parameters, b.finish(), I64, is_cold=self.is_cold)


def routine(name: str, *, is_cold: bool = False) -> Callable[[Callable[..., None]], Routine]:
    return lambda body: Routine(name, body, is_cold)


def eq(left: Operand, right: Operand) -> Expr:
    return ex.apply("eq", left, right)


def ne(left: Operand, right: Operand) -> Expr:
    return ex.apply("ne", left, right)


def lt(left: Operand, right: Operand) -> Expr:
    return ex.apply("lt", left, right)


def _pointer(record: Index) -> Expr:
    return ex.reinterpret(ex.as_expr(record), ir.pointer_to(DType.i64))


def _plain(field: Index) -> Index:
    """Keeps enumerations out of the IR."""
    return int(field) if isinstance(field, int) else field
