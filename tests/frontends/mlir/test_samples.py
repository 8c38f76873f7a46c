"""Programs with scratch memory, as users write them, on every kind of target."""

import numpy as np
import pytest

from tests.support import mlir

TEXT = (mlir.PROGRAMS / "scratch.mlir").read_text()


@pytest.fixture(scope="module", params=["cpu", "gfx906", "gfx1100", "sm_80", "ve"])
def module(request, tmp_path_factory):
    return mlir.compiled(tmp_path_factory.mktemp("scratch"), TEXT, request.param)


def test_affine_loops_with_a_scratch_buffer(module):
    random = np.random.default_rng(0)
    x, out = random.random((90, 61)), np.zeros((90, 60))
    module.call("differences", x, out)
    np.testing.assert_array_equal(out, np.diff(x))
    scores = random.integers(0, 10**6, 200, np.int32)
    expected = np.maximum.accumulate(scores)
    module.call("records", scores)
    np.testing.assert_array_equal(scores, expected)


def test_private_memory_through_a_view_and_a_call(module):
    x = np.random.default_rng(0).integers(0, 3, 48)
    expected = np.arange(48) * (2 * x + 1)
    module.call("multiples", x)
    np.testing.assert_array_equal(x, expected)


def test_only_the_independent_loops_are_launched():
    sites = mlir.translated(TEXT, "gfx906").sites
    assert sorted(each.sources for each in sites) == [("k.mlir:3:3",), ("k.mlir:41:3",)]
