"""Divides attention along its context, for machines with more threads than it has heads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from treadle.graph import nodes as g
from treadle.graph import ops
from treadle.graph.liveness import subgraphs
from treadle.graph.nodes import Graph, Node, Value
from treadle.graph.rewrite import rewrite
from treadle.ir.index import Index


def divide_context(graph: Graph, parts_of: Callable[[Node], Index]) -> Graph:
    """Each `CachedAttention` becomes a partial one, of at least one part, and a merge."""

    def divided(node: Node) -> Value | None:
        if not isinstance(node.op, g.CachedAttention) or node.op.is_partial:
            return None
        (result,), op = node.outputs, replace(node.op, is_partial=True)
        tokens, heads, features = result.shape
        shape = tokens, heads, parts_of(node), features + 2
        parts = ops.emit(op, node.inputs, result.dtype, shape)
        return ops.emit(g.MergeAttention(), [parts], result.dtype, result.shape)

    return rewrite(graph, divided) if _has_cached_attention(graph) else graph


def _has_cached_attention(graph: Graph) -> bool:
    inner = (each for node in graph.nodes for each in subgraphs(node.op))
    is_here = any(isinstance(node.op, g.CachedAttention) for node in graph.nodes)
    return is_here or any(map(_has_cached_attention, inner))
