"""Removes concatenations, by having kernels write each piece where it belongs in the result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from treadle.frozen import frozen
from treadle.graph import nodes as g
from treadle.graph.nodes import Node, Value
from treadle.ir.buffer import dense_strides
from treadle.ir.index import Index, product, symbols_of
from treadle.ir.sizes import bounded
from treadle.kernels.group import Group
from treadle.plan.layout import row_major


@frozen
class Piece:
    """Where a tensor lies within a larger one."""

    whole: Value
    offset_bytes: Index


def remove_concats(
    steps: Sequence[Group | Node], outputs: Collection[Value], is_known: Callable[..., bool]
) -> tuple[list[Group | Node], dict[Value, Piece]]:
    """Only kernels read and write strided tensors, and only the arena can be set aside early."""
    free = _placeable(steps, outputs)
    pieces: dict[Value, Piece] = {}
    kept: list[Group | Node] = []
    # From the last, so that a concatenation of concatenations is one tensor.
    for step in reversed(steps):
        if not isinstance(step, Group) or not isinstance(op := step.root.op, g.Concat):
            kept.append(step)
            continue
        parts, (result,) = step.root.inputs, step.root.outputs
        is_plain = parts == step.inputs and is_known(*(n for x in parts for n in x.shape))
        is_free = free >= {result, *parts} and pieces.keys().isdisjoint(parts)
        if not (is_plain and is_free and all(step.minor[x] == step.minor[result] for x in parts)):
            kept.append(step)
            continue
        home = pieces.get(result, Piece(result, 0))
        stride = dense_strides(home.whole.shape, step.minor[result])[op.axis] * result.dtype.size
        offset = home.offset_bytes
        for part in parts:
            pieces[part] = Piece(home.whole, offset)
            offset = bounded(offset + part.shape[op.axis] * stride)
    wholes = {part: piece.whole.shape for part, piece in pieces.items()}
    kept = [replace(step, wholes=wholes) if isinstance(step, Group) else step for step in kept]
    return kept[::-1], pieces


def remove_last_reshapes(
    steps: Sequence[Group | Node], outputs: Collection[Value], pieces: dict[Value, Piece]
) -> list[Group | Node]:
    """An output that is only another shape of a kernel's result is where that kernel writes."""
    free = _placeable(steps, outputs)
    kept = []
    for step in steps:
        if isinstance(step, Group) and isinstance(step.root.op, g.Reshape):
            (x,), (result,) = step.root.inputs, step.root.outputs
            is_alike = step.minor[x] == row_major(x.shape) and product(x.shape) == product(
                result.shape
            )
            is_known = symbols_of(*result.shape) <= symbols_of(*x.shape)
            if result in outputs and x in free and x not in pieces and is_alike and is_known:
                pieces[x] = Piece(result, 0)
                continue
        kept.append(step)
    return kept


def _placeable(steps: Sequence[Group | Node], outputs: Collection[Value]) -> set[Value]:
    """The tensors that only kernels touch, and that need no memory of their own."""
    free = {x for step in steps if isinstance(step, Group) for x in step.outputs}
    free -= {*outputs, *(x for step in steps if isinstance(step, Node) for x in step.inputs)}
    for step in steps:
        if isinstance(step, Group) and isinstance(step.root.op, g.InPlace):
            free -= {step.root.inputs[0], *step.outputs}
    return free
