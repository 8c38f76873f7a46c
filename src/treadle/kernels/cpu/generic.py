"""The generic kernel, with what a CPU adds to it: turned blocks, wider vectors and prefetches."""

from __future__ import annotations

from treadle.ir import index as ix
from treadle.kernels import generic, nests
from treadle.kernels.axes import Axes, Usage
from treadle.kernels.cpu import relayout
from treadle.kernels.cpu.prefetching import streaming
from treadle.kernels.frame import Frame
from treadle.kernels.nests import Nest
from treadle.schedule.compute import Compute


def build(frame: Frame) -> None:
    def better(frame: Frame, compute: Compute, usage: Usage, axes: Axes) -> Nest | None:
        turned = relayout.turned(frame, compute, usage, axes)
        return turned or _in_full_registers(frame, compute, usage, axes)

    with streaming(frame):
        generic.build(frame, better)


def _in_full_registers(frame: Frame, compute: Compute, usage: Usage, axes: Axes) -> Nest | None:
    """Where nothing is as wide as a lane, a register holds more elements than it has lanes."""
    target = frame.target
    if usage.widest >= target.lane_bytes or usage.approximates or not axes.extents:
        return None
    lanes, length = min(target.vector_bytes // usage.widest, target.most_lanes), axes.extents[-1]
    can_end = length % lanes == 0 or "avx512bw" in target.features
    if not can_end or ix.at_most(length, lanes - 1):
        return None
    if not {0, 1}.issuperset(usage.load_strides(axes.owners[-1])):
        return None

    def element(at: ix.Shape) -> None:
        compute.store(axes.element(at), *compute.terms(axes.element(at), ()))

    return nests.in_vectors(frame.b, axes.extents, lanes, 1, element)
