"""Emits a device kernel as a module of its own."""

from __future__ import annotations

import re

from treadle.codegen.llvm import ptx as inline_ptx
from treadle.codegen.llvm.arithmetic import emit_reinterpret
from treadle.codegen.llvm.code import Code
from treadle.codegen.llvm.device_expressions import DeviceExpressions
from treadle.codegen.llvm.indices import step
from treadle.codegen.llvm.matrix import emit_matrix_multiply
from treadle.codegen.llvm.statements import Statements
from treadle.codegen.llvm.syntax import Value, global_name, integer, type_of
from treadle.codegen.llvm.vendors import Vendor, call
from treadle.ir import abi, traverse
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.device import DYNAMIC_SHARED, MAX_ARGUMENTS, TABLE
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol
from treadle.ir.intervals import INT64
from treadle.ir.nodes import Function, Stmt, Type, Var
from treadle.targets import ptx
from treadle.targets.target import MathMode, Target

_BITS = {1: DType.u8, 2: DType.u16, 4: DType.u32, 8: DType.u64}


def emit_device_module(vendor: Vendor, function: Function, target: Target, math: MathMode) -> str:
    """The LLVM text of a kernel that has been legalized."""
    assert function.workgroup
    code = Code(target, math)
    called = {traverse.callee(each) or "" for each in traverse.statements(function.body)}
    statements = _DeviceStatements(code, vendor)
    if (size := shared_bytes(function)) > vendor.static_shared:
        statements.pool_shared_arrays(size)
    parameters = statements.bind_parameters(function, function.workgroup)
    if ptx.has(target, "await_inputs") and (wait := ptx.name_of("await_inputs")) not in called:
        statements.emit_block((ir.Call(None, wait, ()),))
    statements.emit_block(function.body)
    code.do("ret void")
    attributes = vendor.attributes.format(function.workgroup, function.resident)
    lines = [
        f'target triple = "{target.triple}"',
        "",
        *statements.shared,
        f"define {vendor.convention} void {global_name(function.name)}({parameters}) #0 {{",
        "entry:",
        *code.allocas,
        *code.scopes[0].lines,
        "}",
        "",
        *code.declarations.values(),
        f"attributes #0 = {{ convergent nounwind {attributes} }}",
        *vendor.trailer,
    ]
    return "\n".join(lines) + "\n"


def shared_bytes(kernel: Function) -> int:
    sizes = [
        each.count * each.variable.type.dtype.size
        for each in traverse.statements(kernel.body)
        if isinstance(each, ir.Allocate) and each.variable.type.scope == "shared"
    ]
    return sum(size + -size % abi.ALIGNMENT for size in sizes)


