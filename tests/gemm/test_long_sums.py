"""A deep product is summed in blocks, and that costs the large tiles no registers."""

import numpy as np
import pytest

from tests.support.gemm import write
from treadle import gemm
from treadle.codegen.lower import lower_to_llvm
from treadle.gemm.derive import derive
from treadle.gemm.elements import TYPES
from treadle.gemm.kernel import build_kernel
from treadle.gemm.problem import ProblemType
from treadle.gemm.solution import fallback
from treadle.targets import parse_target
from treadle.targets.gpus import CHIPS

LARGE_TILE = """\
architectures: gfx906
problems:
  - type: s
    parameters: {WorkGroup: [8, 8, 1], ThreadTile: [8, 4], DepthU: 16}
    sizes: [[64, 32, 64]]
"""


def test_a_deep_product_does_not_drift(tmp_path):
    gemm.build([write(tmp_path, LARGE_TILE)], tmp_path / "library", jobs=1)
    library = gemm.load(tmp_path / "library", device="sim")
    a, b = np.full((2, 70001), 0.1, np.float32), np.ones((70001, 3), np.float32)
    np.testing.assert_allclose(library.gemm(a, b), 7000.1, rtol=2e-5)


@pytest.mark.parametrize(
    ("changes", "limit", "has_blocks"),
    [
        ({}, "k < 32769", False),
        ({"GlobalSplitU": 3}, "k < 98305", False),
        ({"ThreadTile": (4, 4)}, None, True),
        ({"AssertSizeEqual": ((3, 10**6),)}, "k == 1000000", True),
    ],
)
def test_a_large_tile_leaves_deep_products_to_others(changes, limit, has_blocks):
    target, given = parse_target("gfx906"), {"WorkGroup": (16, 16, 1), "ThreadTile": (8, 8)}
    solution = derive(given | {"DepthU": 8} | changes, ProblemType("S", "NN"), target)
    assert list(map(str, solution.conditions)) == ([limit] if limit else [])
    text = lower_to_llvm(build_kernel(solution, "kernel"), target, "default")
    assert ("fsub" in text) == has_blocks


@pytest.mark.parametrize("chip", CHIPS)
def test_a_fallback_takes_any_depth(chip):
    for types in TYPES:
        assert fallback(ProblemType(types, "NN"), parse_target(chip)).conditions == ()
