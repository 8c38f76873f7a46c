"""Moves the arithmetic of a model in f16 or bf16 to f32. Its weights stay at 16 bits."""

from __future__ import annotations

from collections.abc import Callable

from treadle.graph import nodes as g
from treadle.graph import ops
from treadle.graph.nodes import Graph, Node, Value
from treadle.graph.passes.exactness import STEPS
from treadle.graph.rewrite import rewrite
from treadle.ir.dtypes import DType

_HALVES = DType.f16, DType.bf16
_ACCUMULATORS = g.MatMul, g.Conv, g.Pool, g.Reduce, g.Scan, g.RowWise, g.Attention
_MOVERS = g.Reshape, g.Transpose, g.Slice, g.Broadcast, g.Pad, g.Concat, g.Gather


def widen(
    graph: Graph, keep: Callable[[Node], bool] | None = None, *, stays_wide: bool = False
) -> Graph:
    """Makes the operators that accumulate compute in f32, between casts.

    `keep` picks those whose kernel adds up in f32 by itself. With `stays_wide`, what follows them
    goes on from the unrounded result, which spares a processor with no 16-bit arithmetic two
    conversions at every step. A cast that the model asks for, a rounding and a comparison still
    see 16 bits.
    """
    return rewrite(graph, _Widening(keep, stays_wide).rule)


class _Widening:
    def __init__(self, keep: Callable[[Node], bool] | None, stays_wide: bool) -> None:
        self._keep, self._stays_wide = keep, stays_wide
        #: What each 16-bit value was rounded from.
        self._unrounded: dict[Value, Value] = {}
        #: For an f32 step of an operator on 16-bit floats: that node of the model.
        self._within: dict[Value, tuple[str, ...]] = {}

    def rule(self, node: Node) -> Value | None:
        op, inputs, (output,) = node.op, node.inputs, node.outputs
        is_inside = any(self._within.get(x) == node.sources for x in inputs)
        if output.dtype is DType.f32 and self._stays_wide:
            is_entry = op == g.Cast() and inputs[0] in self._unrounded
            if not is_entry and not is_inside:
                return None
            result = (
                self._wide(inputs[0]) if is_entry else ops.emit(op, inputs, DType.f32, output.shape)
            )
            self._within[result] = node.sources
            return result
        if output.dtype not in _HALVES or (self._keep and self._keep(node)):
            return None
        if op == g.Cast() and is_inside:
            return self._rounded(inputs[0], output.dtype)
        is_smooth = isinstance(op, g.Elementwise) and op.function not in STEPS
        follows = (is_smooth or isinstance(op, _MOVERS)) and self._unrounded.keys() & inputs
        if not follows and not isinstance(op, _ACCUMULATORS):
            return None
        wide = [self._wide(x) if x.dtype is output.dtype else x for x in inputs]
        return self._rounded(ops.emit(op, wide, DType.f32, output.shape), output.dtype)

    def _wide(self, x: Value) -> Value:
        return self._unrounded.get(x) or ops.cast(x, DType.f32)

    def _rounded(self, wide: Value, dtype: DType) -> Value:
        result = ops.cast(wide, dtype)
        if self._stays_wide:
            self._unrounded[result] = wide
        return result
