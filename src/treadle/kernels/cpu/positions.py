"""The positions at which a mask is true. A vector of it with none is passed over."""

from __future__ import annotations

from treadle.ir import expr as ex
from treadle.ir.dtypes import DType
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import Lanes, vector_loop


def build(frame: Frame) -> None:
    b, (mask,), (count,) = frame.b, frame.node.inputs, frame.result.shape
    found = b.variable(ex.as_expr(0), "found")

    def step(vector: Lanes) -> None:
        flags = ex.select(vector.mask, vector.map(lambda i: frame.read(mask, (i,))), 0)
        with b.if_(ex.reduce_lanes("max", flags)), b.loop("lane", vector.active) as lane:
            # Every position is stored, and a false one is overwritten: that takes no guess.
            place = b.symbol(found, "place")
            with b.if_(ex.less(place, count)):
                frame.write((place,), ex.as_expr(vector.first + lane))
            is_true = frame.read(mask, (vector.first + lane,))
            b.assign(found, ex.add(found, ex.convert(is_true, DType.i64)))

    vector_loop(b, mask.shape[0], frame.lanes, step)
