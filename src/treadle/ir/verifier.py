"""Checks the rules of loop IR, so that a mistake is named in its terms and not in LLVM's."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.errors import InternalError, whence
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.dtypes import DType
from treadle.ir.index import Derived, Index, IndexExpr, Symbol, terms_of
from treadle.ir.nodes import BOOL, I64, Block, Expr, Function, Stmt, Type, Var
from treadle.ir.operations import OPERATIONS

_ATOMIC_OPERANDS = {"load": 0, "exchange": 1, "add": 1, "max": 1, "compare_exchange": 2}


class _Invalid(Exception):
    """A broken rule, before it is given its place."""


def verify(function: Function) -> None:
    """Raises an `InternalError` that shows the first statement to break a rule."""
    checker = _Checker(function)
    try:
        checker.signature()
        checker.block(function.body)
        checker.statement = None
        if function.returns and not _returns(function.body):
            raise _Invalid("the function can end without returning a value")
    except _Invalid as invalid:
        raise _report(function, checker.statement, str(invalid)) from None


def verify_calls(
    functions: Sequence[Function],
    callers: Sequence[Function] | None = None,
    *,
    is_whole: bool = True,
) -> None:
    """Checks what `verify` cannot: that a program's functions agree with their callers.

    Unless the program `is_whole`, it may launch kernels that it lacks.
    """
    by_name = {function.name: function for function in functions}
    for function in functions if callers is None else callers:
        if by_name[function.name] is not function:
            raise _report(function, None, "another function has the same name")
        for statement in traverse.statements(function.body):
            try:
                if is_whole or traverse.callee(statement) in by_name:
                    _check_call(statement, by_name)
            except _Invalid as invalid:
                raise _report(function, statement, str(invalid)) from None


def _check_call(statement: Stmt, functions: dict[str, Function]) -> None:
    match statement:
        case ir.Launch(kernel=name, arguments=arguments):
            if name not in functions or not functions[name].is_kernel:
                raise _Invalid(f"there is no kernel {name}")
            parameters = functions[name].parameters[2:]
            pointers = sum(isinstance(each, Var) for each in parameters)
            is_needed = statement.extents or functions[name].workgroup is not None
            if is_needed and len(statement.extents) != (wanted := max(pointers, 1)):
                raise _Invalid(f"{name} needs {wanted} extents, not {len(statement.extents)}")
        case ir.Call(result, str(name), arguments) if name in functions:
            callee, parameters = functions[name], functions[name].parameters
            if callee.is_kernel:
                raise _Invalid(f"{name} is a kernel, which only a launch can run")
            if result and result.type != callee.returns:
                raise _Invalid(f"{name} returns {callee.returns}, not {result.type}")
        case _:
            return
    if len(arguments) != len(parameters):
        raise _Invalid(f"{name} takes {len(parameters)} arguments, not {len(arguments)}")
    for argument, parameter in zip(arguments, parameters, strict=True):
        _expect(argument.type, _type_of(parameter), f"the argument for {parameter.name}")


def _report(function: Function, statement: Stmt | None, message: str) -> InternalError:
    from treadle.ir.text import show_line  # A worker starts sooner without it.

    origin = whence(statement.source if statement else "")
    line = show_line(function, statement)
    return InternalError(f"invalid loop IR in {function.name}{origin}: {message}", line)


def _returns(block: Block) -> bool:
    """Whether control cannot reach the end of a block."""
    for statement in block:
        match statement:
            case ir.Return() | ir.While(ir.Const(value=1)):
                return True
            case ir.If(_, then, otherwise) if _returns(then) and _returns(otherwise):
                return True
    return False


def _type_of(variable: Var | Symbol) -> Type:
    return variable.type if isinstance(variable, Var) else I64


def _expect(found: Type, wanted: Type, what: str) -> None:
    if found is not wanted and found != wanted:
        raise _Invalid(f"{what} is {found}, but must be {wanted}")


def _expect_64_bits(*numbers: int) -> None:
    for number in numbers:
        if not DType.i64.lowest <= number <= DType.i64.highest:
            raise _Invalid(f"the number {number} in an index does not fit in 64 bits")


def _size(type_: Type) -> int:
    return 8 if type_.scope else type_.dtype.size * type_.lanes


class _Checker:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.statement: Stmt | None = None
        #: What is visible, in the order of definition.
        self._defined: dict[Var | Symbol, None] = {}
        self._checked: set[Expr] = set()
        self._computable: set[Derived] = set()

    def signature(self) -> None:
        function, parameters = self.function, self.function.parameters
        if not function.name or function.name.startswith("llvm.") or "\0" in function.name:
            raise _Invalid(f"a function cannot be named {function.name!r}")
        for parameter in parameters:
            self._define(parameter)
        if function.workgroup is not None and (function.workgroup < 1 or not function.is_kernel):
            raise _Invalid("only a kernel has a workgroup, which is of at least one thread")
        if not 1 <= function.resident <= 16:
            raise _Invalid("from 1 to 16 workgroups can be resident")
        if not function.is_kernel:
            return
        if [isinstance(each, Symbol) for each in parameters[:2]] != [True, True]:
            raise _Invalid("a kernel's first two parameters must be symbols: its task and thread")
        if any(isinstance(each, Var) and not each.type.scope for each in parameters):
            raise _Invalid("a kernel's parameters must be pointers and symbols")
        if function.returns:
            raise _Invalid("a kernel cannot return a value")

    def block(self, block: Block, *variables: Symbol) -> None:
        visible = len(self._defined)
        for variable in variables:
            self._define(variable)
        for self.statement in block:
            self._checked.clear()
            self._statement(self.statement)
        while len(self._defined) > visible:
            self._defined.popitem()

    def _define(self, variable: Var | Symbol) -> None:
        if variable in self._defined:
            raise _Invalid(f"{variable.name} is already defined")
        self._defined[variable] = None

    def _index(self, *indices: Index) -> None:
        for index in indices:
            if isinstance(index, IndexExpr):
                if not index.symbols <= self._defined.keys():
                    name = min(each.name for each in index.symbols if each not in self._defined)
                    raise _Invalid(f"{name} is not defined here")
                self._atoms(index)
            elif not isinstance(index, int):
                raise _Invalid(
                    f"an index must be an int or a polynomial, not {type(index).__name__}"
                )
            else:
                _expect_64_bits(index)

    def _atoms(self, index: Index) -> None:
        """A sum may wrap on its way to a result that fits. What is divided or compared may not."""
        for atom in (atom for atoms, _ in terms_of(index) for atom in atoms):
            if isinstance(atom, Derived) and atom not in self._computable:
                self._computable.add(atom)
                for side in (atom.left, atom.right):
                    _expect_64_bits(*(factor for _, factor in terms_of(side)))
                    self._atoms(side)

    def _statement(self, statement: Stmt) -> None:
        check = self._expression
        match statement:
            case ir.Let(variable, value):
                _expect(check(value), _type_of(variable), "the value")
                self._define(variable)
            case ir.Assign(variable, value):
                if not variable.mutable:
                    raise _Invalid(f"{variable.name} is not mutable")
                _expect(check(value), check(variable), "the value")
            case ir.Store(pointer, offset, value, mask):
                stored = self._access(pointer, offset, check(value).lanes, mask)
                _expect(value.type, stored, "the value")
            case ir.Allocate(variable, count):
                if variable.type.scope not in ("private", "shared") or count < 0:
                    raise _Invalid("an allocation needs a private or shared pointer, and a count")
                self._define(variable)
            case ir.Prefetch(pointer, offset, level):
                self._access(pointer, offset)
                if level not in (1, 2, 3):
                    raise _Invalid("a cache level is 1, 2 or 3")
            case ir.Atomic(result, operation, pointer, offset, operands):
                element = self._access(pointer, offset)
                if not element.dtype.is_integer or element.dtype.size < 4:
                    raise _Invalid(f"an atomic needs a 32- or 64-bit integer, not {element}")
                if _ATOMIC_OPERANDS.get(operation) != len(operands):
                    raise _Invalid(f"there is no atomic {operation} of {len(operands)} operands")
                for operand in operands:
                    _expect(check(operand), element, "an operand")
                _expect(result.type, element, "the result")
                self._define(result)
            case ir.Barrier() | ir.Exchange() | ir.MatrixMultiply():
                self._collective(statement)
            case ir.For(variable, start, stop, body):
                self._index(start, stop)
                self.block(body, variable)
            case ir.While(condition) | ir.If(condition):
                _expect(check(condition), BOOL, "the condition")
                for block in traverse.blocks(statement):
                    self.block(block)
            case ir.Call(returned, callee, arguments):
                if isinstance(callee, Expr):
                    _expect(check(callee), I64, "the address of the function")
                for argument in arguments:
                    check(argument)
                if returned:
                    self._define(returned)
            case ir.Launch(context, _, tasks, arguments):
                self._index(tasks, *statement.extents)
                for argument in (context, *arguments):
                    if not check(argument).scope:
                        _expect(argument.type, I64, "an argument that is not a pointer")
            case ir.Return(outcome):
                found = None if outcome is None else check(outcome)
                if found != self.function.returns:
                    raise _Invalid(f"the function returns {self.function.returns}, not {found}")

    def _collective(self, statement: Stmt) -> None:
        if self.function.workgroup is None:
            raise _Invalid("only a kernel with a workgroup has threads that work together")
        match statement:
            case ir.Exchange(result, value, lane):
                self._index(lane)
                _expect(self._number(value), Type(result.type.dtype), "the value")
                _expect(result.type, value.type, "the result")
                self._define(result)
            case ir.MatrixMultiply(result, _, a, b, c):
                second = self._number(b)
                _expect(second, Type(self._number(a).dtype, second.lanes), "the second matrix")
                _expect(result.type, self._number(c), "the result")
                self._define(result)

    def _access(
        self, pointer: Expr, offset: Index | Expr, lanes: int = 1, mask: Expr | None = None
    ) -> Type:
        """Gives the type that is loaded or stored."""
        if not self._expression(pointer).scope:
            raise _Invalid(f"the pointer is {pointer.type}, which is not a pointer")
        if isinstance(offset, Expr):
            _expect(self._expression(offset), Type(DType.i64, lanes), "the vector of offsets")
        else:
            self._index(offset)
        if mask is not None and self._expression(mask) != BOOL:
            _expect(mask.type, Type(DType.bool_, lanes), "the mask")
        return Type(pointer.type.dtype, lanes)

    def _expression(self, node: Expr) -> Type:
        if isinstance(node, Var):
            if node not in self._defined:
                raise _Invalid(f"{node.name} is not defined here")
        elif node not in self._checked:
            if node.type.lanes < 1 or (node.type.scope and node.type.lanes > 1):
                raise _Invalid(f"{node.type} cannot have {node.type.lanes} lanes")
            _expect(node.type, self._infer(node), "the type of an expression")
            self._checked.add(node)
        return node.type

    def _number(self, node: Expr) -> Type:
        if self._expression(node).scope:
            raise _Invalid(f"an operand is {node.type}, but must not be a pointer")
        return node.type

    def _infer(self, node: Expr) -> Type:
        dtype, lanes = node.type.dtype, node.type.lanes
        match node:
            case ir.Apply(_, operation, operands):
                return self._apply(operation, operands)
            case ir.Load(_, pointer, offset, mask):
                return self._access(pointer, offset, lanes, mask)
            case ir.Splat(_, value):
                _expect(self._expression(value), Type(dtype), "the value to splat")
                return Type(dtype, lanes)
            case ir.Const(_, number):
                if not dtype.is_float and not (math.isfinite(number) and number == int(number)):
                    raise _Invalid(f"{number} is not a value of {dtype}")
            case ir.FromIndex(_, index, stride):
                self._index(index, stride)
                return Type(DType.i64, lanes)
            case ir.ActiveLanes(_, count):
                self._index(count)
                return Type(DType.bool_, lanes)
            case ir.Convert(_, value):
                return Type(dtype, self._number(value).lanes)
            case ir.Reinterpret(to, value):
                if _size(self._expression(value)) != _size(to):
                    raise _Invalid(f"{value.type} and {to} differ in size")
            case ir.Shuffle(_, first, second, chosen):
                _expect(self._number(second), self._number(first), "the second vector")
                if not all(0 <= lane < 2 * first.type.lanes for lane in chosen):
                    raise _Invalid(
                        f"two of {first.type} have lanes 0 to {2 * first.type.lanes - 1}"
                    )
                return Type(first.type.dtype, len(chosen))
            case ir.ReduceLanes(_, operation, value):
                if operation not in ("add", "mul", "min", "max"):
                    raise _Invalid(f"lanes cannot be reduced by {operation}")
                return Type(self._apply(operation, (value, value)).dtype)
            case ir.Address(_, pointer, offset):
                self._access(pointer, offset)
                return pointer.type
            case ir.FunctionAddress():
                return I64
            case ir.Intrinsic(_, name, operands):
                if not name.startswith("llvm."):
                    raise _Invalid(f"{name} is not the name of an intrinsic")
                for operand in operands:
                    self._expression(operand)
        return node.type

    def _apply(self, name: str, operands: tuple[Expr, ...]) -> Type:
        operation = OPERATIONS.get(name)
        if operation is None or operation.arity != len(operands):
            raise _Invalid(f"there is no operation {name} of {len(operands)} operands")
        if name == "select":
            condition, then, otherwise = map(self._expression, operands)
            if condition != BOOL:
                _expect(condition, Type(DType.bool_, then.lanes), "the condition")
            _expect(otherwise, then, "an operand of select")
            return then
        type_ = self._number(operands[0])
        for operand in operands[1:]:
            _expect(self._expression(operand), type_, f"an operand of {name}")
        if type_.dtype not in operation.dtypes:
            raise _Invalid(f"{name} is not defined for {type_.dtype}")
        return Type(DType.bool_, type_.lanes) if operation.compares else type_
