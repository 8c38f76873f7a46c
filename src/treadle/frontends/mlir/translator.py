"""Runs through a function's operations, and builds loop IR for each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.mlir import checks, scalars
from treadle.frontends.mlir.memrefs import Access, Memref, Root
from treadle.frontends.mlir.ranges import HIGHEST, LOWEST, modular
from treadle.frontends.mlir.syntax import Block, Operation, Value, VectorType
from treadle.frontends.mlir.unit import CONTEXT, Unit
from treadle.frozen import frozen
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.abi import Context
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Expr, Scope, Var


@frozen(eq=False)
class Vector:
    """Each element is a scalar of its own. LLVM makes vectors of them where that pays."""

    #: An array of `Expr`, or for a vector of `index`, of `Index`.
    elements: Any

    @staticmethod
    def of(items: Iterable[Any], shape: Sequence[int]) -> Vector:
        return Vector(np.fromiter(items, object, math.prod(shape)).reshape(shape))


#: What an MLIR value stands for. An `index` is a polynomial, and so is a token, which is 0.
Item: TypeAlias = "Index | Expr | Memref | Vector"
#: Takes the translator, the operation and its operands. Gives a result, a list of them, or None.
Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


def element_of(value: Value) -> Value:
    assert isinstance(value.type, VectorType)
    return Value(value.type.element, value.name)


def translates(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@dataclass
class Kernel:
    """The kernel that is being translated. Sizes are in the order x, y, z."""

    grid: Shape
    block: Shape
    task: Symbol
    thread: Symbol
    #: The most threads that a workgroup has.
    capacity: int
    wave_size: int
    #: The scopes that have been seen to reach each merge of memrefs, by its chain of calls.
    scopes: dict[tuple[Value, tuple[Operation, ...]], set[Scope]]
    #: A merge has met a scope that it was not built for, so the translation must be repeated.
    is_stale: bool = False
    relies_on_capacity: bool = False
    #: Every allocation is static, and comes first.
    allocations: Builder = field(default_factory=Builder)
    private_bytes: int = 0
    shared_globals: dict[Operation, Memref] = field(default_factory=dict)

    @property
    def block_ids(self) -> Shape:
        return _coordinates(self.task, self.grid)

    @property
    def thread_ids(self) -> Shape:
        return _coordinates(self.thread, self.block)


def _coordinates(number: Index, sizes: Shape) -> Shape:
    """x moves fastest. Axes of 1 are left out, so that the outermost other needs no remainder."""
    axes = [axis for axis in (2, 1, 0) if sizes[axis] != 1]
    found = dict(zip(axes, ix.unravel(number, [sizes[axis] for axis in axes]), strict=True))
    return tuple(found.get(axis, 0) for axis in range(3))


class Translator:
    """Of one host function, with the kernels that it launches."""

    def __init__(self, unit: Unit, function: Operation) -> None:
        self.unit, self.function = unit, function
        #: The operation that is being translated.
        self.operation = function
        self.b, self.prologue = Builder(str(function.location)), Builder(str(function.location))
        #: In a function that is really called, an address in the frame of the outermost caller.
        self.stack_origin: Expr | None = None
        self.values: dict[Value, Item] = {}
        self.globals: dict[Operation, Memref] = {}
        self.kernel: Kernel | None = None
        #: The calls that are being inlined, outermost first.
        self.calls: list[Operation] = []
        self.linalg_indices: Shape = ()
        self.operations = self.stack_bytes = 0
        #: The allocas of the current block that are on the heap.
        self.borrowed: list[Expr] = []

    def finish(self) -> ir.Block:
        self.b.return_(abi.OK)
        return self.prologue.finish() + self.b.finish()

    def error(self, cause: str, remedy: str) -> ModelError:
        return self.operation.location.error(cause, remedy)

    def run(self, block: Block, arguments: Sequence[Item], frees: bool = True) -> list[Any]:
        """Translates all but the terminator, and gives that one's operands."""
        outer = self.operation, self.b.source, self.borrowed
        self.borrowed = []
        self.bind(block.arguments, arguments)
        for operation in block.operations[:-1]:
            self.operation, self.b.source = operation, str(operation.location)
            self.operations += 1
            if operation.name not in RULES:
                raise self.error(f"{operation.name} is inside a function", "Move it to the module.")
            results = self.apply(operation, self.operands(operation))
            # A rule leaves out its token: everything runs in order, so that has nothing to say.
            tokens = [0 for each in operation.results[len(results) :] if each.type == "token"]
            self.bind(operation.results, results + tokens)
        passed = self.operands(block.operations[-1])
        # What may be in use after the block is freed when the call ends.
        if frees and not any(isinstance(each, Memref) for each in passed):
            for pointer in self.borrowed:
                self.free(pointer)
        self.operation, self.b.source, self.borrowed = outer
        return passed

    def apply(self, op: Operation, operands: Sequence[Any]) -> list[Any]:
        """An operation's results. Arithmetic on vectors is that on each of their elements."""
        type_ = op.results[0].type if op.results else None
        if not (
            isinstance(type_, VectorType) and op.name.startswith(("arith.", "math.")) and operands
        ):
            results = RULES[op.name](self, op, *operands)
            return [] if results is None else results if isinstance(results, list) else [results]
        scalar = replace(op, results=list(map(element_of, op.results)))
        lanes = [
            self.apply(scalar, [x.elements[at] if isinstance(x, Vector) else x for x in operands])
            for at in np.ndindex(type_.shape)
        ]
        return [Vector.of(each, type_.shape) for each in zip(*lanes, strict=True)]

    def operands(self, operation: Operation) -> list[Any]:
        return [self.values[each] for each in operation.operands]

    def bind(self, values: Sequence[Value], items: Sequence[Item]) -> None:
        for value, item in zip(values, items, strict=True):
            self.values[value] = self.held(value, item)

    def held(self, value: Value, item: Item) -> Item:
        """In the form that the value's type has, and computed once."""
        if isinstance(item, Vector):
            lanes = (self.held(element_of(value), each) for each in item.elements.flat)
            return Vector.of(lanes, item.elements.shape)
        if isinstance(value.type, DType):
            assert not isinstance(item, Memref)
            return self.b.let(scalars.wrapped(ex.as_expr(item), value.type), value.name)
        return self.index(item, value.name) if isinstance(item, Expr) else item

    def index(self, value: Index | Expr, name: str = "index") -> Index:
        """An integer of any width as an index."""
        match value:
            case ir.Const(ir.Type(dtype), number) if dtype.is_signed:
                return int(number)
            case ir.FromIndex(_, index):
                return index
            case Expr(ir.Type(dtype)):
                bounds = (int(dtype.lowest), int(dtype.highest)) if dtype.size < 8 else (None, None)
                return self.b.symbol(ex.convert(value, DType.i64), name, *bounds)
        return value

    def named(self, value: Expr, low: Index | None = None, high: Index | None = None) -> Symbol:
        """For what is computed from indices alone."""
        self.unit.movable.add(symbol := self.b.symbol(value, "index", low, high))
        return symbol

    def exact(self, index: Index) -> Index:
        """The value that it has in 64 bits, as an index that fits, of which proofs hold."""
        index, ranges = modular(index), self.unit.ranges
        if ranges.fits(index):
            return index
        # What can wrap only at the top is then less than it was, and at the bottom, more.
        if ranges.low(index) >= LOWEST:
            return self.named(ex.as_expr(index), None, index)
        bounds = (index, HIGHEST) if ranges.high(index) <= HIGHEST else ()
        return self.named(ex.as_expr(index), *bounds)

    def note_sizes(self, memref: Memref) -> Memref:
        """For one that has been put together from numbers."""
        for size in (memref.capacity, *memref.shape):
            self.unit.ranges.note(size, 0, HIGHEST)
        return memref

    def require_below(self, index: Index, size: Index, *message: str | Index) -> None:
        if self.unit.checks_bounds:
            self.require(checks.is_below(index, size), *message, rooms=[index, size - 1 - index])

    def require_inside(self, memref: Memref, indices: Sequence[Index]) -> None:
        for axis, (index, size) in enumerate(zip(indices, memref.shape, strict=True)):
            message = f"index {axis} is ", index, ", and that axis has size ", size
            self.require_below(index, size, *message, ". Keep it from 0 to below the size.")
        if not indices:  # It may be a base buffer, which need not have an element.
            cause = "the element is outside its memory of ", memref.capacity, " elements"
            self.require_below(memref.position(()), memref.capacity, *cause, ". Use a view.")

    def load(self, memref: Memref, indices: Sequence[Index]) -> Expr:
        self.require_inside(memref, indices)
        result = None
        for pointer, condition in memref.places:
            load = ex.load(pointer, memref.position(indices), mask=condition)
            self.unit.accesses[load] = Access(memref, tuple(indices), self.operation.location)
            element = self.b.let(load, "element")
            result = element if result is None else ex.select(condition, element, result)
        assert result is not None
        return result

    def store(self, memref: Memref, indices: Sequence[Index], value: Index | Expr) -> None:
        self.write_to(memref)
        self.require_inside(memref, indices)
        for pointer, condition in memref.places:
            place = pointer, memref.position(indices)
            store = ir.Store(*place, ex.as_expr(value), condition, source=self.b.source)
            self.unit.accesses[store] = Access(memref, tuple(indices), self.operation.location)
            self.b.add(store)

    def write_to(self, memref: Memref) -> None:
        if memref.root.is_constant:
            raise self.error("it writes to a constant global", "Take `constant` off the global.")
        self.unit.written.add(memref.root)

    @contextmanager
    def loops(self, counts: Sequence[Index], is_parallel: bool = False) -> Iterator[Shape]:
        """A nest of loops from 0. Unless they are declared parallel, a test will decide."""
        if not counts:
            yield ()
            return
        with self.b.loop("i", counts[0]) as first, self.loops(counts[1:], is_parallel) as rest:
            if is_parallel and isinstance(first, Symbol):
                self.unit.parallel.add(first)
            yield first, *rest

    def pointer(self, value: Expr, elements: Index, name: str) -> Var:
        pointer = Var(value.type, name)
        self.b.add(ir.Let(pointer, value, source=self.b.source))
        self.unit.extents[pointer] = modular(elements * value.type.dtype.size)
        return pointer

    def allocate(self, dtype: DType, elements: Index, name: str) -> Var:
        """On the heap of the target, which for a GPU is the device's."""
        allocate = ex.load(CONTEXT, Context.ALLOCATE)
        address = self.b.call_for(ir.I64, allocate, CONTEXT, modular(elements * dtype.size))
        with self.b.if_(ex.apply("eq", address, 0)):
            self.b.return_(abi.OUT_OF_MEMORY)
        return self.pointer(ex.reinterpret(address, ir.pointer_to(dtype)), elements, name)

    def free(self, pointer: Expr) -> None:
        self.b.call(ex.load(CONTEXT, Context.FREE), CONTEXT, pointer)

    def require(
        self, condition: Expr | None, *message: str | Index, rooms: Sequence[Index] | None = None
    ) -> None:
        """Ends the call with an error unless the condition holds, as it does if no room is < 0."""
        if self.unit.checks_bounds or not self.kernel:
            checks.require(self.unit, self.b, condition, message, rooms)

    def require_equal(self, found: Index, wanted: Index, what: str) -> None:
        message = f"{what} is ", found, ", but must be ", wanted, ". Make the shapes agree."
        is_equal = ex.apply("eq", modular(found), modular(wanted))
        self.require(is_equal, *message, rooms=[found - wanted, wanted - found])

    def refuse_escapes(self, items: Iterable[Item], since: int, exit_: Operation) -> None:
        """`exit_` ends the life of the allocas that were made after the time `since`."""
        roots: list[Root] = [each.root for each in items if isinstance(each, Memref)]
        for leaf in sorted((x for root in roots for x in root.leaves()), key=lambda x: x.made_at):
            if leaf.alloca and leaf.made_at > since:
                raise exit_.location.error(
                    f"a private pointer escapes: the memory of line {leaf.alloca.location.line} "
                    f"ends at this {exit_.name}",
                    "Allocate it further out, and pass it in.",
                )

    def in_kernel(self) -> Kernel:
        if not self.kernel:
            cause = f"{self.operation.name} is in host code"
            raise self.error(cause, "Put it in a gpu.launch or a gpu.func.")
        return self.kernel

    def on_host(self) -> None:
        if self.kernel:
            cause = f"{self.operation.name} is not supported in device code"
            raise self.error(cause, "Move it to the host's function.")
