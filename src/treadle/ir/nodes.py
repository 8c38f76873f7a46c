"""The loop IR: typed expression trees inside structured statements.

There are two kinds of variable. A `Symbol` is a 64-bit index: loops, sizes and offsets are
polynomials over symbols, which lets passes reason about them. A `Var` holds anything else.
Either is visible from its definition to the end of the block that holds the definition.
Every operand of an expression is evaluated, so a load that may be out of bounds needs a mask.
"""

from __future__ import annotations

from dataclasses import field
from typing import Literal, TypeAlias

from treadle.frozen import frozen
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol

Scope: TypeAlias = Literal["global", "shared", "private"]
Block: TypeAlias = "tuple[Stmt, ...]"


@frozen(slots=True)
class Type:
    """A scalar or a vector of any length. With a scope, a pointer to scalars of that dtype."""

    dtype: DType
    lanes: int = 1
    scope: Scope | None = None

    def __str__(self) -> str:
        if self.scope:
            return f"{self.scope}_{self.dtype}"
        return f"{self.dtype}x{self.lanes}" if self.lanes > 1 else str(self.dtype)


BOOL = Type(DType.bool_)
I64 = Type(DType.i64)


def pointer_to(dtype: DType, scope: Scope = "global") -> Type:
    return Type(dtype, 1, scope)


@frozen(eq=False, slots=True)
class Expr:
    type: Type


@frozen(eq=False, slots=True)
class Const(Expr):
    """The same value in every lane. A float is rounded to the dtype."""

    value: int | float


@frozen(eq=False, slots=True)
class Var(Expr):
    """A variable. Only a mutable one may be assigned: that is how a loop carries a value."""

    name: str
    mutable: bool = False


@frozen(eq=False, slots=True)
class FromIndex(Expr):
    """An index as an i64. Lane `i` of a vector is `index + i * stride`."""

    index: Index
    stride: Index = 0


@frozen(eq=False, slots=True)
class ActiveLanes(Expr):
    """The mask of a tail: true in the first `count` lanes. `count` may be any number."""

    count: Index


@frozen(eq=False, slots=True)
class Apply(Expr):
    """An operation of `ir.operations`, lane by lane. The condition of `select` may be a scalar."""

    operation: str
    operands: tuple[Expr, ...]


@frozen(eq=False, slots=True)
class Convert(Expr):
    """The value in another dtype, as `meanings.cast` defines it."""

    value: Expr


@frozen(eq=False, slots=True)
class Reinterpret(Expr):
    """The same bits as another type. A pointer has the size of an i64."""

    value: Expr


@frozen(eq=False, slots=True)
class Splat(Expr):
    """A scalar in every lane."""

    value: Expr


@frozen(eq=False, slots=True)
class Shuffle(Expr):
    """The chosen lanes of two vectors laid end to end. One chosen lane gives a scalar."""

    first: Expr
    second: Expr
    lanes: tuple[int, ...]


@frozen(eq=False, slots=True)
class ReduceLanes(Expr):
    """A vector's lanes combined by `add`, `mul`, `min` or `max`, in any order."""

    operation: str
    value: Expr


@frozen(eq=False, slots=True)
class Address(Expr):
    """A pointer moved by a number of elements. It keeps its scope."""

    pointer: Expr
    offset: Index


@frozen(eq=False, slots=True)
class FunctionAddress(Expr):
    """The address of a function, or of data that is linked with it, as an i64."""

    name: str


@frozen(eq=False, slots=True)
class Load(Expr):
    """Consecutive elements from `offset` on, or with a vector of i64 offsets, a gather.

    A lane whose mask is false touches no memory and gives 0. A scalar mask rules all lanes.
    Memory need only be aligned for one element.
    """

    pointer: Expr
    offset: Index | Expr
    mask: Expr | None = None


@frozen(eq=False, slots=True)
class Intrinsic(Expr):
    """A call of an LLVM intrinsic that has no side effect."""

    name: str
    operands: tuple[Expr, ...]


@frozen(eq=False, slots=True)
class Stmt:
    #: The model node or source line that the statement came from.
    source: str = field(default="", kw_only=True)


@frozen(eq=False, slots=True)
class Let(Stmt):
    """Defines a variable. A symbol takes an i64 scalar, which must lie within its bounds."""

    variable: Var | Symbol
    value: Expr


