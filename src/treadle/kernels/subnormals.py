"""Decides which kernels may take subnormal numbers as zero. Some CPUs multiply them very slowly."""

from __future__ import annotations

from treadle.graph import match
from treadle.graph import nodes as g
from treadle.graph.nodes import Node
from treadle.ir.dtypes import DType
from treadle.ir.operations import OPERATIONS
from treadle.kernels.group import Group

_PRODUCTS = g.MatMul, g.Conv, g.Attention, g.CachedAttention, g.RowWise
#: Their result for a subnormal number may be nothing like that for zero.
_MAGNIFYING = "log", "pow", "rem", "mod", "floordiv"


def may_flush(group: Group) -> bool:
    """Whether it multiplies floats, and nothing in it would make much of a tiny difference."""
    nodes = [node for node in group.nodes if any(x.dtype.is_float for x in node.inputs)]
    return any(map(_multiplies, nodes)) and not any(map(_needs_subnormals, nodes))


def _multiplies(node: Node) -> bool:
    match node.op:
        case g.Elementwise(function):
            return function in ("mul", "div", "fma", "sqrt") or OPERATIONS[function].approximate
    return isinstance(node.op, _PRODUCTS)


def _needs_subnormals(node: Node) -> bool:
    if any(x.dtype is DType.f64 for x in (*node.inputs, *node.outputs)):
        return True
    match node.op:
        case g.Elementwise("div"):
            return not _is_ordinary_number(node.inputs[1])
        case g.Elementwise(function):
            return function in _MAGNIFYING
    return isinstance(node.op, g.Reinterpret)


def _is_ordinary_number(value: g.Value) -> bool:
    """Only a single number is part of a kernel. Other constants differ among its launches."""
    array = match.constant(value)
    return array is not None and array.size == 1 and abs(float(array.item())) > 2.0**-64
