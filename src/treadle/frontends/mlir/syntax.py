"""A parsed file as plain data, so that only the parser knows MLIR's library."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from treadle.frontends.mlir.location import Location
from treadle.frozen import frozen
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Scope

FUNCTIONS = "func.func", "gpu.func", "llvm.func"
CALLS = "func.call", "llvm.call"
MODULES = "builtin.module", "gpu.module"
#: Marks the allocations that hold tensors, and the function that is a model.
TEMPORARY, MODEL = "treadle.temporary", "treadle.model"


@frozen
class MemrefType:
    """None stands for a number that is known only at run time."""

    dtype: DType
    shape: tuple[int | None, ...]
    #: None for the row-major layout.
    strides: tuple[int | None, ...] | None
    offset: int | None
    #: The memory space, if the type names one.
    space: Scope | None


@frozen
class TensorType:
    dtype: DType
    #: None stands for a size that is known only at run time.
    shape: tuple[int | None, ...]


@frozen
class VectorType:
    element: DType | Literal["index"]
    shape: tuple[int, ...]


#: Stands, in a list of constants, for the next operand.
DYNAMIC = -(1 << 63)

Type: TypeAlias = (
    DType | MemrefType | TensorType | VectorType | Literal["index", "token", "unranked"]
)


@frozen(eq=False)
class Value:
    type: Type
    name: str

    @property
    def dtype(self) -> DType:
        """Of a number, an index or a token."""
        return self.type if isinstance(self.type, DType) else DType.i64


@dataclass(eq=False)
class Block:
    arguments: list[Value]
    #: The last is the terminator, unless this is a module's block.
    operations: list[Operation] = field(default_factory=list)


Region: TypeAlias = list[Block]


@dataclass(eq=False)
class Operation:
    name: str
    location: Location
    parent: Operation | None
    results: list[Value]
    attributes: dict[str, Any]
    operands: list[Value] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    successors: list[Block] = field(default_factory=list)

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def body(self) -> Block:
        return self.regions[0][0]

    @property
    def model(self) -> Operation | None:
        """In a module, the function on tensors that is its entry."""
        return next((each for each in self.walk() if MODEL in each.attributes), None)

    def walk(self) -> Iterator[Operation]:
        """This operation, and all that are inside it."""
        yield self
        for region in self.regions:
            for block in region:
                for operation in block.operations:
                    yield from operation.walk()

    def lookup(self, attribute: str) -> Operation:
        """What a symbol reference names, in the nearest module."""
        found = self
        while found.name not in MODULES and found.parent:
            found = found.parent
        for name in self[attribute]:
            named = [x for x in found.body.operations if x.attributes.get("sym_name") == name]
            if not named:
                raise self.location.error(f"@{name} is not defined", "Define it in this file.")
            found = named[0]
        return found

    def segments(self, operands: Sequence[Any]) -> list[list[Any]]:
        """The operands, in the groups that the operation's definition has."""
        return split(operands, self["operandSegmentSizes"])


def mixed(constants: Sequence[int], operands: Sequence[Any]) -> tuple[Any, ...]:
    stream = iter(operands)
    return tuple(next(stream) if each == DYNAMIC else each for each in constants)


def kept_axes(op: Operation, wanted: Sequence[int | None]) -> list[int]:
    """Of a slice. An axis of size 1 may be dropped: which of several is, moves no element."""
    kept: list[int] = []
    for axis, size in enumerate(op["static_sizes"]):
        if size != 1 or tuple(wanted[len(kept) : len(kept) + 1]) == (1,):
            kept.append(axis)
    return kept


def split(items: Sequence[Any], counts: Sequence[int]) -> list[list[Any]]:
    stream = iter(items)
    return [[next(stream) for _ in range(count)] for count in counts]


#: A number, ("input", position), or the name of an operation and its two operands.
AffineExpr: TypeAlias = "int | tuple[str, int] | tuple[str, AffineExpr, AffineExpr]"


@frozen
class AffineMap:
    """Its inputs are its dimensions, and then its symbols."""

    inputs: int
    results: tuple[AffineExpr, ...]
    #: Of an integer set: whether each result must equal 0, or only be at least 0.
    equalities: tuple[bool, ...] = ()

    @property
    def positions(self) -> tuple[int | None, ...]:
        """For each result that is a bare input, which one it is."""
        return tuple(x[1] if isinstance(x, tuple) and len(x) == 2 else None for x in self.results)
