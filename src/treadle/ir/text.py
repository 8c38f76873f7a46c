"""The text form of loop IR: Python's syntax, which `parser` reads back."""

from __future__ import annotations

import json
import keyword
import math
import re
from collections import Counter
from collections.abc import Iterable

from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Block, Expr, Function, Stmt, Var

INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
}
#: Starts a comment that gives the source of the statements after it, as a JSON string.
SOURCE_MARK = "# from "


def show(functions: Function | Iterable[Function]) -> str:
    functions = [functions] if isinstance(functions, Function) else functions
    return "\n\n".join("\n".join(_Printer(function).lines) + "\n" for function in functions)


def show_line(function: Function, statement: Stmt | None) -> str:
    """The first line of a statement as `show` has it. For None, that of the function."""
    return _Printer(function).line_of[statement]


def _identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"_{name}"


class _Printer:
    """Prints invalid IR too, for the verifier's messages."""

    def __init__(self, function: Function) -> None:
        self.lines: list[str] = []
        self.line_of: dict[Stmt | None, str] = {}
        self._taken: set[str] = set()
        self._suffixes: Counter[str] = Counter()
        self._names: dict[Var, str] = {}
        #: A copy of each symbol, made where it is defined, as the parser will make it. That puts
        #: the terms of an index in an order which does not depend on how the IR was built.
        self._symbols: dict[Symbol, Symbol] = {}
        self._source = ""
        self._uses: Counter[Expr] = Counter()
        self._shared: dict[Expr, str] = {}

        name = _identifier(function.name)
        resident = f", resident={function.resident}" * (function.resident != 1)
        workgroup = (
            "" if function.workgroup is None else f"(workgroup={function.workgroup}{resident})"
        )
        self.lines += [f"@kernel{workgroup}"] * function.is_kernel
        self.lines += ["@may_flush"] * function.may_flush + ["@cold"] * function.is_cold
        self.lines += [f"@named({function.name!a})"] * (name != function.name)
        parameters = ", ".join(map(self._declare, function.parameters))
        returns = f" -> {function.returns}" if function.returns else ""
        self.line_of[None] = f"def {name}({parameters}){returns}:"
        self.lines.append(self.line_of[None])
        self._block(function.body, "    ")

    def _unique(self, name: str) -> str:
        stem = name = _identifier(name)
        while name in self._taken:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        return name

    def _declare(self, variable: Var | Symbol) -> str:
        if isinstance(variable, Symbol):
            copy = self._copy(variable)
            return f"{copy.name}: {_bounds(copy)}"
        self._names[variable] = name = self._unique(variable.name)
        return (
            f"{name}: mutable[{variable.type}]" if variable.mutable else f"{name}: {variable.type}"
        )

    def _copy(self, symbol: Symbol) -> Symbol:
        """A bound that mentions a symbol from elsewhere cannot be written, and is left out."""
        low, high = (
            ix.substitute(bound, self._symbols)
            if bound is not None and ix.symbols_of(bound) <= self._symbols.keys()
            else None
            for bound in (symbol.low, symbol.high)
        )
        low = 0 if low is None and symbol.is_nonnegative else low
        self._symbols[symbol] = Symbol(self._unique(symbol.name), low, high)
        return self._symbols[symbol]

    def _index(self, index: Index) -> str:
        return ix.show(ix.substitute(index, self._symbols))

    def _block(self, block: Block, indent: str) -> None:
        outer = dict(self._symbols)
        for statement in block:
            if statement.source != self._source:
                self._source = statement.source
                self.lines.append(indent + SOURCE_MARK + json.dumps(statement.source))
            self._uses.clear()
            self._shared.clear()
            self._count_uses(statement)
            self.line_of[statement] = self._statement(statement)
            self.lines.append(indent + self.line_of[statement])
            for position, inner in enumerate(traverse.blocks(statement)):
                if position == 0 or inner:
                    self.lines += [f"{indent}else:"] * position
                    self._block(inner, indent + "    ")
            if isinstance(statement, ir.For):
                del self._symbols[statement.variable]
        self.lines += [f"{indent}pass"] * (not block)
        self._symbols = outer

    def _count_uses(self, node: Expr | Stmt) -> None:
        for operand in traverse.operands(node):
            self._uses[operand] += 1
            if self._uses[operand] == 1:
                self._count_uses(operand)

    def _statement(self, statement: Stmt) -> str:
        match statement:
            case ir.Let(variable, value):
                return self._definition(variable, self._expression(value))
            case ir.Assign(variable, value):
                return f"{self._expression(variable)} = {self._expression(value)}"
            case ir.Allocate(variable, count):
                return self._definition(variable, f"allocate({count})")
            case ir.Store(pointer, offset, value, mask):
                name = "scatter" if isinstance(offset, Expr) else "store"
                return self._call(name, pointer, offset, value, mask=mask)
            case ir.Prefetch(pointer, offset, level):
                return self._call("prefetch", pointer, offset, level=level)
            case ir.Atomic(result, operation, pointer, offset, operands):
                call = self._call("atomic", repr(operation), pointer, offset, *operands)
                return self._definition(result, call)
            case ir.Barrier():
                return "barrier()"
            case ir.Exchange(result, value, lane):
                return self._definition(result, self._call("exchange", value, lane))
            case ir.MatrixMultiply(result, instruction, a, b, c):
                call = self._call("matrix_multiply", ascii(instruction), a, b, c)
                return self._definition(result, call)
            case ir.For(variable, start, stop):
                is_usual = (variable.low, variable.high) == (start, stop - 1)
                limits = ", ".join(map(self._index, (stop,) if start == 0 else (start, stop)))
                copy = self._copy(variable)
                bounds = "" if is_usual else f", bounds={_bounds(copy)}"
                return f"for {copy.name} in range({limits}{bounds}):"
            case ir.While(condition):
                return f"while {self._expression(condition)}:"
            case ir.If(condition):
                return f"if {self._expression(condition)}:"
            case ir.Call(result, callee, arguments):
                call = self._call(
                    "call", ascii(callee) if isinstance(callee, str) else callee, *arguments
                )
                return self._definition(result, call) if result else call
            case ir.Launch(context, kernel, tasks, arguments, site, extents):
                sizes = f"[{', '.join(map(self._index, extents))}]" if extents else None
                head = context, ascii(kernel), tasks
                return self._call("launch", *head, *arguments, site=site, extents=sizes)
            case ir.Return(result):
                return "return" if result is None else f"return {self._expression(result)}"
        raise TypeError(f"{type(statement).__name__} is not a statement")

    def _definition(self, variable: Var | Symbol, value: str) -> str:
        return f"{self._declare(variable)} = {value}"

    def _call(
        self, name: str, *arguments: Expr | Index | str, **options: Expr | int | str | None
    ) -> str:
        def text(argument: Expr | Index | str) -> str:
            if isinstance(argument, str):
                return argument
            return (
                self._expression(argument) if isinstance(argument, Expr) else self._index(argument)
            )

        texts = [text(argument) for argument in arguments]
        texts += [f"{key}={text(value)}" for key, value in options.items() if value is not None]
        return f"{name}({', '.join(texts)})"

    def _expression(self, node: Expr, *, is_operand: bool = False) -> str:
        """What one statement uses twice is named where it first appears."""
        if node in self._shared:
            return self._shared[node]
        text = self._unshared(node)
        if self._uses[node] > 1 and traverse.operands(node):
            self._shared[node] = self._unique("t")
            return f"({self._shared[node]} := {text})"
        is_infix = isinstance(node, ir.Apply) and node.operation in INFIX
        return f"({text})" if is_operand and is_infix else text

    def _unshared(self, node: Expr) -> str:
        match node:
            case ir.Var(_, name):
                return self._names.get(node, name)
            case ir.Const(type_, value):
                if isinstance(value, float):
                    return f"{type_}({float(value) if math.isfinite(value) else repr(str(value))})"
                return f"{type_}({int(value)})"
            case ir.FromIndex(type_, index, stride):
                if type_.lanes == 1:
                    return self._call("index", index)
                return self._call("ramp", index, stride, type_.lanes)
            case ir.ActiveLanes(type_, count):
                return self._call("active", count, type_.lanes)
            case ir.Apply(_, operation, (left, right)) if operation in INFIX:
                sides = [self._expression(each, is_operand=True) for each in (left, right)]
                return f" {INFIX[operation]} ".join(sides)
            case ir.Apply(_, operation, operands):
                return self._call("not_" if operation == "not" else operation, *operands)
            case ir.Convert(type_, operand):
                return self._call("convert", operand, str(type_))
            case ir.Reinterpret(type_, operand):
                return self._call("reinterpret", operand, str(type_))
            case ir.Splat(type_, operand):
                return self._call("splat", operand, type_.lanes)
            case ir.Shuffle(_, first, second, lanes):
                return self._call("shuffle", first, second, str(list(lanes)))
            case ir.ReduceLanes(_, operation, operand):
                return self._call("reduce", repr(operation), operand)
            case ir.Address(_, pointer, offset):
                return self._call("address", pointer, offset)
            case ir.FunctionAddress(_, name):
                return self._call("function", ascii(name))
            case ir.Load(_, pointer, Expr() as offsets, mask):
                return self._call("gather", pointer, offsets, mask=mask)
            case ir.Load(type_, pointer, offset, mask):
                width = [type_.lanes] * (type_.lanes > 1)
                return self._call("load", pointer, offset, *width, mask=mask)
            case ir.Intrinsic(type_, name, operands):
                return self._call("intrinsic", ascii(name), str(type_), *operands)
        raise TypeError(f"{type(node).__name__} is not an expression")


def _bounds(symbol: Symbol) -> str:
    low, high = ("..." if bound is None else ix.show(bound) for bound in (symbol.low, symbol.high))
    return "index" if (low, high) == ("0", "...") else f"index[{low}, {high}]"
