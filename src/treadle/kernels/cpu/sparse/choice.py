"""Which convolutions pass over zeros, and in what panels."""

from __future__ import annotations

import math

from treadle.graph import match
from treadle.graph import nodes as g
from treadle.graph.nodes import Value
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.kernels.cpu import conv
from treadle.kernels.cpu.dots import F32, choose_dot
from treadle.kernels.cpu.sparse.tile import LANES, STEP
from treadle.kernels.frame import Machine
from treadle.kernels.group import Group

#: A panel's vectors of filters, the best first. With under eight, a lone pixel's sums must wait.
_VECTORS = 8, 10, 9, 7, 6, 5, 4
#: It holds one step of the widest panel.
_LEAST_CACHE_BYTES = 48 << 10
#: With fewer, bringing the weights into that cache takes longer than using them.
FEWEST_PIXELS = 28
#: The steps' sums are added with no carry.
_MOST_STEPS = 128


def follows_relu(group: Group) -> bool:
    """Whether the root is a convolution of a tensor that is cut off at zero."""
    return isinstance(group.root.op, g.Conv) and _is_rectified(group.root.inputs[0])


def _is_rectified(x: Value) -> bool:
    if any(match.uniform(limit) == 0 for _, limit in match.either_order(x, "max")):
        return True
    if parts := match.made_by(x, g.Concat):
        return all(map(_is_rectified, parts))
    below = (y for y, limit in match.either_order(x, "min") if match.uniform(limit) is not None)
    return any(map(_is_rectified, below))


def may_skip_zeros(group: Group, machine: Machine, pixels: Index) -> bool:
    """So many `pixels` are taken at a time."""
    op, target = group.root.op, machine.target
    if not follows_relu(group) or "sparse" in machine.disabled:
        return False
    x, weights = group.root.inputs
    has_means = (
        "avx512bw" in target.features
        and machine.lanes() == LANES <= target.most_lanes
        and target.l1_bytes >= _LEAST_CACHE_BYTES
        and group.root.outputs[0].dtype is DType.f32
        and choose_dot(target, machine.precision, x.dtype) is F32
    )
    # Weights of 16 bits would have to be stored at twice their size.
    if not has_means or not group.has_constant_weights or group.stored_as(weights) is not weights:
        return False
    filters, channels, *taps = (ix.evaluate(size, {}) for size in weights.shape)
    return (
        isinstance(op, g.Conv)
        and op.groups == 1
        and panel_width(filters) > 0
        and channels % (LANES if math.prod(taps) == 1 else STEP) == 0
        and STEP <= channels * math.prod(taps) <= _MOST_STEPS * STEP
        and group.minor[x] == 1
        and not conv.writes_planes(group)
        and not ix.at_most(pixels, FEWEST_PIXELS - 1)
    )


def panel_width(filters: int) -> int:
    """0 if every one would waste too much of the last panel."""
    widths = (n * LANES for n in _VECTORS)
    return next((n for n in widths if filters > 0 and -filters % n <= filters // 32), 0)