@frozen(eq=False, slots=True)
class Assign(Stmt):
    variable: Var
    value: Expr


@frozen(eq=False, slots=True)
class Allocate(Stmt):
    """Defines a private or shared pointer to `count` uninitialised elements, 64-byte aligned."""

    variable: Var
    count: int


@frozen(eq=False, slots=True)
class Store(Stmt):
    """The counterpart of `Load`. Where a scatter's offsets repeat, the last lane wins."""

    pointer: Expr
    offset: Index | Expr
    value: Expr
    mask: Expr | None = None


@frozen(eq=False, slots=True)
class Prefetch(Stmt):
    """Asks for an element to be brought into a cache level, from 1 to 3. It never faults."""

    pointer: Expr
    offset: Index
    level: int


@frozen(eq=False, slots=True)
class Atomic(Stmt):
    """A sequentially consistent access to one element. `result` gets the value before it.

    `load` takes no operand, `compare_exchange` the expected and the new value, the others one.
    `max` orders no other access, which makes it far quicker on a GPU.
    """

    result: Var
    operation: Literal["load", "exchange", "add", "max", "compare_exchange"]
    pointer: Expr
    offset: Index
    operands: tuple[Expr, ...]


@frozen(eq=False, slots=True)
class Barrier(Stmt):
    """Waits for every thread of the workgroup, each of which then sees what the others stored."""


@frozen(eq=False, slots=True)
class Exchange(Stmt):
    """`result` gets the scalar `value` of another lane of this wave. Every lane must take part."""

    result: Var
    value: Expr
    lane: Index


@frozen(eq=False, slots=True)
class MatrixMultiply(Stmt):
    """`result = a @ b + c` by one of the target's matrix instructions, for a whole wave.

    Each operand is this lane's part of its matrix, in the instruction's own layout.
    """

    result: Var
    instruction: str
    a: Expr
    b: Expr
    c: Expr


@frozen(eq=False, slots=True)
class For(Stmt):
    """Runs the body for `variable` in `range(start, stop)`."""

    variable: Symbol
    start: Index
    stop: Index
    body: Block


@frozen(eq=False, slots=True)
class While(Stmt):
    condition: Expr
    body: Block


@frozen(eq=False, slots=True)
class If(Stmt):
    condition: Expr
    then: Block
    otherwise: Block = ()
    #: A hint that `then` is to be kept out of the way of the code around it.
    is_rare: bool = field(default=False, kw_only=True)


@frozen(eq=False, slots=True)
class Call(Stmt):
    """Calls, as C does, a function by its name or at an i64 address.

    A name is a function of the program, an LLVM intrinsic, or a function of the C library.
    """

    result: Var | None
    callee: str | Expr
    arguments: tuple[Expr, ...]


@frozen(eq=False, slots=True)
class Launch(Stmt):
    """Runs a kernel once for each task in `range(tasks)`, on the context's threads, and waits.

    `arguments` are the kernel's parameters after the first two. `site` numbers the launch for
    the profiler. For a device kernel, on the Vector Engine, and in a debug build until it is
    instrumented, `extents` has for each pointer among the arguments the bytes from it on that the
    kernel may touch.
    """

    context: Expr
    kernel: str
    tasks: Index
    arguments: tuple[Expr, ...]
    site: int
    extents: tuple[Index, ...] = ()


@frozen(eq=False, slots=True)
class Return(Stmt):
    value: Expr | None = None


@frozen(eq=False, slots=True, weakref_slot=True)
class Function:
    """A function with C's calling convention, or a kernel, which only `Launch` can run.

    A kernel's first two parameters are symbols: its task, and the number of the thread that runs
    it. The others are pointers and symbols. A kernel with a `workgroup` runs on a device: each
    task is a workgroup of that many threads, and thread `t` is lane `t % wave_size` of its wave.
    """

    name: str
    parameters: tuple[Var | Symbol, ...]
    body: Block
    returns: Type | None = None
    is_kernel: bool = False
    workgroup: int | None = None
    #: A hint: its registers should leave room for this many workgroups on a compute unit.
    resident: int = 1
    #: A hint: where it is faster, this and what it calls may take subnormal numbers as zero.
    may_flush: bool = False
    #: A hint: it runs so seldom that a quick compile is worth more than quick code.
    is_cold: bool = False
