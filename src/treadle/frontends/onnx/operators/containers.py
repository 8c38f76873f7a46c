"""Sequences and optionals. Where it can be, a sequence is taken apart while importing."""

from collections.abc import Sequence

from treadle.errors import ModelError
from treadle.frontends.onnx import draws, stacks
from treadle.frontends.onnx.arguments import constant_int, element_type
from treadle.frontends.onnx.items import (
    Item,
    Nothing,
    OpenSequence,
    Stack,
    Tail,
    Tensors,
    as_tensor,
    element_of,
    presence,
)
from treadle.frontends.onnx.operators.control import loop
from treadle.frontends.onnx.operators.slicing import split_by_attribute
from treadle.frontends.onnx.registry import Subgraph, operator
from treadle.graph import match, ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, maximum
from treadle.ir.operations import ANY

#: Each tensor of a sequence is a node of the graph.
_MAX_LENGTH = 1 << 16


def _sequence(item: Item, position: Item | None = None) -> Tensors | OpenSequence:
    """An open one, if only a run can tell the position in it."""
    if not isinstance(sequence := element_of(item), Tensors | OpenSequence):
        raise ModelError("its first input must be a sequence")
    if (
        isinstance(sequence, OpenSequence)
        or not position
        or match.uniform(_tensor(position)) is not None
    ):
        return sequence
    has_one_rank = len({len(x.shape) for x in sequence.items}) == 1
    return stacks.of_tensors(sequence.items) if has_one_rank else sequence


def _tensor(item: Item) -> Value:
    return as_tensor(item, "an input")


def _length(sequence: Tensors | OpenSequence) -> Index:
    return len(sequence.items) if isinstance(sequence, Tensors) else sequence.length


def _position(given: Item | None, length: int, last: int) -> int:
    """From the front. By default it is `last`, the highest that is valid."""
    position = constant_int(_tensor(given), "the position") if given else last
    if not -length <= position <= last:
        raise ModelError(f"position {position} is out of range for a sequence of {length} tensors")
    return position + length if position < 0 else position


def _position_in_run(given: Item | None, length: Index, last: Index) -> Value:
    position = ops.reshape(_tensor(given), ()) if given else ops.scalar(last)
    (found,) = ops.read_sizes(position, "the position")
    message = "position ", found, " is out of range for a sequence of ", length, " tensors"
    ops.require(-length, "le", found, *message)
    ops.require(found, "le", last, *message)
    position = ops.cast(position, DType.i64)
    return ops.where(ops.less(position, 0), ops.add(position, length), position)


@operator("SequenceEmpty", since=11)
def empty(*, dtype: int = 1) -> Tensors:
    element_type(dtype)
    return Tensors(())


@operator("SequenceConstruct", since=11)
def construct(*tensors: Value) -> Tensors:
    ops.common_dtype(tensors, ANY, "a sequence")
    return Tensors(tensors)


@operator("SequenceInsert", since=11, containers=True)
def insert(sequence: Item, tensor: Item, position: Item | None = None) -> Item:
    if isinstance(sequence, Tail) and position is None:
        return Tail(sequence.origin, (*sequence.items, _tensor(tensor)))
    if isinstance(old := _sequence(sequence, position), Tensors):
        at = _position(position, len(old.items), len(old.items))
        return construct(*old.items[:at], _tensor(tensor), *old.items[at:])
    new, length = stacks.joined([old, stacks.of_tensors([_tensor(tensor)])]), _length(old)
    if position is None:
        return new
    place, each = _position_in_run(position, length, length), ops.iota(length + 1)
    moved = ops.where(ops.equal(each, place), length, ops.sub(each, 1))
    return stacks.chosen(new, ops.where(ops.less(each, place), each, moved))


