"""Sequences and optionals inside a graph. They are taken apart while importing."""

from treadle.errors import ModelError
from treadle.frontends.onnx.arguments import constant_int, element_type
from treadle.frontends.onnx.operators.slicing import split_by_attribute
from treadle.frontends.onnx.registry import Item, Nothing, Subgraph, Tensors, operator
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.operations import ANY

#: Each tensor of a sequence is a node of the graph.
_MAX_LENGTH = 1 << 16


def _items(sequence: Item) -> tuple[Value, ...]:
    if not isinstance(sequence, Tensors):
        raise ModelError("its first input must be a sequence")
    return sequence.items


def _tensor(item: Item) -> Value:
    if not isinstance(item, Value):
        raise ModelError("it was given a sequence or an optional in place of a tensor")
    return item


def _position(given: Item | None, length: int, last: int) -> int:
    """From the front. By default it is `last`, the highest that is valid."""
    position = constant_int(_tensor(given), "the position") if given else last
    if not -length <= position <= last:
        raise ModelError(f"position {position} is out of range for a sequence of {length} tensors")
    return position + length if position < 0 else position


@operator("SequenceEmpty", since=11)
def empty(*, dtype: int = 1) -> Tensors:
    element_type(dtype)
    return Tensors(())


@operator("SequenceConstruct", since=11)
def construct(*tensors: Value) -> Tensors:
    ops.common_dtype(tensors, ANY, "a sequence")
    return Tensors(tensors)


@operator("SequenceInsert", since=11, containers=True)
def insert(sequence: Item, tensor: Item, position: Item | None = None) -> Tensors:
    items = _items(sequence)
    at = _position(position, len(items), len(items))
    return construct(*items[:at], _tensor(tensor), *items[at:])


@operator("SequenceErase", since=11, containers=True)
def erase(sequence: Item, position: Item | None = None) -> Tensors:
    items = _items(sequence)
    at = _position(position, len(items), len(items) - 1)
    return Tensors(items[:at] + items[at + 1 :])


@operator("SequenceAt", since=11, containers=True)
def item_at(sequence: Item, position: Item) -> Value:
    items = _items(sequence)
    return items[_position(position, len(items), len(items) - 1)]


@operator("SequenceLength", since=11, containers=True)
def length_of(sequence: Item) -> Value:
    return ops.scalar(len(_items(sequence)))


@operator("SequenceMap", since=17, containers=True)
def map_over(sequence: Item, *others: Item, body: Subgraph, outputs: int) -> list[Tensors]:
    count = len(_items(sequence))
    columns = [x.items if isinstance(x, Tensors) else (_tensor(x),) * count for x in others]
    if any(len(column) != count for column in columns):
        raise ModelError("its sequences differ in length")
    results = [body(row) for row in zip(_items(sequence), *columns, strict=True)]
    return list(map(Tensors, zip(*results, strict=True))) if count else [Tensors(())] * outputs


@operator("SplitToSequence", since=11)
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors:
    axis = ops.checked_axis(axis, len(x.shape))
    size = x.shape[axis]
    if split and split.shape:
        lengths = ops.read_sizes(split, "split")
    else:
        each = constant_int(split, "the length of a piece") if split else 1
        if not isinstance(size, int):
            raise ops.NotConstantError("the number of pieces must be constant", ops.scalar(size))
        if each < 1 or size > each * _MAX_LENGTH:
            raise ModelError(
                f"pieces of {each} from a size of {size} do not make at most {_MAX_LENGTH} tensors"
            )
        lengths = [min(each, size - start) for start in range(0, size, each)]
    pieces = split_by_attribute(x, axis=axis, split=lengths, outputs=len(lengths))
    return Tensors(tuple(p if split or keepdims else ops.squeeze(p, [axis]) for p in pieces))


@operator("ConcatFromSequence", since=11, containers=True)
def concat_from_sequence(sequence: Item, *, axis: int, new_axis: int = 0) -> Value:
    if not _items(sequence):
        raise ModelError("the sequence is empty")
    return (ops.stack if new_axis else ops.concat)(_items(sequence), axis)


@operator("Optional", since=15, containers=True)
def optional(element: Item | None = None, *, type: object = None) -> Item:
    """An empty one has no element for `type` to describe."""
    return element or Nothing()


@operator("OptionalHasElement", since=15, containers=True)
def has_element(item: Item | None = None) -> Value:
    return ops.scalar(isinstance(item, Value | Tensors), DType.bool_)


@operator("OptionalGetElement", since=15, containers=True)
def get_element(item: Item) -> Item:
    if isinstance(item, Nothing):
        raise ModelError("the optional is empty")
    return item
