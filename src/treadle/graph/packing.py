"""Converts a float model's matrices and embeddings to the format that a user asked for."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from treadle.graph import match, ops
from treadle.graph.blocks import BlockMatrix, identity_of
from treadle.graph.folding import MAX_FOLDED
from treadle.graph.liveness import all_nodes
from treadle.graph.nodes import Gather, Graph, MatMul, Model, Node, Value
from treadle.graph.rewrite import rewrite
from treadle.graph.rounding import converted
from treadle.ir.dtypes import Array, DType

#: A shorter row would be mostly padding and scales.
_SHORTEST_ROW = 32

_log = logging.getLogger(__name__)


def with_weights(model: Model, choice: str | None) -> Model:
    """`choice` is one that `rounding.converted` takes. Weights that are in blocks stay so."""
    if choice is None:
        return model
    found = [(node, rows) for node in all_nodes(model.graph) for _, rows in _weights_of(node)]
    if not found:
        _log.warning("The model has no float matrix or embedding that %s would change.", choice)
        return model
    looked_up, multiplied = (
        {_identity(rows) for node, rows in found if isinstance(node.op, kind)}
        for kind in (Gather, MatMul)
    )
    made: dict[Hashable, BlockMatrix | Array] = {}

    def rounded(rows: Array | BlockMatrix, name: str) -> Value:
        if (key := _identity(rows)) not in made:
            made[key] = matrix = converted(rows, choice, name)
            # Every family packs dense halves as it likes. Only packed ones can share their bytes.
            is_tied = key in looked_up and key in multiplied
            if matrix.format.is_half and not is_tied and not isinstance(rows, BlockMatrix):
                made[key] = np.concatenate([blocks.codes for _, blocks in matrix.chunks()])
        result = made[key]
        return ops.packed(result) if isinstance(result, BlockMatrix) else ops.constant(result)

    def rule(node: Node) -> Value | None:
        for position, rows in _weights_of(node):
            weights = rounded(rows, f"node '{', '.join(node.sources[:1])}'")
            return _rebuilt(node, position, weights)
        return None

    return replace(model, graph=rewrite(model.graph, rule))


def only_looked_up(graph: Graph) -> frozenset[BlockMatrix]:
    """The packed weights of which nothing reads anything but whole rows."""
    reads = [(match.packed(x), node.op) for node in all_nodes(graph) for x in node.inputs]
    others = {matrix for matrix, op in reads if op != Gather(0)}
    return frozenset(matrix for matrix, _ in reads if matrix and matrix not in others)


def _identity(rows: Array | BlockMatrix) -> Hashable:
    return rows if isinstance(rows, BlockMatrix) else identity_of(rows)


def _weights_of(node: Node) -> Iterator[tuple[int, Array | BlockMatrix]]:
    """The operand that is a matrix of float weights, with its rows along the sum."""
    if node.op == Gather(0):
        if (table := _matrix(node.inputs[0])) is not None and not _is_sinusoid(table):
            yield 0, table
    elif isinstance(node.op, MatMul):
        left, right = node.inputs
        if (weights := match.packed_right(node)) and (halves := _matrix(weights)) is not None:
            yield 1, halves
        elif isinstance(array := _matrix(right, is_turned=True), np.ndarray):
            yield 1, array
        elif (rows := _matrix(match.unbroadcast(left))) is not None:
            yield 0, rows


def _matrix(value: Value, *, is_turned: bool = False) -> Array | BlockMatrix | None:
    if matrix := match.packed(value):
        return matrix if matrix.format.is_half else None
    value = match.widened(value) or value
    array = match.constant(value)
    if array is None or array.shape != value.shape or array.size <= MAX_FOLDED or array.ndim < 2:
        return None
    if value.dtype not in (DType.f32, DType.f16, DType.bf16) or set(array.shape[:-2]) - {1}:
        return None
    array = array.reshape(array.shape[-2:])
    array = array.T if is_turned else array
    return array if array.shape[1] >= _SHORTEST_ROW else None


def _is_sinusoid(table: Array | BlockMatrix) -> bool:
    """Rotary embeddings look up sines and cosines, which are not weights and must stay exact.

    Down a sinusoid, the sum of an element's two neighbours is a fixed multiple of it.
    """
    if isinstance(table, BlockMatrix) or len(table) < 4:
        return False
    a, b, c, d = rows = table[:4].astype(np.float64)
    with np.errstate(invalid="ignore"):
        return bool(np.abs((a + c) * c - (b + d) * b).max() < 0.03 * np.abs(rows).max() ** 2)


def _rebuilt(node: Node, position: int, rows: Value) -> Value:
    (result,) = node.outputs
    if isinstance(node.op, Gather):
        table = ops.reshape(rows, node.inputs[0].shape)
        return ops.cast(ops.take(table, node.inputs[1], 0), result.dtype)
    dtype = result.dtype if result.dtype is rows.dtype else DType.f32
    x, weights = ops.cast(node.inputs[1 - position], dtype), ops.cast(rows, dtype)
    if position == 1:
        y = ops.matmul(x, ops.swap_axes(weights, 0, 1))
    else:
        y = ops.matmul(ops.swap_axes(x, -1, -2), ops.swap_axes(weights, 0, 1))
        y = ops.swap_axes(y, -1, -2)
    return ops.cast(ops.broadcast_to(y, result.shape), result.dtype)
