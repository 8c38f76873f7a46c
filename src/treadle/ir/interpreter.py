"""Runs loop IR with NumPy. It defines the meaning, and checks what compiled code takes on trust."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from treadle.errors import InternalError, whence
from treadle.ir import index as ix
from treadle.ir import meanings
from treadle.ir import nodes as ir
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Block, Expr, Function, Stmt, Type, Var
from treadle.ir.text import show_line
from treadle.ir.workgroup import Workgroup

#: An address is the number of a block of memory, times this, plus an offset in bytes.
_SPACING = 1 << 44


class _Fault(Exception):
    """What compiled code would get wrong silently, before it is given its place."""


class _Returned(Exception):
    def __init__(self, value: Array | None) -> None:
        self.value = value


class Interpreter:
    """Every value is an array of its lanes. A pointer is an i64, in an address space of its own.

    `externals` stand in for intrinsics and the C library. They take and give such arrays.
    A matrix instruction is an external too, whose arrays have a row for each lane of the wave.
    """

    def __init__(
        self,
        functions: Iterable[Function],
        externals: Mapping[str, Callable[..., Any]] | None = None,
        wave_size: int = 64,
    ) -> None:
        self.wave_size = wave_size
        self.functions = {function.name: function for function in functions}
        self.externals = externals or {}
        #: What is at each address: bytes, a function's name, or None if nothing is, or no longer.
        self._blocks: list[Array | str | None] = [None]

    def call(self, name: str, *arguments: Array | float) -> Any:
        """Runs a function, or one task of a kernel. An array is passed as a pointer to it.

        A task of a device kernel runs on every thread of its workgroup, whichever is given.
        """
        function = self.functions[name]
        values = [
            _from_numbers(
                [self.address_of(each) if isinstance(each, np.ndarray) else each],
                parameter.type if isinstance(parameter, Var) else ir.I64,
            )
            for parameter, each in zip(function.parameters, arguments, strict=True)
        ]
        result = self._run(function, values)
        return None if result is None else result.item()

    def address_of(self, block: Array | str) -> int:
        """Makes an array, or the function with this name, reachable from the interpreted code."""
        if not isinstance(block, str):
            if not block.flags.c_contiguous:
                raise InternalError("the interpreter needs contiguous arrays")
            block = block.reshape(-1).view(np.uint8)
        else:
            names = [each if isinstance(each, str) else None for each in self._blocks]
            if block in names:
                return names.index(block) * _SPACING
        self._blocks.append(block)
        return (len(self._blocks) - 1) * _SPACING

    def release(self, address: int) -> None:
        self._blocks[address // _SPACING] = None

    def locate(self, address: int) -> tuple[Array | str | None, int]:
        """The block nearest to an address, and the offset from its start."""
        number = (address + _SPACING // 2) // _SPACING
        block = self._blocks[number] if 0 <= number < len(self._blocks) else None
        return block, address - number * _SPACING

    def invoke(self, name: str, arguments: list[Array]) -> Any:
        if name in self.functions:
            return self._run(self.functions[name], arguments)
        if name not in self.externals:
            raise _Fault(f"{name} is neither a function of the program nor one of the externals")
        return self.externals[name](*arguments)

    def _run(self, function: Function, arguments: list[Array]) -> Array | None:
        if function.workgroup is None:
            return _Frame(self, function).run(arguments)
        group, (task, _, *others) = Workgroup(function.workgroup), arguments
        group.run(lambda n: _Frame(self, function, group, n).run([task, np.array([n]), *others]))
        for address in group.shared.values():
            self.release(address)
        return None


def _dtype(type_: Type) -> DType:
    return DType.i64 if type_.scope else type_.dtype


def _from_numbers(numbers: Any, type_: Type) -> Array:
    dtype = _dtype(type_)
    if dtype.is_float:
        return meanings.cast(np.array(numbers, np.float64), dtype)
    return np.array([int(each) % (1 << 64) for each in numbers], np.uint64).astype(dtype.numpy)


class _Frame:
    """One call of one function."""

    def __init__(
        self,
        machine: Interpreter,
        function: Function,
        group: Workgroup | None = None,
        thread: int = 0,
    ) -> None:
        self._machine = machine
        self._group, self._thread = group or Workgroup(1), thread
        self._function = function
        self._symbols: dict[Symbol, int] = {}
        self._variables: dict[Var, Array] = {}
        self._statement: Stmt | None = None
        self._evaluated: dict[Expr, Array] = {}

    def run(self, arguments: list[Array]) -> Array | None:
        function = self._function
        try:
            for parameter, value in zip(function.parameters, arguments, strict=True):
                self._define(parameter, value)
            self._block(function.body)
        except _Returned as returned:
            return returned.value
        except _Fault as fault:
            source = self._statement.source if self._statement else ""
            place = function.name + whence(source)
            line = show_line(function, self._statement)
            raise InternalError(f"fault in {place}: {fault}", line) from None
        return None

    def _index(self, index: Index) -> int:
        return ix.evaluate(index, self._symbols)

    def _define(self, variable: Var | Symbol, value: Array) -> None:
        if isinstance(variable, Var):
            self._variables[variable] = value
            return
        self._symbols[variable] = number = int(value[0])
        for bound, side in ((variable.low, 1), (variable.high, -1)):
            limit = None if bound is None else ix.substitute(bound, self._symbols)
            if isinstance(limit, int) and (number - limit) * side < 0:
                raise _Fault(f"{variable.name} is {number}, which is beyond its bound of {limit}")

    def _block(self, block: Block) -> None:
        allocated: list[int] = []
        try:
            for statement in block:
                self._start(statement)
                self._run(statement, allocated)
        finally:
            for address in allocated:
                self._machine.release(address)

    def _start(self, statement: Stmt) -> None:
        self._statement = statement
        self._evaluated.clear()

    def _run(self, statement: Stmt, allocated: list[int]) -> None:
        machine, evaluate = self._machine, self._evaluate
        match statement:
            case ir.Let(variable, value) | ir.Assign(variable, value):
                self._define(variable, evaluate(value))
            case ir.Allocate(variable, count):
                # These bytes are a NaN in every float, so reading them unwritten shows.
                memory = np.full(count * variable.type.dtype.size, 0xFF, np.uint8)
                if variable.type.scope == "shared" and self._function.workgroup:
                    address = self._group.shared.get(statement) or machine.address_of(memory)
                    self._group.shared[statement] = address
                else:
                    allocated.append(address := machine.address_of(memory))
                self._define(variable, np.array([address]))
            case ir.Barrier():
                self._meet(statement, self._group.threads, None)
            case ir.Exchange(result, value, lane):
                sent = self._meet(statement, machine.wave_size, evaluate(value))
                if not 0 <= (other := self._index(lane)) < len(sent):
                    raise _Fault(f"a wave of {len(sent)} threads has no lane {other}")
                self._define(result, sent[other])
            case ir.MatrixMultiply(result, instruction, a, b, c):
                parts = self._meet(statement, machine.wave_size, list(map(evaluate, (a, b, c))))
                matrices = [np.stack(each) for each in zip(*parts, strict=True)]
                own = machine.invoke(instruction, matrices)[self._thread % machine.wave_size]
                self._define(result, own)
            case ir.Store(pointer, offset, value, mask):
                self._store(pointer, offset, evaluate(value), mask)
            case ir.Atomic(result, operation, pointer, offset, operands):
                values = [evaluate(operand) for operand in operands]
                old = self._load(result.type, pointer, offset, None)
                if operation == "add":
                    self._store(pointer, offset, old + values[0], None)
                elif operation == "max":
                    self._store(pointer, offset, np.maximum(old, values[0]), None)
                elif operation == "exchange" or (values and old[0] == values[0][0]):
                    self._store(pointer, offset, values[-1], None)
                self._define(result, old)
            case ir.For(symbol, start, stop, body):
                for number in range(self._index(start), self._index(stop)):
                    self._start(statement)
                    self._define(symbol, np.array([number]))
                    self._block(body)
            case ir.While(condition, body):
                while evaluate(condition)[0]:
                    self._block(body)
                    self._start(statement)
            case ir.If(condition, then, otherwise):
                self._block(then if evaluate(condition)[0] else otherwise)
            case ir.Call(returned, callee, arguments):
                name = callee if isinstance(callee, str) else self._callee(callee)
                outcome = machine.invoke(name, [evaluate(argument) for argument in arguments])
                if returned:
                    self._define(returned, np.array(outcome, _dtype(returned.type).numpy, ndmin=1))
            case ir.Launch(_, kernel, tasks, arguments):
                values = [evaluate(argument) for argument in arguments]
                for task in range(self._index(tasks)):
                    machine.invoke(kernel, [np.array([task]), np.array([0]), *values])
            case ir.Return(given):
                raise _Returned(None if given is None else evaluate(given))

    def _meet(self, statement: Stmt, size: int, value: Any) -> list[Any]:
        """Waits for the others of this thread's `size` neighbours, and gives each one's value."""
        first = self._thread // size * size
        members = range(first, min(first + size, self._group.threads))
        values = self._group.meet(statement, members, self._thread, value)
        if values is None:
            raise _Fault(f"thread {self._thread} waits here for threads that never come")
        return values

    def _callee(self, address: Expr) -> str:
        name, offset = self._machine.locate(int(self._evaluate(address)[0]))
        if not isinstance(name, str) or offset:
            raise _Fault("the address is not that of a function")
        return name

    def _evaluate(self, node: Expr) -> Array:
        if node not in self._evaluated:
            self._evaluated[node] = self._compute(node)
        return self._evaluated[node]

    def _compute(self, node: Expr) -> Array:
        evaluate, lanes, dtype = self._evaluate, node.type.lanes, _dtype(node.type)
        match node:
            case ir.Var():
                return self._variables[node]
            case ir.Const(type_, number):
                return _from_numbers([number] * lanes, type_)
            case ir.FromIndex(_, index, stride):
                return self._index(index) + np.arange(lanes) * self._index(stride)
            case ir.ActiveLanes(_, count):
                return np.arange(lanes) < self._index(count)
            case ir.Apply(_, operation, operands):
                return meanings.apply(operation, *map(evaluate, operands))
            case ir.Convert(_, value):
                return meanings.cast(evaluate(value), dtype)
            case ir.Reinterpret(_, value):
                return evaluate(value).view(dtype.numpy)
            case ir.Splat(_, value):
                return np.repeat(evaluate(value), lanes)
            case ir.Shuffle(_, first, second, chosen):
                return np.take(np.concatenate([evaluate(first), evaluate(second)]), chosen)
            case ir.ReduceLanes(_, operation, value):
                vector = evaluate(value)
                if dtype.is_float:
                    vector = vector.astype(np.float64)
                combine = functools.partial(meanings.apply, operation)
                return meanings.cast(functools.reduce(combine, vector[:, None]), dtype)
            case ir.Address(type_, pointer, offset):
                return np.asarray(evaluate(pointer) + self._index(offset) * type_.dtype.size)
            case ir.FunctionAddress(_, name):
                return np.array([self._machine.address_of(name)])
            case ir.Load(type_, pointer, offset, mask):
                return self._load(type_, pointer, offset, mask)
            case ir.Intrinsic(_, name, operands):
                result = self._machine.invoke(name, [evaluate(operand) for operand in operands])
                return np.array(result, dtype.numpy, ndmin=1)
        raise TypeError(f"{type(node).__name__} is not an expression")

    def _load(self, type_: Type, pointer: Expr, offset: Index | Expr, mask: Expr | None) -> Array:
        memory, places, active = self._access(pointer, offset, type_.lanes, mask)
        result = np.zeros(type_.lanes, type_.dtype.numpy)
        result[active] = memory[places].reshape(-1).view(result.dtype)
        return result

    def _store(self, pointer: Expr, offset: Index | Expr, value: Array, mask: Expr | None) -> None:
        memory, places, active = self._access(pointer, offset, len(value), mask)
        if active.any() and not memory.flags.writeable:
            raise _Fault("the memory is read-only")
        for place, lane in zip(places, value[active][:, None], strict=True):
            memory[place] = lane.view(np.uint8)

    def _access(
        self, pointer: Expr, offset: Index | Expr, lanes: int, mask: Expr | None
    ) -> tuple[Array, Array, Array]:
        """A block of bytes, the places in it of each active lane's bytes, and the active lanes."""
        size = pointer.type.dtype.size
        active = np.broadcast_to(True if mask is None else self._evaluate(mask), lanes)
        if isinstance(offset, Expr):
            offsets = self._evaluate(offset)[active]
        else:
            offsets = self._index(offset) + np.flatnonzero(active)
        memory, start = self._machine.locate(int(self._evaluate(pointer)[0]))
        if not isinstance(memory, np.ndarray):
            if active.any():
                raise _Fault("the pointer does not point to live memory")
            memory = np.empty(0, np.uint8)
        for element in offsets.tolist():
            if not 0 <= start + element * size <= len(memory) - size:
                position = start // size + element
                raise _Fault(f"element {position} is outside a block of {len(memory) // size}")
        return memory, (start + offsets * size)[:, None] + np.arange(size), active
