"""Respells the products that a register tile would mostly pad or pack for."""

from __future__ import annotations

from treadle.graph import match, ops
from treadle.graph.liveness import all_nodes
from treadle.graph.nodes import Graph, MatMul, Node, Transpose, Value
from treadle.graph.rewrite import rewrite
from treadle.ir import index as ix
from treadle.ir.dtypes import DType

#: Up to so many rows, turning the right operand into panels costs more than a narrow tile loses.
_FEW_ROWS = 32


def respell_thin_products(graph: Graph) -> Graph:
    if not any(_is_thin(node) or _is_better_turned(node) for node in all_nodes(graph)):
        return graph
    return rewrite(graph, _as_reduction, _turned)


def _is_plain(node: Node) -> bool:
    if not isinstance(node.op, MatMul) or any(map(match.is_packed_view, node.inputs)):
        return False
    return all(x.dtype in (DType.f32, DType.f64) for x in node.inputs)


def _is_constant(x: Value) -> bool:
    return match.constant(x) is not None or bool(match.widened(x))


def _all_rows(node: Node) -> ix.Index:
    """Those that meet one matrix on the right."""
    left, right = node.inputs
    return ix.product(left.shape[len(right.shape) - 2 : -1])


def _is_thin(node: Node) -> bool:
    """One column would fill one lane. One row would read once what is packed for it in mid-run."""
    if not _is_plain(node):
        return False
    has_one_row = _all_rows(node) == 1 and not _is_constant(node.inputs[1])
    return node.outputs[0].shape[-1] == 1 or has_one_row


def _is_better_turned(node: Node) -> bool:
    """A few rows by the transpose of many, which the tile can read where they lie as its rows."""
    if not _is_plain(node) or not isinstance(op := match.producer(node.inputs[1]), Transpose):
        return False
    rows, columns = _all_rows(node), node.outputs[0].shape[-1]
    has_few = ix.at_most(rows, _FEW_ROWS) and not ix.at_most(columns, 4 * rows)
    return has_few and op.order[-2] == len(op.order) - 1 and not _is_constant(node.inputs[1])


def _turned(node: Node) -> Value | None:
    if not _is_better_turned(node):
        return None
    (left, right), (result,) = node.inputs, node.outputs
    rows = ops.reshape(left, (*right.shape[:-2], _all_rows(node), left.shape[-1]))
    turned = ops.matmul(ops.swap_axes(right, -1, -2), ops.swap_axes(rows, -1, -2))
    return ops.reshape(ops.swap_axes(turned, -1, -2), result.shape)


def _as_reduction(node: Node) -> Value | None:
    if not _is_thin(node):
        return None
    (left, right), (result,) = node.inputs, node.outputs
    if result.shape[-1] == 1:
        sums = ops.reduce(ops.mul(left, ops.swap_axes(right, -1, -2)), "add", [-1])
    else:
        sums = ops.reduce(ops.mul(ops.swap_axes(left, -1, -2), right), "add", [-2])
    return ops.reshape(sums, result.shape)
