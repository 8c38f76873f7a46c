"""The least and the greatest element of each task's share of a tensor."""

from __future__ import annotations

from treadle.ir import expr as ex
from treadle.ir.index import Index, Shape
from treadle.kernels import nests
from treadle.kernels.axes import Usage, memory_order
from treadle.kernels.cpu.prefetching import streaming
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import Lanes, accumulator


def build(frame: Frame) -> None:
    b, (x,), parts = frame.b, frame.node.inputs, frame.result.shape[1]
    usage = Usage(b, x.shape, lambda i: frame.read(x, i))
    axes = usage.loops(memory_order(len(x.shape), frame.group.minor[x]))
    # Two registers hide each other's latency.
    part, lanes = frame.split_into(parts), 2 * frame.machine.lanes(x.dtype)
    ends = {reducer: accumulator(b, reducer, x.dtype, lanes) for reducer in ("min", "max")}

    def step(at: Shape, first: Index, active: Index | None) -> None:
        vector = Lanes(b, lanes, first, active)
        elements = vector.map(lambda i: frame.read(x, axes.element((*at, i))))
        for reducer, end in ends.items():
            vector.accumulate(end, reducer, elements)

    with streaming(frame):
        nests.run_share(b, nests.in_steps(b, axes.extents, lanes, 1, step), part, parts)
    for row, (reducer, end) in enumerate(ends.items()):
        frame.write((row, part), ex.reduce_lanes(reducer, end))
