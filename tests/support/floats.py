"""Floats of every magnitude, and a comparison that tells -0.0 from 0.0."""

import numpy as np


def division_operands(dtype, count=2000):
    """Random bit patterns, pairs of like size, and every pair of special values."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(0)
    bits = np.dtype(f"u{dtype.itemsize}")
    infinity = int(np.array(np.inf, dtype).view(bits))
    extremes = np.array([1, 3, infinity - 1], bits).view(dtype)
    special = np.concatenate([np.array([0, 0.1, 1, 3, 6, np.inf, np.nan], dtype), extremes])
    grids = np.meshgrid(*[np.concatenate([special, -special])] * 2)
    anything = np.frombuffer(rng.bytes(2 * count * dtype.itemsize), dtype).reshape(2, -1)
    alike = (rng.standard_normal((2, count // 4)) * [[100], [1]]).astype(dtype)
    return [np.concatenate([grids[n].ravel(), anything[n], alike[n]]) for n in (0, 1)]


def assert_identical(actual, expected, what=""):
    """All NaNs are alike."""
    assert actual.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        actual, expected = (each.astype(np.float64) for each in (actual, expected))
    np.testing.assert_array_equal(actual, expected, err_msg=what)
    signs = (np.signbit(each) & ~np.isnan(each) for each in (actual, expected))
    np.testing.assert_array_equal(*signs, err_msg=f"the signs of {what}")
