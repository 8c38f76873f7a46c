"""The math functions of the kernel language, at the values where formulas go wrong."""

import operator

import numpy as np
import pytest

from tests.support.floats import assert_identical, division_operands
from tests.support.schedules import elementwise
from treadle import ScheduleError, te, tir

equal = np.testing.assert_array_equal


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("function", "base", "count"), [(te.log2, 2, 120), (te.log10, 10, 11)])
def test_a_logarithm_is_exact_at_the_powers_of_its_base(function, base, count, dtype):
    powers = np.array([*(float(base**n) for n in range(count)), 0, np.inf, -1], dtype)
    equal(elementwise(function, powers), [*range(count), -np.inf, np.inf, np.nan])


def test_round_keeps_what_has_no_fraction():
    x = np.array([np.inf, -np.inf, np.nan, 2.5, -0.5, 0.49999997, 2**23 + 1], "float32")
    equal(elementwise(te.round, x), [np.inf, -np.inf, np.nan, 3, -1, 0, 2**23 + 1])
    equal(elementwise(te.round, x > 0), x > 0)


@pytest.mark.parametrize(
    ("dtype", "error"), [("float16", 2e-3), ("float32", 1e-6), ("float64", 1e-14)]
)
def test_functions_of_the_c_library(dtype, error):
    x = np.linspace(0.1, 0.9, 9).astype(dtype)
    names = ("asin", "acos", "atan", "sinh", "cosh", "asinh", "atanh")

    def mixture(library, x):
        total = sum(n * getattr(library, name)(x) for n, name in enumerate(names, 1))
        return total + library.acosh(x + 1) + library.atan2(x, -x) + library.hypot(x, x)

    wanted = mixture(np, x.astype("float64"))
    np.testing.assert_allclose(elementwise(lambda x: mixture(tir, x), x), wanted, rtol=error)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("function", "meaning"),
    [(operator.mod, np.mod), (te.fmod, np.fmod), (te.floordiv, np.floor_divide)],
)
def test_remainders_are_exact(function, meaning, dtype):
    x, y = division_operands(dtype)
    with np.errstate(all="ignore"):
        assert_identical(elementwise(function, x, y), meaning(x, y))


def test_a_function_of_the_c_library_checks_its_operands():
    with pytest.raises(ScheduleError, match="takes 2 scalars"):
        tir.atan2(1.0)
    with pytest.raises(ScheduleError, match="float32x4"):
        te.atan(tir.const(1, "float32x4"))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
def test_popcount(dtype):
    data = np.random.default_rng(0).integers(0, 256, (19, np.dtype(dtype).itemsize), "uint8")
    data[0] = 255
    equal(elementwise(te.popcount, data.view(dtype)[:, 0]), np.unpackbits(data, 1).sum(1))


def test_exp10_and_ceildiv():
    x = np.arange(-7, 8, dtype="int32")
    np.testing.assert_allclose(elementwise(tir.exp10, x), 10.0**x, rtol=1e-6)
    equal(elementwise(lambda x: tir.ceildiv(x, 3), x), np.ceil(x / 3))
    assert te.placeholder((tir.ceildiv(10, 4),)).shape == (3,)
