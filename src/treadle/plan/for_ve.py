"""How the Vector Engine is planned for."""

from __future__ import annotations

from treadle.graph import nodes as g
from treadle.kernels import generic
from treadle.kernels.cpu import (
    blas,
)
from treadle.kernels.frame import Machine
from treadle.kernels.group import Group
from treadle.kernels.sorting import sort_whole_rows
from treadle.kernels.ve import attention as ve_attention
from treadle.kernels.ve import linear as ve_linear
from treadle.kernels.ve import rowwise as ve_rowwise
from treadle.plan.for_cpu import CPU
from treadle.plan.planning import Choice, Planning, has_template


def _choose_for_ve(group: Group, machine: Machine) -> Choice | None:
    """Pools and depthwise convolutions are generic kernels, with vectors along the channels."""
    node = group.root
    if machine.target.blas and blas.can_build(node):
        return "cblas", blas.build
    if has_template(node):
        match node.op:
            case g.MatMul():
                return "matmul", ve_linear.matmul
            case g.Conv(_, groups) if groups == 1 or node.inputs[1].shape[1] != 1:
                return "conv", ve_linear.conv
            case g.Attention() if ve_attention.suits(node):
                return "attention", ve_attention.build
            case g.Softmax():
                return "softmax", ve_rowwise.softmax
            case g.Normalize():
                return "normalize", ve_rowwise.normalize
    return None


VECTOR_ENGINE = Planning(
    _choose_for_ve,
    generic.build,
    ve_linear.matmul,
    passes={"sort": lambda _, graph: sort_whole_rows(graph)},
    scalar=CPU,
)