class _DeviceStatements(Statements):
    expressions: DeviceExpressions

    def __init__(self, code: Code, vendor: Vendor) -> None:
        super().__init__(code, (), DeviceExpressions(code, vendor))
        self._vendor, self._indices = vendor, self.expressions.indices
        #: The definitions of the arrays in shared memory.
        self.shared: list[str] = []
        #: Where the next one starts, if all lie in one that the launch asks for.
        self._pool: Value | None = None

    def pool_shared_arrays(self, size: int) -> None:
        self._pool = Value(self._vendor.pointers["shared"], f"@{DYNAMIC_SHARED}{size}")
        declaration = f"external addrspace(3) global [0 x i8], align {abi.ALIGNMENT}"
        self.shared.append(f"{self._pool.text} = {declaration}")

    def bind_parameters(self, function: Function, threads: int) -> str:
        code, vendor, texts = self.code, self._vendor, []
        numbers = (vendor.task, abi.MAX_WORKGROUPS), (vendor.thread, threads)
        for symbol, (intrinsic, count) in zip(function.parameters, numbers, strict=False):
            assert isinstance(symbol, Symbol)
            self._indices.learn(symbol, (0, count - 1))
            self.define(symbol, code.intrinsic(intrinsic, "i32"))
        parameters = function.parameters[2:]
        table = Value(vendor.pointers["global"], TABLE) if len(parameters) > MAX_ARGUMENTS else None
        for position, parameter in enumerate(parameters):
            type_ = "i64"
            if isinstance(parameter, Var):
                type_ = vendor.pointers["global"]
                self.expressions.alignments[parameter] = abi.ALIGNMENT
            value = self._read_argument(table, position, type_) if table else code.fresh(type_)
            texts.append(str(value))
            self.define(parameter, value)
        return str(table) if table else ", ".join(texts)

    def _read_argument(self, table: Value, position: int, type_: str) -> Value:
        """As the table never changes, LLVM may move the load to where its value is used."""
        word = self.code.here(table.type, f"getelementptr i64, {table}, i64 {position}")
        return self.code.here(type_, f"load {type_}, {word}, align 8, !invariant.load !{{}}")

    def _emit(self, statement: Stmt) -> None:
        code, expressions, indices = self.code, self.expressions, self._indices
        match statement:
            case ir.Let(Symbol() as symbol, ir.FromIndex(_, index)):
                indices.learn(symbol, indices.range_of(index), indices.multiple_of(index))
                self.define(symbol, indices.emit(index, indices.type_for(symbol)))
            case ir.Let(Symbol() as symbol, value):
                indices.learn(symbol, INT64)
                self.define(symbol, expressions.emit(value))
            case ir.Let(Var(Type(scope=str()), mutable=False) as pointer, value):
                expressions.alignments[pointer] = expressions.alignment(value)
                self.define(pointer, expressions.emit(value))
            case ir.Allocate(pointer, count):
                expressions.alignments[pointer] = abi.ALIGNMENT
                self.define(pointer, self._allocate(pointer, count * pointer.type.dtype.size))
            case ir.Store():
                expressions.store(statement)
            case ir.Prefetch(pointer, offset):
                if pointer.type.scope == "global" and ptx.has(code.target, "prefetch"):
                    self._emit(
                        ir.Call(None, ptx.name_of("prefetch"), (ex.address(pointer, offset),))
                    )
            case ir.Barrier():
                self._vendor.barrier(code)
            case ir.Exchange(result, value, lane):
                own, other = expressions.emit(value), indices.emit(lane, "i32")
                self.define(result, self._exchange(own, result.type, other))
            case ir.MatrixMultiply(result, instruction, a, b, c):
                operands = map(expressions.emit, (a, b, c))
                self.define(result, emit_matrix_multiply(code, instruction, *operands))
            case ir.Call(returned, str(name), arguments) if name.startswith(ptx.PREFIX):
                values = [expressions.emit(each) for each in arguments]
                returns = type_of(returned.type) if returned else "void"
                if name not in code.declarations:
                    code.declarations[name] = inline_ptx.define(name, returns, values)
                outcome = call(code, name, returns, *values)
                if returned:
                    self.define(returned, outcome)
            case _:
                super()._emit(statement)

    def _limits(self, loop: ir.For) -> tuple[Value, Value]:
        indices = self._indices
        bounds = indices.range_of(loop.start)[0], indices.range_of(loop.stop - 1)[1]
        indices.learn(loop.variable, bounds)
        type_ = indices.type_for(loop.start, loop.stop)
        return indices.emit(loop.start, type_), indices.emit(loop.stop, type_)

    def _allocate(self, pointer: Var, size: int) -> Value:
        assert pointer.type.scope
        type_, array = self._vendor.pointers[pointer.type.scope], f"[{max(size, 1)} x i8]"
        space = type_.removeprefix("ptr").strip()
        if pointer.type.scope == "shared" and (start := self._pool):
            self._pool = step(self.code, start, 1, integer(size + -size % abi.ALIGNMENT))
            return start
        if pointer.type.scope == "shared":
            name = global_name(re.sub(r"[^0-9A-Za-z]", "_", pointer.name) + f".{len(self.shared)}")
            self.shared.append(
                f"{name} = internal {space} global {array} undef, align {abi.ALIGNMENT}"
            )
            return Value(type_, name)
        value = self.code.fresh(type_)._replace(depth=0)
        options = filter(None, [array, f"align {abi.ALIGNMENT}", space])
        self.code.allocas.append(f"  {value.text} = alloca {', '.join(options)}")
        return value

    def _exchange(self, value: Value, type_: Type, lane: Value) -> Value:
        """Lanes trade 32 bits at a time."""
        code, bits = self.code, Type(_BITS[type_.dtype.size])
        value = emit_reinterpret(code, value, type_, bits)
        if bits.dtype is DType.u64:
            halves = code.cast("bitcast", value, "<2 x i32>")
            value = Value(halves.type, "poison")
            for half in range(2):
                own = code.pure("i32", f"extractelement {halves}, i32 {half}", halves)
                other = self._vendor.exchange(code, own, lane)
                value = code.here(value.type, f"insertelement {value}, {other}, i32 {half}")
            value = code.cast("bitcast", value, "i64")
        else:
            other = self._vendor.exchange(code, code.cast("zext", value, "i32"), lane)
            value = code.cast("trunc", other, type_of(bits))
        return emit_reinterpret(code, value, bits, type_)
