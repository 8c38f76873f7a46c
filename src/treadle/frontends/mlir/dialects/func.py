"""Calls. A callee is inlined, and so specialised for its arguments' scopes and layouts.

Only the host makes real calls: for recursion, and once a function has grown large.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from treadle.frontends.mlir.dialects import runner
from treadle.frontends.mlir.dialects.cf import run_region
from treadle.frontends.mlir.memrefs import Memref, Place, Root, clock, count_numbers
from treadle.frontends.mlir.syntax import CALLS, MemrefType, Operation, Value, VectorType
from treadle.frontends.mlir.translator import Item, Translator, Vector, translates
from treadle.frontends.mlir.unit import CONTEXT, WEIGHTS, Unit
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Expr, Function, Var
from treadle.loops.outlining import from_word, to_word

#: Operations of a host function, and of a kernel. Inlining alone could grow exponentially.
_MOST_INLINED, _MOST_IN_KERNEL = 4_000, 100_000
#: The bytes of stack that real calls may take: half of what Linux gives a thread.
_MOST_STACK = 4 << 20


def results_of(function: Operation) -> list[Value]:
    return [Value(each, "result") for each in function["results"]]


def run_function(t: Translator, function: Operation, arguments: Sequence[Item]) -> list[Item]:
    return run_region(t, function.regions[0], arguments, results_of(function), since=next(clock))


@translates(*CALLS)
def _call(t: Translator, op: Operation, *arguments: Item) -> list[Item]:
    callee = op.lookup("callee")
    name = f"@{callee['sym_name']}"
    if not callee.regions[0] and (provided := runner.function_named(callee["sym_name"])):
        return provided(t, op, *arguments)
    if not callee.regions[0]:
        raise t.error(f"{name} has no body", "Define it in this file. Only printing is linked.")
    is_recursive = any(call.lookup("callee") is callee for call in t.calls)
    if t.kernel and is_recursive:
        raise t.error(f"{name} is recursive, and is in device code", "Rewrite it as a loop.")
    if t.kernel and t.operations > _MOST_IN_KERNEL:
        cause = f"with its calls inlined, the kernel has over {_MOST_IN_KERNEL} operations"
        raise t.error(cause, "Call from a loop, in place of repeating the calls.")
    if not t.kernel and (is_recursive or callee is t.function or t.operations > _MOST_INLINED):
        return _real_call(t, op, callee, arguments)
    t.calls.append(op)
    results = run_function(t, callee, arguments)
    t.calls.pop()
    return results


def _real_call(
    t: Translator, op: Operation, callee: Operation, arguments: Sequence[Item]
) -> list[Item]:
    b = t.b
    for each in arguments:
        if isinstance(each, Memref) and not each.root.is_constant:
            t.write_to(each)
    table = b.allocate(DType.i64, [_count_words(t, op.results)], "results").pointer
    results = ex.reinterpret(table, CONTEXT.type)
    words = _to_words(op.operands, arguments)
    here = to_word(results)
    if t.stack_origin:
        has_room = ex.apply("lt", ex.sub(t.stack_origin, here), _MOST_STACK)
        cause = f"the calls nest too deeply, with {_MOST_STACK >> 20} MiB of stack"
        t.require(has_room, f"{cause}. Use a loop.")
    shared = CONTEXT, WEIGHTS, t.stack_origin or here
    status = b.call_for(ir.I64, _define(t.unit, callee), *shared, results, *words)
    with b.if_(ex.apply("ne", status, abi.OK)):
        b.return_(status)
    returned = [b.let(ex.load(table, n)) for n in range(_count_words(t, op.results))]
    items = _from_words(t, op.results, iter(returned))
    given = [each.pointer for each in arguments if isinstance(each, Memref)]
    t.unit.returned |= {each.pointer: given for each in items if isinstance(each, Memref)}
    return items


def _define(unit: Unit, function: Operation) -> str:
    """Takes the context, weights, stack's origin, a table for results and words. Gives a status."""
    if function not in unit.callees:
        unit.callees[function] = name = unit.symbol(function["sym_name"])
        t, values = Translator(unit, function), function.body.arguments
        table = Var(CONTEXT.type, "results")
        t.stack_origin = origin = Var(ir.I64, "origin")
        words = [Var(ir.I64, "word") for _ in range(_count_words(t, values))]
        results = run_function(t, function, _from_words(t, values, iter(words)))
        for position, word in enumerate(_to_words(results_of(function), results)):
            t.b.store(table, position, word)
        parameters = CONTEXT, WEIGHTS, origin, table, *words
        unit.hosts.append(Function(name, parameters, t.finish(), ir.I64))
    return unit.callees[function]


def _count_words(t: Translator, values: Sequence[Value]) -> int:
    if any(isinstance(each.type, VectorType) for each in values):
        raise t.error("a vector cannot pass through this call", "Pass it in a memref.")
    if any(each.type == "unranked" for each in values):
        raise t.error("an unranked memref cannot pass through this call", "Give it a ranked type.")
    return sum(1 + count_numbers(x.type) if isinstance(x.type, MemrefType) else 1 for x in values)


def _to_words(values: Sequence[Value], items: Sequence[Item]) -> list[Expr]:
    words: list[Expr] = []
    for value, item in zip(values, items, strict=True):
        if isinstance(item, Memref):
            assert isinstance(value.type, MemrefType)
            words += [to_word(item.pointer), *map(ex.as_expr, item.numbers(value.type))]
        else:
            assert not isinstance(item, Vector)
            words.append(to_word(ex.as_expr(item)))
    return words


def _from_words(t: Translator, values: Sequence[Value], words: Iterator[Expr]) -> list[Item]:
    def read(value: Value) -> Item:
        type_, word = value.type, next(words)
        if not isinstance(type_, MemrefType):
            return from_word(word, ir.Type(type_)) if isinstance(type_, DType) else word
        numbers = [t.index(next(words), "size") for _ in range(count_numbers(type_))]
        address = from_word(word, ir.pointer_to(type_.dtype))
        place = Place(t.pointer(address, numbers[0], value.name))
        return t.note_sizes(Memref.described(type_, [place], Root(is_unknown=True), numbers))

    return [read(value) for value in values]
