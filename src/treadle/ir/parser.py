"""Reads the text form of loop IR. It resolves names, and leaves types to the verifier."""

from __future__ import annotations

import ast
import json
import re
from collections import ChainMap
from dataclasses import replace
from typing import Any, TypeVar

from treadle.errors import ModelError
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import I64, Block, Expr, Function, Stmt, Type, Var
from treadle.ir.operations import OPERATIONS
from treadle.ir.text import SOURCE_MARK

T = TypeVar("T")

_DTYPES = {str(dtype): dtype for dtype in DType}
_TYPE = re.compile(rf"(?:(global|shared|private)_)?({'|'.join(_DTYPES)})(?:x([1-9]\d*))?")
_INFIX: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "shl",
    ast.RShift: "shr",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
}


def parse(text: str) -> tuple[Function, ...]:
    """The functions in `text`. A mistake raises a `ModelError` that points at its place."""
    try:
        tree = ast.parse(text)
    except SyntaxError as error:
        raise _error(text, error.lineno or 1, (error.offset or 1) - 1, error.msg) from None
    parser = _Parser(text)
    return tuple(parser.function(node) for node in tree.body)


def _error(text: str, line: int, column: int, message: str) -> ModelError:
    shown = "".join(text.split("\n")[line - 1 : line])
    return ModelError(f"line {line} of the loop IR: {message}", shown, f"{' ' * column}^")


