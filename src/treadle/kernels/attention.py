"""What an attention multiplies and how it scores, on any machine."""

from __future__ import annotations

from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir.dtypes import DType
from treadle.ir.index import Shape
from treadle.ir.nodes import Expr
from treadle.kernels.frame import Frame
from treadle.kernels.product import View, strided


def key_and_value(frame: Frame, head: Shape) -> list[View]:
    """Those of one head, as the right operands of the two products."""
    matrices = frame.node.inputs[1:3]
    return [strided(frame, x, lambda _, line, k: (*head, k, line), (-1, -2)) for x in matrices]


def masked(frame: Frame, at: Shape, score: Expr, guard: Expr | None = None) -> Expr:
    """The scaled score at (*head, query, key), after the mask and the bias."""
    op, masks = frame.node.op, frame.node.inputs[3:]
    assert isinstance(op, g.Attention)
    if op.fill is not None:
        score = ex.select(frame.read(masks[op.has_bias], at, guard), score, op.fill)
    if op.has_bias:
        score = ex.add(score, ex.convert(frame.read(masks[0], at, guard), DType.f32))
    return score


def may_skip_blocks(frame: Frame) -> bool:
    """Whether to pass over keys whose masks alone give minus infinity, and so over a NaN there."""
    op = frame.node.op
    assert isinstance(op, g.Attention)
    return frame.machine.math != "strict" and (op.has_bias or op.fill == DType.f32.lowest)


def exponential(frame: Frame) -> str:
    """The function that makes weights of scores."""
    return "exp" if frame.machine.math == "strict" else "exp_flush"
