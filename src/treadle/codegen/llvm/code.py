"""The instructions of one function as it is being emitted."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter

from treadle.codegen.llvm.syntax import Value, global_name, mangled
from treadle.targets.target import MathMode, Target

_depth = attrgetter("depth")


@dataclass
class Scope:
    """The code of one block of loop IR. It joins its parent's code only when it is complete."""

    #: The basic block that `lines` ends in.
    label: str
    is_loop: bool = False
    lines: list[str] = field(default_factory=list)
    #: The entries of `Code.known` that end with this scope.
    keys: list[Hashable] = field(default_factory=list)


class Code:
    def __init__(
        self, target: Target, math: MathMode, hides_addresses: bool = False, seals: bool = False
    ) -> None:
        self.target = target
        self.math = math
        #: See `indices.hidden`.
        self.hides_addresses = hides_addresses
        #: See `indices.sealed`.
        self.seals = seals
        #: The names of the values that `pure` made.
        self.computed: set[str] = set()
        #: What is another value moved by a constant: that value, and the step that moves it.
        self.displaced: dict[str, tuple[Value, Callable[[Value], Value]]] = {}
        self.scopes = [Scope("entry")]
        #: Every value that is available here, by what it computes.
        self.known: dict[Hashable, Value] = {}
        self.allocas: list[str] = []
        self.declarations: dict[str, str] = {}
        self._serials = itertools.count()

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    @property
    def label(self) -> str:
        return self.scopes[-1].label

    def fresh(self, llvm_type: str) -> Value:
        """A name for a value that the caller will define in the current scope."""
        return Value(llvm_type, f"%v{next(self._serials)}", self.depth)

    def fresh_label(self, stem: str) -> str:
        return f"{stem}{next(self._serials)}"

    def remember(self, key: Hashable, value: Value) -> Value:
        self.known[key] = value
        self.scopes[-1].keys.append(key)
        return value

    def pure(self, llvm_type: str, instruction: str, *operands: Value) -> Value:
        """An instruction that touches no memory and cannot trap, and so may run early."""
        value = self.known.get(instruction)
        if value is None:
            depth = self.home(max(map(_depth, operands)) if operands else 0)
            name, scope = f"%v{next(self._serials)}", self.scopes[depth]
            value = self.known[instruction] = Value(llvm_type, name, depth)
            scope.keys.append(instruction)
            scope.lines.append(f"  {name} = {instruction}")
            self.computed.add(name)
        return value

    def home(self, depth: int) -> int:
        """Where to put what depends on scope `depth`: before the first loop that is inside it."""
        while depth < len(self.scopes) - 1 and not self.scopes[depth + 1].is_loop:
            depth += 1
        return depth

    def here(self, llvm_type: str, instruction: str) -> Value:
        """An instruction that must stay in its place."""
        value = self.fresh(llvm_type)
        self.do(instruction if llvm_type == "void" else f"{value.text} = {instruction}")
        return value

    def do(self, instruction: str) -> None:
        self.scopes[-1].lines.append(f"  {instruction}")

    def start_block(self, label: str) -> None:
        self.scopes[-1].lines.append(f"{label}:")
        self.scopes[-1].label = label

    @contextmanager
    def nested(self, label: str, *, is_loop: bool = False) -> Iterator[Scope]:
        """Collects the code that follows `label`. The caller branches to it and calls `attach`."""
        scope = Scope(label, is_loop, [f"{label}:"])
        self.scopes.append(scope)
        yield scope
        self.scopes.pop()
        for key in scope.keys:
            del self.known[key]

    def attach(self, scope: Scope) -> None:
        self.scopes[-1].lines += scope.lines

    def phi(self, *incoming: tuple[Value, str]) -> Value:
        return self.here(incoming[0][0].type, phi_of(*incoming))

    def alloca(self, size: int) -> Value:
        """Bytes of the static stack frame."""
        pointer = self.fresh("ptr")._replace(depth=0)
        self.allocas.append(f"  {pointer.text} = alloca [{size} x i8], align 64")
        return pointer

    def declare(self, name: str, returns: str, *arguments: Value) -> str:
        if name not in self.declarations:
            types = ", ".join(argument.type for argument in arguments)
            self.declarations[name] = f"declare {returns} {global_name(name)}({types})"
        return global_name(name)

    def binary(self, opcode: str, left: Value, right: Value) -> Value:
        return self.pure(left.type, f"{opcode} {left}, {right.text}", left, right)

    def compare(self, predicate: str, left: Value, right: Value) -> Value:
        lanes, by, _ = left.type.rpartition(" x ")
        result = f"{lanes} x i1>" if by else "i1"
        return self.pure(result, f"{predicate} {left}, {right.text}", left, right)

    def select(self, condition: Value, then: Value, otherwise: Value) -> Value:
        instruction = f"select {condition}, {then}, {otherwise}"
        return self.pure(then.type, instruction, condition, then, otherwise)

    def cast(self, opcode: str, value: Value, llvm_type: str) -> Value:
        if value.type == llvm_type:
            return value
        return self.pure(llvm_type, f"{opcode} {value} to {llvm_type}", value)

    def intrinsic(self, name: str, returns: str, *operands: Value) -> Value:
        callee = self.declare(name, returns, *operands)
        instruction = f"call {returns} {callee}({', '.join(map(str, operands))})"
        if any(operand.type.startswith("ptr") for operand in operands):
            return self.here(returns, instruction)
        return self.pure(returns, instruction, *operands)

    def overloaded(self, name: str, *operands: Value) -> Value:
        """One of LLVM's own functions, whose result has the type of its first operand."""
        returns = operands[0].type
        return self.intrinsic(f"llvm.{name}.{mangled(returns)}", returns, *operands)


def phi_of(*incoming: tuple[Value, str]) -> str:
    edges = ", ".join(f"[{value.text}, %{label}]" for value, label in incoming)
    return f"phi {incoming[0][0].type} {edges}"