def _split_call(node: ast.expr) -> tuple[str, list[ast.expr], dict[str | None, ast.expr]]:
    """The name, arguments and options of a call. The name is empty for anything else."""
    match node:
        case ast.Call(ast.Name(name), arguments, options):
            return name, arguments, {option.arg: option.value for option in options}
    return "", [], {}


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._names: ChainMap[str, Expr | Symbol] = ChainMap()
        #: The source in force at each line.
        self._sources = [""]
        for number, line in enumerate(text.split("\n"), 1):
            source = "" if line.startswith("def ") else self._sources[-1]
            if line.lstrip().startswith(f'{SOURCE_MARK}"'):
                try:
                    source = json.loads(line.lstrip().removeprefix(SOURCE_MARK))
                except ValueError:
                    raise _error(text, number, line.index('"'), "expected a JSON string") from None
            self._sources.append(source)

    def _fail(self, node: ast.expr | ast.stmt | ast.arg, message: str) -> ModelError:
        return _error(self._text, node.lineno, node.col_offset, message)

    def function(self, node: ast.stmt) -> Function:
        if not isinstance(node, ast.FunctionDef):
            raise self._fail(node, "expected a function")
        name, is_kernel, workgroup, resident = node.name, False, None, 1
        may_flush = is_cold = False
        for decorator in node.decorator_list:
            match decorator:
                case ast.Name("may_flush"):
                    may_flush = True
                case ast.Name("cold"):
                    is_cold = True
                case ast.Name("kernel"):
                    is_kernel = True
                case ast.Call(ast.Name("kernel"), [], [ast.keyword("workgroup", threads)]):
                    is_kernel, workgroup = True, self._literal(threads, int)
                case ast.Call(
                    ast.Name("kernel"),
                    [],
                    [ast.keyword("workgroup", threads), ast.keyword("resident", count)],
                ):
                    is_kernel, workgroup = True, self._literal(threads, int)
                    resident = self._literal(count, int)
                case ast.Call(ast.Name("named"), [text], []):
                    name = self._literal(text, str)
                case _:
                    raise self._fail(decorator, "expected @kernel or @named(...)")
        self._names = ChainMap()
        signature, parameters = node.args, []
        others = signature.posonlyargs, signature.kwonlyargs, signature.defaults
        if any(others) or signature.vararg or signature.kwarg:
            raise self._fail(node, "parameters are positional, and have no defaults")
        for parameter in signature.args:
            if parameter.annotation is None:
                raise self._fail(parameter, f"{parameter.arg} needs a type")
            parameters.append(self._declare(parameter.arg, parameter.annotation))
        returns = self._type(node.returns) if node.returns else None
        body = self._block(node.body)
        hints = resident, may_flush, is_cold
        return Function(name, tuple(parameters), body, returns, is_kernel, workgroup, *hints)

    def _literal(self, node: ast.expr, kind: type[T]) -> T:
        try:
            value = ast.literal_eval(node)
        except (ValueError, TypeError):
            value = None
        if not isinstance(value, kind):
            raise self._fail(node, f"expected a literal {kind.__name__}")
        return value

    def _type(self, node: ast.expr) -> Type:
        found: Any = _TYPE.fullmatch(node.id) if isinstance(node, ast.Name) else None
        if not found:
            raise self._fail(node, "expected a type, such as f32, i8x16 or global_f32")
        return Type(_DTYPES[found[2]], int(found[3] or 1), found[1])

    def _declare(self, name: str, annotation: ast.expr) -> Var | Symbol:
        variable: Var | Symbol
        match annotation:
            case ast.Name("index"):
                variable = Symbol(name)
            case ast.Subscript(ast.Name("index"), ast.Tuple([low, high])):
                variable = Symbol(name, self._bound(low), self._bound(high))
            case ast.Subscript(ast.Name("mutable"), inner):
                variable = Var(self._type(inner), name, mutable=True)
            case _:
                variable = Var(self._type(annotation), name)
        self._names[name] = variable
        return variable

    def _bound(self, node: ast.expr) -> Index | None:
        is_open = isinstance(node, ast.Constant) and node.value is ...
        return None if is_open else self._index(node)

    def _look_up(self, node: ast.Name, kind: type[T], what: str) -> T:
        found = self._names.get(node.id)
        if not isinstance(found, kind):
            raise self._fail(node, f"{node.id} is not {'defined' if found is None else what}")
        return found

    def _block(self, nodes: list[ast.stmt]) -> Block:
        self._names = self._names.new_child()
        block = tuple(
            replace(self._statement(node), source=self._sources[node.lineno])
            for node in nodes
            if not isinstance(node, ast.Pass)
        )
        self._names = self._names.parents
        return block

    def _statement(self, node: ast.stmt) -> Stmt:
        match node:
            case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as value):
                return self._definition(name, annotation, value)
            case ast.Assign([ast.Name() as target], value):
                return ir.Assign(self._look_up(target, Var, "a variable"), self._value(value))
            case ast.For(ast.Name(name), limits, body, []):
                return self._for(name, limits, body)
            case ast.While(condition, body, []):
                return ir.While(self._value(condition), self._block(body))
            case ast.If(condition, then, otherwise):
                return ir.If(self._value(condition), self._block(then), self._block(otherwise))
            case ast.Return(result):
                return ir.Return(self._value(result) if result else None)
            case ast.Expr(call):
                return self._effect(call)
        raise self._fail(node, "expected a statement of loop IR")

    def _for(self, name: str, limits: ast.expr, body: list[ast.stmt]) -> Stmt:
        function, arguments, options = _split_call(limits)
        if function != "range" or len(arguments) not in (1, 2) or options.keys() - {"bounds"}:
            raise self._fail(limits, "expected range(stop) or range(start, stop)")
        start, stop = [0, *map(self._index, arguments)][-2:]
        self._names = self._names.new_child({name: Symbol(name, start, stop - 1)})
        symbol = self._declare(name, options["bounds"]) if options else self._names[name]
        if not isinstance(symbol, Symbol):
            raise self._fail(limits, "expected bounds=index[low, high]")
        loop = ir.For(symbol, start, stop, self._block(body))
        self._names = self._names.parents
        return loop

    def _definition(self, name: str, annotation: ast.expr, node: ast.expr) -> Stmt:
        """The name is declared last, as the value cannot use it."""

        def result() -> Var:
            variable = self._declare(name, annotation)
            if not isinstance(variable, Var):
                raise self._fail(annotation, "expected a type, not an index")
            return variable

        match _split_call(node):
            case "allocate", [count], options if not options:
                return ir.Allocate(result(), self._literal(count, int))
            case "atomic", [kind, pointer, offset, *rest], options if not options:
                operation: Any = self._literal(kind, str)
                base, at, operands = self._value(pointer), self._index(offset), self._values(rest)
                return ir.Atomic(result(), operation, base, at, operands)
            case "exchange", [sent, lane], options if not options:
                own, other = self._value(sent), self._index(lane)
                return ir.Exchange(result(), own, other)
            case "matrix_multiply", [instruction, first, second, third], options if not options:
                a, b, c = self._values([first, second, third])
                return ir.MatrixMultiply(result(), self._literal(instruction, str), a, b, c)
            case "call", _, _:
                call = self._effect(node)
                assert isinstance(call, ir.Call)
                return replace(call, result=result())
        value = self._value(node)
        return ir.Let(self._declare(name, annotation), value)

    def _effect(self, node: ast.expr) -> Stmt:
        value, index = self._value, self._index
        name, arguments, options = _split_call(node)
        match name, arguments, list(options):
            case "store" | "scatter", [pointer, offset, stored], _:
                base, at = value(pointer), index(offset) if name == "store" else value(offset)
                return ir.Store(base, at, value(stored), self._mask(options))
            case "prefetch", [pointer, offset], ["level"]:
                level = self._literal(options["level"], int)
                return ir.Prefetch(value(pointer), index(offset), level)
            case "call", [ast.Constant(str(named)), *rest], []:
                return ir.Call(None, named, self._values(rest))
            case "call", [callee, *rest], []:
                return ir.Call(None, value(callee), self._values(rest))
            case "launch", [context, kernel, tasks, *rest], ["site"] | ["site", "extents"]:
                named, site = self._literal(kernel, str), self._literal(options["site"], int)
                launch = ir.Launch(value(context), named, index(tasks), self._values(rest), site)
                return replace(launch, extents=self._extents(options.get("extents")))
            case "barrier", [], []:
                return ir.Barrier()
        raise self._fail(
            node, "expected store, scatter, prefetch, barrier, call or launch, and its operands"
        )

    def _extents(self, node: ast.expr | None) -> tuple[Index, ...]:
        if node is not None and not isinstance(node, ast.List):
            raise self._fail(node, "expected a list of indices")
        return tuple(map(self._index, node.elts)) if node else ()

    def _mask(self, options: dict[str | None, ast.expr]) -> Expr | None:
        for key, node in options.items():
            if key != "mask":
                raise self._fail(node, "the only option here is mask=")
        return self._value(options["mask"]) if options else None

    def _index(self, node: ast.expr) -> Index:
        index = self._index
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name():
                return self._look_up(node, Symbol, "an index")
            case ast.UnaryOp(ast.USub(), operand):
                return -index(operand)
            case ast.BinOp(left, ast.Add(), right):
                return index(left) + index(right)
            case ast.BinOp(left, ast.Sub(), right):
                return index(left) - index(right)
            case ast.BinOp(left, ast.Mult(), right):
                return index(left) * index(right)
            case ast.BinOp(left, ast.FloorDiv() | ast.Mod() as kind, right) if index(right) != 0:
                dividend, divisor = index(left), index(right)
                return dividend % divisor if isinstance(kind, ast.Mod) else dividend // divisor
            case ast.Call(ast.Name("min" | "max" as name), [left, right], []):
                return (ix.minimum if name == "min" else ix.maximum)(index(left), index(right))
        raise self._fail(node, "expected an index")

    def _values(self, nodes: list[ast.expr]) -> tuple[Expr, ...]:
        return tuple(map(self._value, nodes))

    def _value(self, node: ast.expr) -> Expr:
        match node:
            case ast.Name(name):
                return self._look_up(node, Expr, f"a value: write index({name})")
            case ast.NamedExpr(ast.Name(name), inner):
                self._names[name] = shared = self._value(inner)
                return shared
            case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]) if (
                type(kind) in _INFIX
            ):
                return self._apply(_INFIX[type(kind)], [left, right])
        name, arguments, options = _split_call(node)
        match name, arguments:
            case "load", [pointer, offset, *width] if len(width) <= 1:
                base, lanes = self._value(pointer), self._literal(width[0], int) if width else 1
                type_ = Type(base.type.dtype, lanes)
                return ir.Load(type_, base, self._index(offset), self._mask(options))
            case "gather", [pointer, offset]:
                base, offsets = self._values([pointer, offset])
                type_ = Type(base.type.dtype, offsets.type.lanes)
                return ir.Load(type_, base, offsets, self._mask(options))
        result = None if options else self._plain_call(node, name, arguments)
        if result is None:
            raise self._fail(node, "expected an expression of loop IR, with its arguments")
        return result

    def _apply(self, operation: str, arguments: list[ast.expr]) -> Expr:
        operands = self._values(arguments)
        last = operands[-1].type
        type_ = Type(DType.bool_, last.lanes) if OPERATIONS[operation].compares else last
        return ir.Apply(type_, operation, operands)

    def _plain_call(self, node: ast.expr, name: str, arguments: list[ast.expr]) -> Expr | None:
        value, index, literal = self._value, self._index, self._literal
        match name, arguments:
            case "index", [first]:
                return ir.FromIndex(I64, index(first))
            case "ramp", [first, stride, lanes]:
                return ir.FromIndex(
                    Type(DType.i64, literal(lanes, int)), index(first), index(stride)
                )
            case "active", [count, lanes]:
                return ir.ActiveLanes(Type(DType.bool_, literal(lanes, int)), index(count))
            case "convert", [first, to]:
                return ir.Convert(self._type(to), value(first))
            case "reinterpret", [first, to]:
                return ir.Reinterpret(self._type(to), value(first))
            case "splat", [first, lanes]:
                operand = value(first)
                return ir.Splat(Type(operand.type.dtype, literal(lanes, int)), operand)
            case "shuffle", [first, second, ast.List(items)]:
                left, right = value(first), value(second)
                chosen = tuple(literal(item, int) for item in items)
                return ir.Shuffle(Type(left.type.dtype, len(chosen)), left, right, chosen)
            case "reduce", [operation, first]:
                operand = value(first)
                return ir.ReduceLanes(Type(operand.type.dtype), literal(operation, str), operand)
            case "address", [first, offset]:
                operand = value(first)
                return ir.Address(operand.type, operand, index(offset))
            case "function", [first]:
                return ir.FunctionAddress(I64, literal(first, str))
            case "intrinsic", [first, to, *rest]:
                return ir.Intrinsic(self._type(to), literal(first, str), self._values(rest))
            case _, [number] if isinstance(node, ast.Call) and _TYPE.fullmatch(name):
                return ir.Const(self._type(node.func), self._number(number))
            case _, [_, *_] if name.removesuffix("_") in OPERATIONS:
                return self._apply(name.removesuffix("_"), arguments)
        return None

    def _number(self, node: ast.expr) -> int | float:
        match node:
            case ast.Constant("inf" | "-inf" | "nan" as name):
                return float(name)
            case ast.Constant(int() | float() as number):
                return number
            case ast.UnaryOp(ast.USub(), operand):
                return -self._number(operand)
        raise self._fail(node, "expected a number")
