"""What a name in an ONNX graph stands for. The tensor graph has only tensors of its own dtypes."""

from __future__ import annotations

from typing import TypeAlias

from treadle.errors import ModelError
from treadle.frontends.onnx.codes import Codes
from treadle.frontends.onnx.standard import TensorProto
from treadle.frozen import frozen
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape


@frozen
class Tensors:
    """A sequence whose length is known while importing."""

    items: tuple[Value, ...]


@frozen
class Stack:
    """A sequence of any length, whose tensors have one shape."""

    #: [length, *sizes]
    data: Value

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def length(self) -> Index:
        return self.data.shape[0]

    @property
    def sizes(self) -> Shape:
        return self.data.shape[1:]


@frozen
class Ragged:
    """A sequence of any length, whose tensors have one rank."""

    #: A vector with those of each tensor in turn, and no gaps.
    elements: Value
    #: i64 [length, 1 + rank]: where each tensor starts, and its shape.
    table: Value
    #: None for an axis in which they may differ.
    sizes: tuple[Index | None, ...]

    @property
    def dtype(self) -> DType:
        return self.elements.dtype

    @property
    def length(self) -> Index:
        return self.table.shape[0]


OpenSequence: TypeAlias = Stack | Ragged


@frozen
class Tail:
    """What a step of a loop has added to a sequence, of which it knows nothing else."""

    origin: object
    items: tuple[Value, ...] = ()


class TailRead(Exception):
    """The loop does more with that sequence than add to it, and so must carry it as state."""

    def __init__(self, origin: object) -> None:
        self.origin = origin


@frozen
class Nothing:
    """An optional that is empty. One that is not is simply its element."""


@frozen
class Maybe:
    """An optional that may be empty in some runs. Its element then means nothing."""

    is_present: Value
    element: Value | Tensors | OpenSequence
    #: Set if the model takes it for a plain tensor: why a run may find none.
    absence: str | None = None


@frozen
class Small:
    """A tensor of a type of up to 8 bits that is no dtype."""

    #: u8, with an element in the lowest bits of each.
    bits: Value
    #: Of `TensorProto`.
    type: int


@frozen
class Strings:
    """A tensor of strings."""

    #: i64, which are equal where the strings are.
    codes: Value


@frozen
class Map:
    """Two vectors. Integer keys ascend."""

    keys: Value | Strings
    values: Value | Strings


@frozen
class Maps:
    """A sequence of maps that have the same constant keys."""

    keys: Value | Strings
    #: f32 [length, keys]
    rows: Value


@frozen
class Lone:
    """A tensor of one element, whose rank differs from run to run."""

    scalar: Value
    #: The most that it can be.
    rank: int
    #: Of the branch that decides it. None if it changes as a loop goes on.
    condition: Value | None

    def like(self, x: Value) -> Lone:
        if any(size != 1 for size in x.shape):
            raise self.refusal("the result")
        return Lone(ops.reshape(x, ()), self.rank, self.condition)

    def refusal(self, what: str) -> ModelError:
        if self.condition is None:
            return ModelError(f"{what} has a rank that changes from step to step of a loop")
        cause = f"{what} has another rank in each of two branches"
        return ops.NotConstantError(f"{cause}, so the condition must be constant", self.condition)


Item: TypeAlias = (
    Value
    | Tensors
    | OpenSequence
    | Tail
    | Nothing
    | Maybe
    | Lone
    | Codes
    | Small
    | Strings
    | Map
    | Maps
)


def presence(item: Item | None) -> Value:
    if isinstance(item, Maybe):
        return item.is_present
    return ops.scalar(not isinstance(item, Nothing | None), DType.bool_)


def element_of(item: Item) -> Item:
    """What an optional holds, made sure to be there."""
    if isinstance(item, Tail):
        raise TailRead(item.origin)
    if isinstance(item, Nothing):
        raise ModelError("the optional is empty")
    if not isinstance(item, Maybe):
        return item
    count = ops.read_size(ops.cast(item.is_present, DType.i64), "present", 0, 1)
    ops.require(count, "eq", 1, item.absence or "the optional is empty")
    return item.element


def as_tensor(item: Item, what: str) -> Value:
    if isinstance(item, Lone):
        raise item.refusal(what)
    if isinstance(item, Codes | Small):
        kind = (
            f"{item.bits}-bit" if isinstance(item, Codes) else TensorProto.DataType.Name(item.type)
        )
        raise ModelError(
            f"{what} has {kind} elements, which only casts, linear quantization and "
            "operators that move elements can read"
        )
    if isinstance(item, Strings | Map | Maps):
        kind = "strings" if isinstance(item, Strings) else "maps"
        raise ModelError(f"{what} has {kind}, where a tensor of numbers is needed")
    element = element_of(item) if isinstance(item, Maybe | Tail) else item
    if not isinstance(element, Value):
        raise ModelError(f"{what} is a sequence or an optional, where a tensor is needed")
    return element