@operator("SequenceErase", since=11, containers=True)
def erase(sequence: Item, position: Item | None = None) -> Tensors | OpenSequence:
    if isinstance(old := _sequence(sequence, position), Tensors):
        at = _position(position, len(old.items), len(old.items) - 1)
        return Tensors(old.items[:at] + old.items[at + 1 :])
    length = _length(old)
    place, each = _position_in_run(position, length, length - 1), ops.iota(maximum(length - 1, 0))
    return stacks.chosen(old, ops.where(ops.less(each, place), each, ops.add(each, 1)))


@operator("SequenceAt", since=11, containers=True)
def item_at(sequence: Item, position: Item) -> Value:
    if isinstance(found := _sequence(sequence, position), Tensors):
        return found.items[_position(position, len(found.items), len(found.items) - 1)]
    return stacks.tensor_at(found, _position_in_run(position, _length(found), _length(found) - 1))


@operator("SequenceLength", since=11, containers=True)
def length_of(sequence: Item) -> Value:
    return ops.scalar(_length(_sequence(sequence)))


@operator("SequenceMap", since=17, containers=True)
def map_over(sequence: Item, *others: Item, body: Subgraph, outputs: int) -> Sequence[Item]:
    inputs = [_sequence(sequence), *(x if isinstance(x, Value) else _sequence(x) for x in others)]
    lengths = [_length(x) for x in inputs if not isinstance(x, Value)]
    count = ops.plainest(*lengths)
    for length in lengths:
        ops.require(length, "eq", count, "its sequences differ in length")

    def mapped(step: Value) -> list[Value]:
        results = body([x if isinstance(x, Value) else item_at(x, step) for x in inputs])
        ops.check_length("the outputs of its body", results, outputs)
        return [as_tensor(x, "an output of its body") for x in results]

    def advance(state: Sequence[Item]) -> list[Item]:
        step, goes_on, *sequences = state
        return [goes_on, *map(insert, sequences, mapped(_tensor(step)))]

    nothing = [Tensors(())] * outputs
    if isinstance(count, int) and count <= _MAX_LENGTH:
        rows = []
        for step in map(ops.scalar, range(count)):
            with draws.at_step(step):
                rows.append(mapped(step))
        return list(map(Tensors, zip(*rows, strict=True))) if count else nothing
    return loop(ops.scalar(count), None, *nothing, body=advance)


@operator("SplitToSequence", since=11)
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors | OpenSequence:
    axis = ops.checked_axis(axis, len(x.shape))
    size = x.shape[axis]
    if split and not all(isinstance(count, int) for count in split.shape):
        return stacks.cut(x, axis, split)
    if split and split.shape:
        lengths = ops.read_sizes(split, "split")
    else:
        each = constant_int(split, "the length of a piece") if split else 1
        ops.check_extents("the length of a piece", [each])
        if not isinstance(size, int) or size > each * _MAX_LENGTH:
            is_kept = split or keepdims
            return stacks.split(x, axis, each) if is_kept else Stack(ops.move_axis(x, axis, 0))
        lengths = [min(each, size - start) for start in range(0, size, each)]
    pieces = split_by_attribute(x, axis=axis, split=lengths, outputs=len(lengths))
    return Tensors(tuple(p if split or keepdims else ops.squeeze(p, [axis]) for p in pieces))


@operator("ConcatFromSequence", since=11, containers=True)
def concat_from_sequence(sequence: Item, *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(found := _sequence(sequence), OpenSequence):
        return stacks.concatenated(found, axis, bool(new_axis))
    if not found.items:
        raise ModelError("the sequence is empty")
    return (ops.stack if new_axis else ops.concat)(found.items, axis)


@operator("Optional", since=15, containers=True)
def optional(element: Item | None = None, *, type: object = None) -> Item:
    """An empty one has no element for `type` to describe."""
    return element or Nothing()


@operator("OptionalHasElement", since=15, containers=True)
def has_element(item: Item | None = None) -> Value:
    return presence(item)


@operator("OptionalGetElement", since=15, containers=True)
def get_element(item: Item) -> Item:
    return element_of(item)
