"""Spells as a reduction the products that a register tile would mostly pad or pack for."""

from __future__ import annotations

from treadle.graph import match, ops
from treadle.graph.liveness import all_nodes
from treadle.graph.nodes import Graph, MatMul, Node, Value
from treadle.graph.rewrite import rewrite
from treadle.ir.dtypes import DType


def reduce_thin_products(graph: Graph) -> Graph:
    return rewrite(graph, _as_reduction) if any(map(_is_thin, all_nodes(graph))) else graph


def _is_thin(node: Node) -> bool:
    """One column would fill one lane. One row would read once what is packed for it in mid-run."""
    if not isinstance(node.op, MatMul) or any(x.dtype is not DType.f32 for x in node.inputs):
        return False
    (left, right), (rows, columns) = node.inputs, node.outputs[0].shape[-2:]
    if match.is_packed_view(right) or match.is_packed_view(left):
        return False
    is_constant = match.constant(right) is not None or match.widened(right)
    has_one_row = rows == 1 and set(left.shape[len(right.shape) - 2 :][:-1]) == {1}
    return columns == 1 or (has_one_row and not is_constant)


def _as_reduction(node: Node) -> Value | None:
    if not _is_thin(node):
        return None
    (left, right), (result,) = node.inputs, node.outputs
    if result.shape[-1] == 1:
        sums = ops.reduce(ops.mul(left, ops.swap_axes(right, -1, -2)), "add", [-1])
    else:
        sums = ops.reduce(ops.mul(ops.swap_axes(left, -1, -2), right), "add", [-2])
    return ops.reshape(sums, result.shape)
