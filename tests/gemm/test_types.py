"""Complex numbers, packed bytes, 8-bit floats and tables of pointers, called from NumPy."""

import ml_dtypes
import numpy as np
import pytest

from treadle import InputError, gemm

F8, B8 = ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz


@pytest.fixture(scope="module")
def simulated(other_types):
    return gemm.load(other_types, device="sim")


def numbers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, (*shape, 2)).astype(np.float32)


@pytest.mark.parametrize("trans_a", [False, True, "C"])
def test_complex_numbers_in_a_batch_of_pointers(simulated, trans_a):
    a, b, c = (numbers(*each).view(np.complex64)[..., 0] for each in ((3, 9, 9), (9, 5), (9, 5)))
    left = {False: a, True: a.mT, "C": a.mT.conj()}[trans_a]
    found = simulated.gemm(a, b, c, 1 - 2j, 3j, trans_a)
    np.testing.assert_array_equal(found, (1 - 2j) * left @ b + 3j * c, strict=True)


def test_packed_bytes_of_any_depth(simulated):
    a, b = (30 * numbers(*each)[..., 0].astype(np.int8) for each in ((5, 10), (10, 7)))
    np.testing.assert_array_equal(simulated.gemm(a, b), a.astype(np.int32) @ b, strict=True)


def test_every_product_of_two_8_bit_floats_is_rounded_right(simulated):
    codes = np.arange(256, dtype=np.uint8)
    a, b = codes.view(F8)[:, None], codes.view(B8)[None]
    exact = a.astype(np.float64) * b.astype(np.float64) * 1.125
    found = simulated.gemm(a, b, alpha=1.125)
    np.testing.assert_array_equal(found.view("u1"), exact.clip(-57344, 57344).astype(B8).view("u1"))


def test_stochastic_rounding_is_right_on_average(simulated):
    ones = np.ones((100, 1), F8)
    first, again, other = (simulated.gemm(ones, ones.T, alpha=1.03125, seed=n) for n in (1, 1, 2))
    assert set(first.astype(float).flat) == {1, 1.125}
    assert first.astype(float).mean() == pytest.approx(1.03125, abs=0.002)
    assert (first == again).all() and (first != other).any()
    with pytest.raises(InputError, match=r"only .*float8_e4m3fnuz to float8_e4m3fnuz with a seed"):
        simulated.gemm(ones, ones.T)
