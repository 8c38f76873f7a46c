"""The error bounds of the math functions, which docs/precision.md lists."""

import functools
import itertools

import numpy as np
import pytest

from tests.support.loops import elementwise
from tests.support.native import Native
from tests.support.processors import LEVELS
from treadle.ir import expr as ex
from treadle.ir import meanings
from treadle.ir.dtypes import DType
from treadle.ir.operations import OPERATIONS
from treadle.targets import parse_target

VARIANTS = [
    ("fast", DType.f32),
    ("default", DType.f32),
    ("strict", DType.f32),
    ("default", DType.f64),
]

#: For each variant: an int counts ulps, and a float is an absolute error over max(1, |x|).
BOUNDS = {
    "exp": (200, 2, 2, 2),
    "exp_flush": (4e-6, 2e-7, 2, 2),
    "expm1": (500, 3, 3, 3),
    "log": (2, 2, 2, 2),
    "log1p": (2, 2, 2, 2),
    "pow": (1, 1, 1, 2),
    "sin": (1, 1, 1, 8),
    "cos": (1, 1, 1, 8),
    "tanh": (400, 4, 4, 4),
    "erf": (60, 3, 3, 3),
    "sigmoid": (200, 3, 3, 4),
    "gelu": (1e-5, 3e-7, 8, 8),
    "gelu_tanh": (5e-5, 1e-6, 2e-7, 4e-16),
}


def samples(dtype):
    """Special values, numbers of every size, and many where the functions do most."""
    info, rng = np.finfo(dtype.numpy), np.random.default_rng(0)
    special = [0, 1, 2, 3, 0.5, 64, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    # The last is the f64 that is nearest to a multiple of pi / 2.
    turns = [*(np.arange(1, 64) * np.pi / 2), 6381956970095103 * 2.0**797]
    exponents = rng.uniform(info.minexp - info.nmant, info.maxexp, 4000)
    spans = [rng.uniform(0, limit, 4000) for limit in (1.5, 7, 1.1 * np.log(info.max))]
    near_one = 1 + rng.normal(size=1000) * 2.0 ** rng.uniform(-info.nmant, -1, 1000)
    sizes = np.concatenate([special, turns, 2.0**exponents, *spans, near_one])
    return meanings.cast(np.concatenate([sizes, -sizes]), dtype), [
        *special,
        *(-np.array(special)),
    ]


def arguments(name, dtype):
    x, special = samples(dtype)
    if name == "exp_flush":
        return [x[~(x > 0)]]
    if name != "pow":
        return [x]
    rng = np.random.default_rng(1)
    with np.errstate(all="ignore"):
        y = rng.uniform(-1.1, 1.1, len(x)) * np.log(np.finfo(x.dtype).max) / np.log(abs(x))
    y[::2] = np.round(y[::2])
    pairs = np.array(list(itertools.product(special, repeat=2))).T
    return [meanings.cast(np.append(*each), dtype) for each in zip((x, y), pairs, strict=True)]


@functools.cache
def case(name, dtype):
    """The arguments, and the results with more digits than the dtype has."""
    inputs = [np.resize(each, len(each) + -len(each) % 48) for each in arguments(name, dtype)]
    with np.errstate(all="ignore"):
        wide = [each.astype(np.longdouble) for each in inputs]
        exact = np.asarray(meanings.MEANINGS[name](*wide), np.longdouble)
        if name == "gelu":
            # The meaning rounds its argument to f64, which the steep tail magnifies.
            z = -wide[0] / np.sqrt(np.longdouble(2))
            slope = -wide[0] / np.sqrt(np.pi) * np.exp(-z * z)
            missed = np.nan_to_num(slope * (z - (-wide[0] / np.sqrt(2)).astype(np.float64)))
            exact = np.where(missed == 0, exact, exact + missed)
    return inputs, exact


def largest_error(name, dtype, target, math, lanes, in_ulps):
    inputs, exact = case(name, dtype)
    function = elementwise([functools.partial(ex.apply, name)], [dtype] * len(inputs), lanes)
    x, found = inputs[0], np.empty_like(inputs[0])
    Native([function], target, math).call("run", len(x) // lanes, *inputs, found)
    info = np.finfo(x.dtype)
    with np.errstate(all="ignore"):
        nearest = exact.astype(x.dtype)
        # At minus infinity GELU's formula gives NaN, and the quick form gives its limit.
        is_limit = name.startswith("gelu") & (x == -np.inf) & (abs(found) < 1e-7)
        is_special = ~np.isfinite(nearest) & ~is_limit
        np.testing.assert_array_equal(found[is_special], nearest[is_special])
        if in_ulps:
            is_zero = (exact == 0) & (x == 0)
            np.testing.assert_array_equal(np.signbit(found[is_zero]), np.signbit(exact[is_zero]))
        unit = (
            np.spacing(np.minimum(abs(nearest), info.max / 2)) if in_ulps else np.maximum(1, abs(x))
        )
        error = np.where(found == nearest, 0, abs(found - exact) / unit)
    may_flush = (name == "sigmoid") & (exact < info.tiny) & (found == 0)
    return error[np.isfinite(nearest) & ~may_flush].max()


def test_every_approximate_operation_has_a_bound():
    assert BOUNDS.keys() == {name for name, each in OPERATIONS.items() if each.approximate}


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize("name", BOUNDS)
def test_error_is_within_its_bound(name, target):
    for (math, dtype), bound in zip(VARIANTS, BOUNDS[name], strict=True):
        lanes = parse_target(target).vector_bytes // dtype.size
        error = largest_error(name, dtype, target, math, lanes, isinstance(bound, int))
        assert error <= bound, (math, dtype)


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("name", BOUNDS)
def test_any_number_of_lanes_will_do(name, lanes):
    bound = BOUNDS[name][1]
    assert largest_error(name, DType.f32, "cpu", "default", lanes, isinstance(bound, int)) <= bound


@pytest.mark.parametrize("target", LEVELS)
def test_exp_flush_is_exact_at_both_ends(target):
    x = np.resize(np.float32([0, -0.0, -64.001, -87.5, -100, -1e9, -3e38, -np.inf]), 16)
    found = np.empty_like(x)
    function = elementwise([functools.partial(ex.apply, "exp_flush")], [DType.f32], 16)
    Native([function], target).call("run", 1, x, found)
    np.testing.assert_array_equal(found, x == 0)
