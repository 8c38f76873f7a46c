"""What the functions of one file share: their kernels, checks and globals."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from treadle.frontends.mlir.memrefs import Access, Root
from treadle.frontends.mlir.ranges import Ranges
from treadle.frontends.mlir.syntax import Operation
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Function, Stmt, Var
from treadle.ir.program import LaunchSite, Weight
from treadle.ir.text import show
from treadle.targets.target import MathMode, Target

#: Every function of the host has these two parameters. The weights are the file's globals.
CONTEXT = Var(ir.pointer_to(DType.i64), "context")
WEIGHTS = Var(ir.pointer_to(DType.u8), "weights")


class Check(NamedTuple):
    #: With a number between each two pieces.
    message: tuple[str, ...]
    #: It is sure to pass where none of these is negative. None if there are no such indices.
    rooms: tuple[Index, ...] | None


@dataclass
class Unit:
    target: Target
    math: MathMode
    checks_bounds: bool
    ranges: Ranges = field(default_factory=Ranges)
    #: The file's own functions. The first parameter of each is the context.
    hosts: list[Function] = field(default_factory=list)
    #: By their text, so that equal ones compile once.
    kernels: dict[str, Function] = field(default_factory=dict)
    #: What the tuned kernels call, by name.
    helpers: dict[str, Function] = field(default_factory=dict)
    sites: list[LaunchSite] = field(default_factory=list)
    #: All checks, of which many will be proved to pass.
    pending: list[Check] = field(default_factory=list)
    #: The number of each message, of the checks that remain.
    checks: dict[tuple[str, ...], int] = field(default_factory=dict)
    weights: list[Weight] = field(default_factory=list)
    weight_bytes: int = 0
    #: The offset of each `memref.global` among the weights.
    globals: dict[Operation, tuple[int, Root]] = field(default_factory=dict)
    #: The symbol of each function that is called and not inlined.
    callees: dict[Operation, str] = field(default_factory=dict)
    #: The `gpu.func`s that some function launches.
    launched: set[Operation] = field(default_factory=set)
    written: set[Root] = field(default_factory=set)
    accesses: dict[Expr | Stmt, Access] = field(default_factory=dict)
    #: The bytes behind each of the host's pointers.
    extents: dict[Var, Index] = field(default_factory=dict)
    #: The host's pointers are all global. For those that point to its stack, the allocation.
    on_stack: dict[Var, Expr] = field(default_factory=dict)
    #: The variables of the loops that the source declares to be parallel.
    parallel: set[Symbol] = field(default_factory=set)
    #: By a loop's variable, indices that are not negative in its body.
    loop_facts: dict[Symbol, tuple[Index, ...]] = field(default_factory=dict)
    #: The symbols that are computed from indices alone, and so may be computed earlier.
    movable: set[Symbol] = field(default_factory=set)
    #: The loops that run only once a test has shown that they are about to fail.
    doomed: set[Stmt] = field(default_factory=set)
    #: The pointers that `memref.alloc` and `gpu.alloc` give.
    heap: set[Var] = field(default_factory=set)
    #: For a pointer that a real call gives, the pointers that the call takes.
    returned: dict[Var, list[Var]] = field(default_factory=dict)
    _symbols: int = 0

    def symbol(self, name: str) -> str:
        """A name that every target's tools take, and that no other function has."""
        self._symbols += 1
        plain = re.sub(r"[^A-Za-z0-9]+", "_", name)[:64].strip("_")
        return f"{plain if plain[:1].isalpha() else 'f' + plain}_mlir{self._symbols}"

    def add_kernel(self, kernel: Function) -> str:
        """Gives its symbol, which is that of an earlier kernel if the two are equal."""
        text = show([kernel])
        if text not in self.kernels:
            self.kernels[text] = replace(kernel, name=self.symbol(kernel.name))
        return self.kernels[text].name

    def allocate_on_stack(self, b: Builder, dtype: DType, count: int, name: str) -> Var:
        private, pointer = b.allocate(dtype, [count], name).pointer, Var(ir.pointer_to(dtype), name)
        b.add(ir.Let(pointer, ex.reinterpret(private, pointer.type), source=b.source))
        self.on_stack[pointer], self.extents[pointer] = private, count * dtype.size
        return pointer

    def is_stack_pointer(self, statement: Stmt) -> bool:
        return isinstance(statement, ir.Let) and statement.variable in self.on_stack

    def chooses_pointer(self, statement: Stmt) -> bool:
        """Whether it defines a pointer that only the running program knows."""
        is_pointer = isinstance(statement, ir.Let) and statement.value.type.scope is not None
        return is_pointer and not self.is_stack_pointer(statement)
