"""Convolution as a product whose rows are the output's pixels. No patch is ever stored."""

from __future__ import annotations

from dataclasses import replace

from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.frame import Frame
from treadle.kernels.gpu.matmul import build_product
from treadle.kernels.gpu.operands import multiplied_as
from treadle.kernels.product import of_convolution
from treadle.kernels.windows import under_tap


def build(frame: Frame) -> None:
    op, x = frame.node.op, frame.node.inputs[0]
    assert isinstance(op, g.Conv)
    # k follows the input's memory.
    product = of_convolution(frame, multiplied_as(frame), channels_last=frame.group.minor[x] == 1)
    corner = tuple(size - 1 for size in frame.result.shape)
    last = under_tap(op.window, corner, [taps - 1 for taps in op.window.taps])

    def read(group: Index, row: Index, k: Index, guard: Expr | None) -> Expr:
        """The guard covers the tile's edges, so only an edge that a window crosses is tested."""
        at = product.left.indices(group, row, k)
        for axis, before in enumerate(op.window.before, 2):
            if not ix.at_most(before, 0):
                guard = ex.both(guard, ex.less(-1, at[axis]))
            if not ix.at_most(last[axis] + 1, x.shape[axis]):
                guard = ex.both(guard, ex.less(at[axis], x.shape[axis]))
        return frame.read_or(x, at, guard, 0)

    build_product(frame, replace(product, left=replace(product.left, read=read)))
