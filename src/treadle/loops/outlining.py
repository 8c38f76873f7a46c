"""Makes a block into a kernel, whose arguments are all words of 64 bits."""

from __future__ import annotations

from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol
from treadle.ir.nodes import Block, Expr, Function, Type, Var


def outline(
    name: str, task: Symbol, thread: Symbol, body: Block, workgroup: int | None
) -> tuple[Function, list[Expr]]:
    """The kernel, and the arguments that give it what the body takes from around it."""
    b = Builder(body[0].source if body else "")
    parameters: list[Var | Symbol] = []
    arguments: list[Expr] = []
    for each in traverse.free_variables(body, task):
        if isinstance(each, Var) and not each.type.scope:
            # A kernel takes only pointers and symbols.
            word = Symbol(each.name, low=None)
            b.add(ir.Let(each, from_word(ex.as_expr(word), each.type), source=b.source))
            parameters.append(word)
            arguments.append(to_word(each))
        elif each not in (task, thread):
            parameters.append(each)
            arguments.append(ex.as_expr(each))
    body = b.finish() + body
    return Function(name, (task, thread, *parameters), body, None, True, workgroup), arguments


def bits(value: Expr) -> Expr:
    return ex.reinterpret(value, Type(DType[f"u{8 * value.type.dtype.size}"]))


def to_word(value: Expr) -> Expr:
    """A scalar or a pointer as an i64, which is all that a kernel or a table of results takes."""
    if value.type.scope:
        return ex.reinterpret(value, ir.I64)
    return ex.convert(bits(value) if value.type.dtype.is_float else value, DType.i64)


def from_word(word: Expr, type_: Type) -> Expr:
    if type_.scope:
        return ex.reinterpret(word, type_)
    if type_.dtype.is_float:
        return ex.reinterpret(ex.convert(word, DType[f"u{8 * type_.dtype.size}"]), type_)
    return ex.convert(word, type_.dtype)
