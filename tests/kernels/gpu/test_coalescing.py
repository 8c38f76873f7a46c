"""By the simulator's counts, the lines that a kernel touches are used, and LDS has no conflicts."""

import pytest

from tests.kernels.gpu.test_product_counts import simulate
from tests.kernels.gpu.test_window import channels_last
from tests.kernels.test_conv import conv, window_of
from treadle.graph import ops

pytestmark = pytest.mark.simulator


def depthwise(x):
    return ops.transpose(conv(channels_last(x), 64, (3, 3), groups=64, pads=(1, 1)), (0, 2, 3, 1))


def pool(x):
    x = channels_last(x)
    return ops.transpose(ops.pool(x, "max", *window_of(x, (3, 3), stride=2)), (0, 2, 3, 1))


CASES = {
    "transpose": (lambda x: ops.swap_axes(x, 0, 1), (96, 160)),
    "rows of a transpose": (lambda x: ops.reduce(ops.swap_axes(x, 0, 1), "add", [1]), (96, 160)),
    "global pooling of planes": (lambda x: ops.mean(x, [2, 3]), (1, 32, 8, 8)),
    "global pooling": (lambda x: ops.mean(channels_last(x), [2, 3]), (1, 7, 7, 128)),
    "softmax of columns": (lambda x: ops.softmax(x, 0), (64, 96)),
    "normalization": (lambda x: ops.normalize(x, 1, 1e-5, centered=True), (8, 768)),
    "scan": (lambda x: ops.scan(x, "add", 1), (4, 768)),
    "depthwise": (depthwise, (1, 7, 7, 64)),
    "pool": (pool, (1, 9, 9, 64)),
}


@pytest.mark.parametrize("case", CASES)
def test_accesses_use_whole_lines(case):
    _, _, (counts,), _ = simulate(*CASES[case], chip="sm_80")
    assert counts.coalescing >= 0.9
    assert counts.worst_conflict <= 1
    # A team's one result is a small store, which nothing can coalesce.
    assert counts.store_coalescing >= 0.9 or counts.bytes_stored * 32 <= counts.bytes_loaded
