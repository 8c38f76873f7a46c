"""Index arithmetic at the ends of the 64-bit range, against Python's integers."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.ir import test_index
from tests.support.schedules import quick_build
from treadle import te, tir
from treadle.ir import index, intervals, sizes
from treadle.ir.index import Derived, Symbol

LOWEST, HIGHEST = intervals.INT64
ENDS = LOWEST, LOWEST + 1, LOWEST + 6, -(2**62), -1, 0, 1, 2**62, HIGHEST - 6, HIGHEST - 1, HIGHEST
A, B, N = Symbol("a", low=None), Symbol("b", low=None), Symbol("n", low=1)
POINTS = [
    dict(zip((A, B, N), each, strict=True))
    for each in itertools.product(ENDS, ENDS[::2], (1, 7, index.MOST_SIZE))
]
ON_INTEGERS = test_index.ON_INTEGERS | {"ceildiv": lambda a, b: -(-a // b)}
ON_INDICES = test_index.ON_INDICES | {"ceildiv": index.ceildiv}

divisors = st.sampled_from([2, 3, 7, 8, 2**40, 2**62, HIGHEST, N])
trees = st.recursive(
    st.sampled_from([A, A, B, N, -3, -1, 1, 2, 4, 8, 2**40, 2**62, LOWEST, HIGHEST]),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "//", "%", "ceildiv"]), inner, divisors)
    ),
    max_leaves=5,
)
seeded = settings(max_examples=3 * settings().max_examples)


def simplified(tree):
    return ON_INDICES[tree[0]](*map(simplified, tree[1:])) if isinstance(tree, tuple) else tree


def exact(tree, point):
    """None if the source itself overflows."""
    if not isinstance(tree, tuple):
        return point.get(tree, tree)
    operands = [exact(side, point) for side in tree[1:]]
    result = None if None in operands else ON_INTEGERS[tree[0]](*operands)
    return result if result is not None and LOWEST <= result <= HIGHEST else None


def in_64_bits(expression, point):
    """As generated code computes it."""

    def atom_value(atom):
        if isinstance(atom, sizes.Named):
            return in_64_bits(atom.definition, point)
        if not isinstance(atom, Derived):
            return point[atom]
        left, right = in_64_bits(atom.left, point), in_64_bits(atom.right, point)
        return ON_INTEGERS.get(atom.kind, operator.floordiv)(left, right)

    value = intervals.of_polynomial(index.terms_of(expression), lambda a: (atom_value(a),) * 2)[0]
    return intervals.wrapped(value)


def defined_points(tree):
    found = [(point, value) for point in POINTS if (value := exact(tree, point)) is not None]
    assume(found)
    return found


@seeded
@given(trees)
def test_simplifying_adds_no_overflow(tree):
    points, expression = defined_points(tree), simplified(tree)
    low, high = index.range_of(expression)
    for point, expected in points:
        assert in_64_bits(expression, point) == expected
        assert low <= expected <= high


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda a, b: tir.ceildiv(a, 7), lambda a, b: -(-a // 7)),
        (lambda a, b: (a - b) // 3, lambda a, b: (a - b) // 3 if a * b >= 0 else None),
        (lambda a, b: a // 2**40 // 2**40, lambda a, b: a // 2**80),
        (lambda a, b: te.min(a, b) % 10, lambda a, b: min(a, b) % 10),
        (lambda a, b: (a <= b).astype("int64"), operator.le),
        (lambda a, b: (a > b).astype("int64"), operator.gt),
    ],
)
def test_a_kernel_s_arguments_may_be_any_int64(function, reference):
    a, b = te.var("a", "int64"), te.var("b", "int64")
    Y = te.compute((1,), lambda _: function(a, b))
    kernel, y = quick_build(te.create_schedule(Y.op), [a, b, Y]), np.zeros(1, np.int64)
    for pair in itertools.product(ENDS, ENDS):
        kernel(*pair, y)
        if (expected := reference(*pair)) is not None and pair != (0, LOWEST):
            assert y[0] == expected, pair


def test_a_reduction_s_limit_may_be_any_int64():
    limit, k = te.var("limit", "int64"), te.reduce_axis((0, 10))
    Y = te.compute((1,), lambda _: te.sum(k, axis=k, where=k <= limit))
    kernel, y = quick_build(te.create_schedule(Y.op), [limit, Y]), np.zeros(1, np.int32)
    for each in (*ENDS, 4):
        kernel(each, y)
        assert y[0] == sum(n for n in range(10) if n <= each)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint64"])
def test_a_quotient_of_data_rounds_up_at_the_ends_of_its_type(dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, limits.min + 1, 0, 1, 7, limits.max], dtype)
    X = te.placeholder(x.shape, dtype)
    Y = te.compute(x.shape, lambda i: tir.ceildiv(X[i], te.const(7, dtype)))
    quick_build(te.create_schedule(Y.op), [X, Y])(x, y := np.zeros_like(x))
    assert y.tolist() == [-(-each // 7) for each in x.tolist()]
