"""What it costs to index a tensor through a chain of views, which decides where fusion stops.

A reshape that regroups axes divides its indices. After a transpose the next one divides those
quotients again, and each such step multiplies the size of the expression and of its coefficients.
"""

from __future__ import annotations

from treadle.graph import nodes as g
from treadle.graph.nodes import Node
from treadle.ir import index as ix
from treadle.ir.index import Shape, Symbol
from treadle.ir.sizes import MOST_COEFFICIENT
from treadle.kernels.elements import reshape_indices, view_indices

#: For each axis. About two regroupings of it cost this much, and more cost more than a copy.
MOST_COST = 24
#: Regroupings that cancel here may not do so for a kernel's own indices, so they are counted too.
MOST_REGROUPINGS = 4


class Indexing:
    def __init__(self) -> None:
        self._plain: dict[Shape, Shape] = {}

    def plain(self, shape: Shape) -> Shape:
        """The indices at which a kernel makes a tensor of its own."""
        if shape not in self._plain:
            self._plain[shape] = tuple(Symbol("i", 0, n - 1) if n != 1 else 0 for n in shape)
        return self._plain[shape]

    def backward(self, node: Node, indices: Shape) -> list[Shape]:
        """Where each operand of an inlined node is read, for this element of its result."""
        if (viewed := view_indices(node, indices)) is not None:
            return [viewed]
        match node.op:
            case g.Pad(before):
                return [tuple(i - skip for i, skip in zip(indices, before, strict=True)), ()]
            case g.Gather(axis):
                x, chosen = node.inputs
                end, index = axis + len(chosen.shape), self.plain(x.shape)[axis]
                return [(*indices[:axis], index, *indices[end:]), indices[axis:end]]
        return [indices] * len(node.inputs)


def forward(node: Node, indices: Shape) -> Shape:
    """The element of an epilogue's node that this element of its operand becomes."""
    match node.op:
        case g.Reshape():
            return reshape_indices(indices, node.inputs[0].shape, node.outputs[0].shape)
        case g.Transpose(order):
            return tuple(indices[axis] for axis in order)
    return indices


def cost(indices: Shape) -> int:
    return max(map(ix.cost_of, indices), default=0)


def is_cheap(indices: Shape) -> bool:
    factors = (abs(factor) for index in indices for _, factor in ix.terms_of(index))
    return cost(indices) <= MOST_COST and max(factors, default=0) <= MOST_COEFFICIENT
