"""Emits statements. Control flow is structured, so phis are placed without any analysis."""

from __future__ import annotations

from treadle.codegen.llvm.code import Code, Scope, phi_of
from treadle.codegen.llvm.expressions import Expressions
from treadle.codegen.llvm.indices import emit_address, emit_index, sealed, split_constant
from treadle.codegen.llvm.memory import emit_store
from treadle.codegen.llvm.syntax import Value, integer, type_of
from treadle.ir import abi, traverse
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.index import Symbol
from treadle.ir.nodes import Block, Stmt, Type, Var

WORD = 8
_LOOPS, _ACCESSES = (ir.For, ir.While), (ir.Load, ir.Store)
#: Of the 15 registers that x86-64 has for them, a loop needs a few for itself.
_MOST_ADDRESSES = 11
_RARE = ', !prof !{!"branch_weights", i32 1, i32 1048575}'


class Statements:
    def __init__(self, code: Code, body: Block, expressions: Expressions | None = None) -> None:
        self.code = code
        self.expressions = expressions or Expressions(code)
        self.variables = self.expressions.variables
        self._source = ""
        launches = [each for each in traverse.statements(body) if isinstance(each, ir.Launch)]
        words = [len(launch.arguments) + len(launch.extents) for launch in launches]
        #: Every launch waits for its kernel, so all can pass their arguments in the same place.
        self._launch_words = code.alloca(WORD * max(words)) if words else Value("ptr", "null")

    def define(self, variable: Var | Symbol, value: Value) -> None:
        if isinstance(variable, Symbol):
            self.code.remember(variable, value)
        else:
            self.variables[variable] = value

    def emit_block(self, block: Block) -> None:
        for statement in block:
            if statement.source and statement.source != self._source:
                self._source = statement.source
                self.code.do(f"; {statement.source!a}")
            self.expressions.start_statement()
            self._emit(statement)
        for statement in block:
            if isinstance(statement, ir.Let) and isinstance(statement.variable, Var):
                del self.variables[statement.variable]

    def _emit(self, statement: Stmt) -> None:
        code, expressions, emit = self.code, self.expressions, self.expressions.emit
        match statement:
            case ir.Let(variable, value) | ir.Assign(variable, value):
                self.define(variable, emit(value))
            case ir.Store(pointer, offset, value, mask):
                address = expressions.address(pointer, offset)
                emit_store(code, value.type, address, emit(value), expressions.mask(mask))
            case ir.Allocate(variable, count):
                self.define(variable, code.alloca(count * variable.type.dtype.size))
            case ir.Prefetch(pointer, offset, level):
                read, locality, data = (integer(number, "i32") for number in (0, 4 - level, 1))
                address = expressions.address(pointer, offset)
                code.intrinsic("llvm.prefetch.p0", "void", address, read, locality, data)
            case ir.Atomic():
                self.define(statement.result, self._atomic(statement))
            case ir.For():
                self._for(statement)
            case ir.While():
                self._while(statement)
            case ir.If(ir.Apply(_, "lt", (ir.Const(ir.I64, left), ir.Const(_, right)))):
                self.emit_block(statement.then if left < right else statement.otherwise)
            case ir.If():
                self._if(statement)
            case ir.Call():
                self._call(statement)
            case ir.Launch():
                self._launch(statement)
            case ir.Return(result):
                code.do("ret void" if result is None else f"ret {emit(result)}")
                code.start_block(code.fresh_label("unreachable"))

    def _assigned(self, statement: Stmt) -> list[Var]:
        """The variables from outside a statement that it may change."""
        inside = traverse.statements((statement,))
        assigned = dict.fromkeys(each.variable for each in inside if isinstance(each, ir.Assign))
        return [variable for variable in assigned if variable in self.variables]

    def _current(self, variables: list[Var]) -> list[Value]:
        return [self.variables[variable] for variable in variables]

    def _carry(self, variables: list[Var]) -> list[Value]:
        """Gives variables new names at the head of a loop, for `_close` to define."""
        for variable in variables:
            self.variables[variable] = self.code.fresh(self.variables[variable].type)
        return self._current(variables)

    def _close(
        self, loop: Scope, phis: list[Value], first: list[Value], next_: list[Value]
    ) -> None:
        loop.lines[1:1] = [
            f"  {phi.text} = {phi_of((initial, self.code.label), (updated, loop.label))}"
            for phi, initial, updated in zip(phis, first, next_, strict=True)
        ]

    def _join(self, variables: list[Var], *edges: tuple[list[Value], str]) -> None:
        for position, variable in enumerate(variables):
            incoming = [(values[position], label) for values, label in edges]
            self.variables[variable] = self.code.phi(*incoming)

    def _limits(self, loop: ir.For) -> tuple[Value, Value]:
        return emit_index(self.code, loop.start), emit_index(self.code, loop.stop)

    def _for(self, loop: ir.For) -> None:
        """The test is at the bottom, and at the top too unless the loop is sure to run."""
        code, carried = self.code, self._assigned(loop)
        start, stop = (sealed(code, each) for each in self._limits(loop))
        head, after = code.fresh_label("loop"), code.fresh_label("after")
        initial = self._current(carried)
        with code.nested(head, is_loop=True) as scope:
            counter, phis = code.fresh(start.type), self._carry(carried)
            self.define(loop.variable, counter)
            seals, code.seals = code.seals, code.seals and not is_crowded(loop)
            self.emit_block(loop.body)
            code.seals = seals
            following = code.here(start.type, f"add nsw {counter}, 1")
            goes_on = code.compare("icmp ne", following, stop)
            code.do(f"br {goes_on}, label %{head}, label %{after}")
        final = self._current(carried)
        self._close(scope, [counter, *phis], [start, *initial], [following, *final])
        edges = [(final, scope.label)]
        if ix.at_most(loop.start + 1, loop.stop):
            code.do(f"br label %{head}")
        else:
            code.do(f"br {code.compare('icmp slt', start, stop)}, label %{head}, label %{after}")
            edges.append((initial, code.label))
        code.attach(scope)
        code.start_block(after)
        self._join(carried, *edges)

    def _while(self, loop: ir.While) -> None:
        code, carried = self.code, self._assigned(loop)
        head, body, after = map(code.fresh_label, ("while", "body", "after"))
        initial = self._current(carried)
        with code.nested(head, is_loop=True) as scope:
            phis = self._carry(carried)
            code.do(f"br {self.expressions.emit(loop.condition)}, label %{body}, label %{after}")
            test = code.label
            code.start_block(body)
            self.emit_block(loop.body)
            code.do(f"br label %{head}")
        self._close(scope, phis, initial, self._current(carried))
        code.do(f"br label %{head}")
        code.attach(scope)
        code.start_block(after)
        self._join(carried, (phis, test))

    def _if(self, branch: ir.If) -> None:
        code, changed = self.code, self._assigned(branch)
        condition = self.expressions.emit(branch.condition)
        then, otherwise, after = map(code.fresh_label, ("then", "else", "after"))
        initial = {variable: self.variables[variable] for variable in changed}
        scopes, edges = [], []
        for label, block in ((then, branch.then), (otherwise, branch.otherwise)):
            self.variables.update(initial)
            with code.nested(label) as scope:
                self.emit_block(block)
                code.do(f"br label %{after}")
            scopes.append(scope)
            edges.append((self._current(changed), scope.label))
        weights = _RARE if branch.is_rare else ""
        code.do(f"br {condition}, label %{then}, label %{otherwise}{weights}")
        for scope in scopes:
            code.attach(scope)
        code.start_block(after)
        self._join(changed, *edges)

    def _atomic(self, atomic: ir.Atomic) -> Value:
        code, result = self.code, type_of(atomic.result.type)
        address = self.expressions.address(atomic.pointer, atomic.offset)
        operands = ", ".join(map(str, [address, *map(self.expressions.emit, atomic.operands)]))
        order = f"seq_cst, align {atomic.result.type.dtype.size}"
        match atomic.operation:
            case "load":
                return code.here(result, f"load atomic {result}, {operands} {order}")
            case "compare_exchange":
                pair = code.here(f"{{{result}, i1}}", f"cmpxchg {operands} seq_cst {order}")
                return code.here(result, f"extractvalue {pair}, 0")
            case "max":
                opcode = "max" if atomic.result.type.dtype.lowest else "umax"
                relaxed = order.replace("seq_cst", "monotonic")
                return code.here(result, f"atomicrmw {opcode} {operands} {relaxed}")
        opcode = "xchg" if atomic.operation == "exchange" else "add"
        return code.here(result, f"atomicrmw {opcode} {operands} {order}")

    def _call(self, call: ir.Call) -> None:
        code, emit = self.code, self.expressions.emit
        returns = type_of(call.result.type) if call.result else "void"
        values = [emit(argument) for argument in call.arguments]
        if isinstance(call.callee, str):
            callee = code.declare(call.callee, returns, *values)
        else:
            callee = code.cast("inttoptr", emit(call.callee), "ptr").text
        arguments = ", ".join(
            f"{value.type} {extension(argument.type)}{value.text}"
            for argument, value in zip(call.arguments, values, strict=True)
        )
        result = code.here(returns, f"call {returns} {callee}({arguments})")
        if call.result:
            self.define(call.result, result)

    def _launch(self, launch: ir.Launch) -> None:
        code, emit, words = self.code, self.expressions.emit, self._launch_words
        values = [*map(emit, launch.arguments), *map(self.expressions.index, launch.extents)]
        for position, value in enumerate(values):
            code.do(f"store {value}, {emit_address(code, words, WORD, position)}")
        context = code.cast("inttoptr", emit(launch.context), "ptr")
        entry = emit_address(code, context, WORD, abi.Context.PARALLEL_FOR.value)
        parallel_for = code.here("ptr", f"load ptr, {entry}")
        kernel = integer(0) if launch.extents else emit(ir.FunctionAddress(ir.I64, launch.kernel))
        arguments = context, kernel, words, emit_index(code, launch.tasks), integer(launch.site)
        code.do(f"call void {parallel_for.text}({', '.join(map(str, arguments))})")


def is_crowded(loop: ir.For) -> bool:
    """Whether an innermost loop has too many addresses for each to keep a register.

    LLVM may then step from one to the next, if it sees how they are related.
    """
    if any(isinstance(each, _LOOPS) for each in traverse.statements(loop.body)):
        return False
    addresses = {
        (node.pointer, split_constant(node.offset)[0])
        for _, node in traverse.nodes(loop.body)
        if isinstance(node, _ACCESSES) and not isinstance(node.offset, ir.Expr)
    }
    return len(addresses) > _MOST_ADDRESSES


def extension(type_: Type) -> str:
    """The attribute by which C widens a small argument or result."""
    if type_.scope or type_.lanes > 1 or type_.dtype.size >= 4:
        return ""
    return "signext " if type_.dtype.is_signed else "zeroext "
