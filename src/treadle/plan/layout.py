"""Chooses, over the whole graph, which axis of each tensor is contiguous in memory.

Most convolutions make channels-last tensors. Every other node keeps the layout that it is given, so
a transpose costs nothing. Only the copies of `relayouts` exist just to change a layout.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from treadle.graph import match
from treadle.graph import nodes as g
from treadle.graph.nodes import Graph, Node, Value
from treadle.ir import index as ix
from treadle.ir.index import Shape

KeepsLayout: TypeAlias = Callable[[Node, int], bool]


def row_major(shape: Shape) -> int:
    """The contiguous axis of a row-major tensor: the last that is longer than 1."""
    return max((axis for axis, size in enumerate(shape) if size != 1), default=len(shape) - 1)


def choose_layouts(
    graph: Graph,
    conv_keeps_layout: KeepsLayout | None = None,
    rows_keep_layout: KeepsLayout | None = None,
) -> dict[Value, int]:
    """What callers and subgraphs see is row-major."""
    minor = {value: row_major(value.shape) for value in graph.inputs}
    age = dict.fromkeys(graph.inputs, 0)
    shared, keeping = set(graph.outputs), (conv_keeps_layout, rows_keep_layout)
    for node in graph.nodes:
        if isinstance(node.op, g.If | g.Loop | g.Extend):
            shared.update(node.inputs)
        elif isinstance(node.op, g.InPlace):
            shared.add(node.inputs[0])
        elif table := transposed_table(node):
            shared.add(table)
    for position, node in enumerate(graph.nodes, 1):
        for value in node.outputs:
            axis = None if value in shared else _inherited(node, minor, age, *keeping)
            is_useful = axis is not None and value.shape and value.shape[axis] != 1
            minor[value] = axis if axis is not None and is_useful else row_major(value.shape)
            is_fixed = isinstance(node.op, g.Broadcast | g.Constant | g.Packed)
            age[value] = -1 if is_fixed else position
    return minor


def transposed_table(node: Node) -> Value | None:
    """The transpose that a thorough gather reads, perhaps in another shape."""
    if not (isinstance(node.op, g.Gather) and node.op.is_thorough):
        return None
    (table,) = match.made_by(node.inputs[0], g.Reshape) or node.inputs[:1]
    return table if match.made_by(table, g.Transpose) else None


def _inherited(
    node: Node,
    minor: dict[Value, int],
    age: dict[Value, int],
    conv_keeps_layout: KeepsLayout | None,
    rows_keep_layout: KeepsLayout | None,
) -> int | None:
    match node.op:
        case g.Conv():
            own = minor[node.inputs[0]]
            return own if conv_keeps_layout and conv_keeps_layout(node, own) else 1
        case g.Packed():
            return 0
        case g.Concat(axis) if len(node.inputs) == 1:
            return axis
        case g.Concat(axis) if wide := [x for x in node.inputs if x.shape[axis] != 1]:
            return minor[max(wide, key=age.__getitem__)]
        case g.Elementwise() | g.Concat():
            # The newest operand is the one whose kernel this node may be fused into.
            return minor[max(node.inputs, key=age.__getitem__)]
        case g.Cast() | g.Reinterpret() | g.Slice() | g.Pad() | g.Pool() | g.Reduce():
            return minor[node.inputs[0]]
        case g.RowWise() | g.Scan() if rows_keep_layout:
            own = minor[node.inputs[0]]
            return own if rows_keep_layout(node, own) else None
        case g.Transpose(order) if order:
            return order.index(minor[node.inputs[0]])
        case g.Gather(axis) if len(node.inputs[0].shape) > 2:
            x, indices = node.inputs
            is_dropped = minor[x] == axis and not indices.shape
            return None if is_dropped else minor[x] + (len(indices.shape) - 1) * (minor[x] >= axis)
        case g.Reshape():
            (x,), (result,) = node.inputs, node.outputs
            return axis_after_reshape(x.shape, minor[x], result.shape)
    return None


def axis_after_reshape(shape: Shape, axis: int, new_shape: Shape) -> int | None:
    """The axis of the new shape whose steps are the steps of `axis`, if there is one."""
    step = ix.product(shape[axis + 1 :])
    for candidate, size in enumerate(new_shape):
        if size != 1 and ix.product(new_shape[candidate + 1 :]) == step:
            return candidate
    return None
