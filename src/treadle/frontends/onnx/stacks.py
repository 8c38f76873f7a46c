"""Sequences whose length or order only a run can tell."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.errors import ModelError
from treadle.frontends.onnx import ragged
from treadle.frontends.onnx.items import OpenSequence, Ragged, Stack
from treadle.graph import match, ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import ceildiv


def of_tensors(tensors: Sequence[Value]) -> OpenSequence:
    """There must be at least one."""
    return joined([Stack(ops.unsqueeze(x, [0])) for x in tensors])


def padded(sequence: OpenSequence) -> tuple[Value, Value]:
    """For a caller: the tensors, each filled up to the largest sizes, and their shapes."""
    if isinstance(sequence, Ragged):
        return ragged.padded(sequence)
    return sequence.data, ragged.repeated(sequence.sizes, sequence.length)


def split(x: Value, axis: int, each: int) -> OpenSequence:
    """Pieces of that length, but for the last."""
    if each == 1:
        return Stack(ops.move_axis(ops.unsqueeze(x, [axis + 1]), axis, 0))
    starts = ops.mul(ops.iota(ceildiv(x.shape[axis], each)), each)
    return ragged.cut(x, axis, ops.minimum(ops.sub(x.shape[axis], starts), each))


def cut(x: Value, axis: int, lengths: Value) -> OpenSequence:
    """Pieces of these lengths, however many there are."""
    ops.check_rank(lengths, "split", 1, 1)
    size, lengths = x.shape[axis], ops.cast(lengths, DType.i64)
    total = ops.read_size(ops.reduce_all(ops.clip(lengths, 0, size + 1), "add"), "total", 0)
    ops.require(total, "eq", size, "the pieces do not add up to a length of ", size)
    if match.uniform(lengths) == 1:
        return split(x, axis, 1)
    least = ops.read_size(ops.minimum(ops.reduce_all(lengths, "min"), 0), "least")
    ops.require(0, "le", least, "a piece has a length of ", least)
    return ragged.cut(x, axis, lengths)


def joined(sequences: Sequence[OpenSequence]) -> OpenSequence:
    if len({len(each.sizes) for each in sequences}) > 1:
        raise ModelError("the tensors of a sequence that changes in a run must have one rank")
    even = [x.data for x in sequences if isinstance(x, Stack) and x.sizes == sequences[0].sizes]
    if len(even) == len(sequences):
        return Stack(ops.concat(even, 0))
    return ragged.joined(list(map(ragged.of, sequences)))


def chosen(sequence: OpenSequence, positions: Value) -> OpenSequence:
    """The caller makes sure that the positions are valid, and that none comes twice."""
    if isinstance(sequence, Ragged):
        return ragged.chosen(sequence, positions)
    return Stack(ops.take(sequence.data, positions, 0))


def tensor_at(sequence: OpenSequence, position: Value) -> Value:
    """The caller makes sure that the position is valid."""
    if isinstance(sequence, Ragged):
        return ragged.tensor_at(sequence, position)
    return ops.take(sequence.data, position, 0)


def concatenated(sequence: OpenSequence, axis: int, is_new: bool) -> Value:
    ops.require(1, "le", sequence.length, "the sequence is empty")
    axis = ops.checked_axis(axis, len(sequence.sizes) + is_new)
    if isinstance(sequence, Ragged):
        if not is_new and sequence.sizes[axis] is None:
            return ragged.concatenated(sequence, axis)
        sequence = ragged.stacked(sequence)
    data = ops.move_axis(sequence.data, 0, axis)
    if is_new:
        return data
    size = sequence.length * sequence.sizes[axis]
    return ops.reshape(data, ops.replaced(sequence.sizes, axis, size))
