"""Finds the arithmetic whose last bit decides a result, and which must stay as it is written.

`ceil(21 / 7)` is 3, but `ceil(21 * (1 / 7))` is 4. Sizes and indices are computed like that.
"""

from __future__ import annotations

from treadle.graph import match
from treadle.graph import nodes as g
from treadle.graph.nodes import Graph, Node, Value
from treadle.ir.dtypes import DType

_ROUNDINGS = "floor", "ceil", "trunc", "round", "floordiv", "mod", "rem"
STEPS = frozenset({*_ROUNDINGS, "eq", "ne", "lt", "le"})
#: What comes of these has no exact value to keep, because their sums may be in any order.
_INEXACT = g.MatMul, g.Conv, g.RowWise, g.Attention


def delicate_nodes(graph: Graph) -> set[Node]:
    """Those that lie between exact values and a rounding or a comparison."""
    inexact: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node.op, _INEXACT) or not inexact.isdisjoint(node.inputs):
            is_real = isinstance(node.op, _INEXACT) or _is_quantized(node)
            inexact.update(x for x in node.outputs if x.dtype.is_float or is_real)
    deciding: set[Value] = set()
    found = set()
    for node in reversed(graph.nodes):
        if not deciding.isdisjoint(node.outputs) and inexact.isdisjoint(node.outputs):
            found.add(node)
        if node in found or _may_step(node):
            deciding.update(node.inputs)
    return found


def _is_quantized(node: Node) -> bool:
    """Whether its integers are, or come straight from, bytes that stand for real numbers."""
    widened = [x for value in node.inputs for x in match.made_by(value, g.Cast)]
    return any(x.dtype in (DType.u8, DType.i8) for x in (*node.outputs, *node.inputs, *widened))


def _may_step(node: Node) -> bool:
    match node.op:
        case g.Cast():
            return not node.outputs[0].dtype.is_float
        case g.Elementwise(function):
            return function in STEPS
    return isinstance(node.op, g.Reinterpret | g.If | g.Loop)
