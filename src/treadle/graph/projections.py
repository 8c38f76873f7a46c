"""Makes each product by packed weights a `Project` node, with what its kernel can do in passing.

On a GPU a launch costs as much as reading megabytes of weights, so a normalization before such a
product, and a gate after it, do not get kernels of their own.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from treadle.graph import match, ops
from treadle.graph.nodes import Cast, Graph, Node, Normalize, Project, Slice, Value
from treadle.graph.rewrite import readers, rewrite
from treadle.ir.dtypes import DType


def find_projections(graph: Graph, *, takes_normalization: bool) -> Graph:
    """A kernel that `takes_normalization` multiplies rows as they were before it."""
    return rewrite(graph, partial(_projection, takes_normalization), _gated)


def _projection(takes_normalization: bool, node: Node) -> Value | None:
    weights, (result,) = match.packed_right(node), node.outputs
    if weights is None or 0 in (*weights.shape, *result.shape):
        return None
    x = node.inputs[0]
    readings = [(x,), *match.either_order(x, "mul")] if takes_normalization else []
    for normalized, *gain in readings:
        op = match.producer(normalized)
        if isinstance(op, Normalize) and not op.centered:
            inputs = [*match.made_by(normalized, Normalize), weights, *gain]
            return ops.emit(Project(op.epsilon), inputs, result.dtype, result.shape)
    if (narrow := match.made_by(x, Cast)) and narrow[0].dtype in (DType.f16, DType.bf16):
        (x,) = narrow
    return ops.emit(Project(), [x, weights], result.dtype, result.shape)


def _gated(node: Node) -> Value | None:
    """One half of a product's columns through an activation, times the other half."""
    (result,) = node.outputs
    for opened, up in match.either_order(result, "mul"):
        if not (found := _activation(opened)):
            continue
        function, gate = found
        halves = [_half(each) for each in (gate, up)]
        if not halves[0] or not halves[1] or halves[0][0] is not halves[1][0]:
            continue
        whole, op = halves[0][0], match.producer(halves[0][0])
        if not isinstance(op, Project) or op.gate:
            continue
        x, weights, *gain = match.made_by(whole, Project)
        matrix = match.packed(weights)
        uses = readers(whole), readers(gate), readers(up), readers(opened)
        if matrix and uses == (2, 1 + (function == "sigmoid"), 1, 1):
            starts = [halves[0][1], halves[1][1]]
            order = np.add.outer(np.arange(matrix.shape[0] // 2), starts).ravel()
            inputs = [x, ops.packed(matrix.take(order)), *gain]
            return ops.emit(replace(op, gate=function), inputs, result.dtype, result.shape)
    return None


def _activation(value: Value) -> tuple[str, Value] | None:
    for function in ("gelu", "gelu_tanh"):
        if operands := match.operands(value, function):
            return function, operands[0]
    for x, other in match.either_order(value, "mul"):
        if match.operands(other, "sigmoid") == (x,):
            return "sigmoid", x
    return None


def _half(value: Value) -> tuple[Value, int] | None:
    """The tensor of whose columns this is half, and the first of them."""
    op = match.producer(value)
    if not isinstance(op, Slice) or set(op.steps) != {1}:
        return None
    (whole,), start = match.made_by(value, Slice), op.starts[-1]
    is_half = whole.shape == (*value.shape[:-1], 2 * value.shape[-1])
    return (whole, start) if is_half and isinstance(start, int) else None
