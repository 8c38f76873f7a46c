"""Gives a host function an entry under the ABI, so that it can be called by name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.abi import Context
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Function, Var
from treadle.ir.program import FunctionInfo, Parameter

_WORDS = ir.pointer_to(DType.i64)
_ON_DEVICE = Context.RESERVE, Context.ALLOCATE, Context.FREE, Context.COPY, Context.READ


def export(
    function: Function,
    parameters: Sequence[Parameter[Index]],
    requirements: Iterable[tuple[Index, str]] = (),
    results: Sequence[DType] = (),
) -> tuple[Function, FunctionInfo[Index]]:
    """The entry, and what a caller must know.

    `function` gives a status. It takes the context, a pointer or a scalar for each parameter, a
    pointer for each result, any symbols that are a whole size or stride of a parameter, and then,
    if it wants it, the pointer to the weights.
    """
    b = Builder(function.name)
    context, inputs, outputs = (Var(_WORDS, name) for name in ("context", "inputs", "outputs"))
    variables = function.parameters[1 : 1 + len(parameters)]
    taken: set[str] = set()
    names = [_unique(each.name, taken) for each in parameters]
    #: A formula knows a symbol by its name alone, and none of its bounds.
    renamed: dict[Symbol, Index] = {
        each: Symbol(name, low=None)
        for each, name in zip(variables, names, strict=True)
        if isinstance(each, Symbol)
    }
    arguments: list[Expr] = [context]
    sizes: dict[Var | Symbol, Expr] = {}
    word = 0
    for parameter, variable in zip(parameters, variables, strict=True):
        type_ = variable.type if isinstance(variable, Var) else ir.I64
        is_word = type_.scope or type_ == ir.I64
        words = inputs if is_word else ex.reinterpret(inputs, ir.pointer_to(type_.dtype))
        loaded = ex.load(words, word * (8 // words.type.dtype.size))
        arguments.append(ex.reinterpret(loaded, type_))
        word += 1
        for size in (*(parameter.shape or ()), *parameter.strides):
            if isinstance(size, Symbol) and size not in renamed:
                renamed[size] = Symbol(_unique(size.name, taken), low=None)
                sizes[size] = ex.load(inputs, word)
            word += 1
    for n, dtype in enumerate(results):
        arguments.append(ex.reinterpret(ex.address(outputs, n), ir.pointer_to(dtype)))
    weights, rest = Var(ir.pointer_to(DType.u8), "weights"), function.parameters[len(arguments) :]
    arguments += [weights if isinstance(each, Var) else sizes[each] for each in rest]
    b.return_(b.call_for(ir.I64, function.name, *arguments))
    entry = Function(
        f"{function.name}_entry", (context, weights, inputs, outputs), b.finish(), ir.I64
    )

    def public(indices: Iterable[Index]) -> tuple[Index, ...]:
        return tuple(ix.substitute(each, renamed) for each in indices)

    described = tuple(
        replace(
            each, name=name, shape=each.shape and public(each.shape), strides=public(each.strides)
        )
        for each, name in zip(parameters, names, strict=True)
    )
    checks = [(new, f"{new} is negative.") for old, new in renamed.items() if old.low == 0]
    checks += [
        (public([room])[0], why) for room, why in requirements if not ix.is_nonnegative(room)
    ]
    unique, only_launches = tuple(dict.fromkeys(checks)), _only_launches(function)
    info = FunctionInfo(function.name, entry.name, described, tuple(results), unique, only_launches)
    return entry, info


def _only_launches(function: Function) -> bool:
    context = function.parameters[0]
    for _, node in traverse.nodes(function.body):
        match node:
            case ir.Load(pointer=pointer) | ir.Store(pointer=pointer) if pointer is not context:
                return False
            case ir.Call(callee=ir.Load(offset=service)) if service in _ON_DEVICE:
                pass
            case ir.Call() | ir.Allocate() | ir.Atomic():
                return False
    return True


def _unique(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "'"
    taken.add(name)
    return name
