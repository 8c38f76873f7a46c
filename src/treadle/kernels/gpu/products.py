"""Chooses the template for matrix products, convolutions and attention."""

from __future__ import annotations

from collections.abc import Callable

from treadle.graph import nodes as g
from treadle.graph.nodes import Node
from treadle.graph.quantized import is_byte_product
from treadle.ir.dtypes import DType
from treadle.kernels.frame import Frame, Machine
from treadle.kernels.gpu import attention, conv, matmul
from treadle.kernels.group import Group


def suits(node: Node) -> bool:
    """Whether a template here takes the node. Each adds up halves in f32 by itself."""
    match node.op:
        case g.MatMul():
            is_suited = True
        case g.Attention():
            is_suited = node.outputs[0].dtype is not DType.f64
        case g.Conv(groups=groups):
            # A group with one input channel has nothing to share between threads.
            is_suited = groups == 1 or node.inputs[1].shape[1] != 1
        case _:
            return False
    is_empty = any(0 in x.shape for x in (*node.inputs, *node.outputs))
    return is_suited and (node.outputs[0].dtype.is_float or is_byte_product(node)) and not is_empty


def choose(group: Group, machine: Machine) -> tuple[str, Callable[[Frame], None]] | None:
    """The name and the builder of a group's kernel, or None to leave it to other templates."""
    if not suits(group.root):
        return None
    suffix = "_i8" if is_byte_product(group.root) else ""
    match group.root.op:
        case g.Conv(window):
            return f"conv{'x'.join(map(str, window.taps))}{suffix}", conv.build
        case g.Attention():
            return "attention", attention.build
    return f"matmul{suffix}", matmul.build
