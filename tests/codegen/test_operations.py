"""Every exact operation and conversion of every dtype, against its meaning in NumPy."""

import functools
import itertools

import numpy as np
import pytest

from tests.support.floats import assert_identical, division_operands
from tests.support.loops import elementwise
from tests.support.native import Native
from tests.support.processors import LEVELS
from treadle.ir import expr as ex
from treadle.ir import meanings
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.interpreter import Interpreter
from treadle.ir.operations import OPERATIONS

#: Each target meets a vector, and the host also scalars and a length that is no power of two.
SHAPES = [*zip(LEVELS, (4, 8, 16, 4), strict=False), ("cpu", 1), ("cpu", 3)]
#: The Vector Engine spells every vector operation out for itself.
SHAPES += [("ve", 37)]


def samples(dtype):
    rng = np.random.default_rng(0)
    if dtype.is_float:
        edges = [
            0,
            -0.0,
            0.5,
            1.5,
            -2.5,
            1,
            -1,
            255.5,
            65519,
            65520,
            3e-8,
            6e-5,
            1 + 2**-11 + 2**-40,
        ]
        large = [2.0**31, -(2.0**31) - 300, 2.0**32, 2.0**63, 2.0**64, np.inf, -np.inf, np.nan]
        return meanings.cast(np.array([*edges, *large, *rng.normal(0, 50, 3)]), dtype)
    if dtype is DType.bool_:
        return np.array([False, True])
    width = 8 * dtype.size
    small = np.array([0, 1, -1, 2, 3, -3, 7, -7, width - 1, width, 100]).astype(dtype.numpy)
    others = rng.integers(dtype.lowest, dtype.highest, 5, dtype.numpy)
    return np.concatenate([small, np.array([dtype.lowest, dtype.highest], dtype.numpy), others])


def run(computations, inputs, target, lanes, math="strict"):
    """Gives the inputs, filled up to whole vectors, and the outputs."""
    inputs = [np.resize(each, len(each) + -len(each) % lanes) for each in inputs]
    function = elementwise(computations, [DType.of(each) for each in inputs], lanes)
    results = function.parameters[1 + len(inputs) :]
    outputs = [np.zeros(len(inputs[0]), each.type.dtype.numpy) for each in results]
    Native([function], target, math).call("run", len(inputs[0]) // lanes, *inputs, *outputs)
    return inputs, outputs


def assert_same(found, expected, what):
    if DType.of(found).is_float:
        found, expected = (meanings.cast(each, DType.f64) for each in (found, expected))
    np.testing.assert_array_equal(found, expected, err_msg=str(what))


@pytest.mark.parametrize(("target", "lanes"), SHAPES)
@pytest.mark.parametrize("dtype", DType, ids=str)
def test_exact_operations(dtype, target, lanes):
    names = [
        name
        for name, each in OPERATIONS.items()
        if dtype in each.dtypes and each.arity < 3 and not each.approximate
    ]
    computations = [lambda *xs, n=name: ex.apply(n, *xs[: OPERATIONS[n].arity]) for name in names]
    pairs = [grid.ravel() for grid in np.meshgrid(samples(dtype), samples(dtype))]
    select = lambda a, b: ex.select(ex.apply("lt", a, b), a, b)  # noqa: E731
    (a, b), (selected, *outputs) = run([select, *computations], pairs, target, lanes)
    assert_same(selected, np.where(meanings.apply("lt", a, b), a, b), "select")
    for name, found in zip(names, outputs, strict=True):
        assert_same(found, meanings.apply(name, *(a, b)[: OPERATIONS[name].arity]), name)


@pytest.mark.parametrize(("target", "lanes"), [SHAPES[0], ("cpu", 1), SHAPES[-1]])
@pytest.mark.parametrize("dtype", [DType.f32, DType.f64], ids=str)
def test_remainders_of_floats_are_exact(dtype, target, lanes):
    meanings = {"rem": np.fmod, "mod": np.mod, "floordiv": np.floor_divide}
    computations = [functools.partial(ex.apply, name) for name in meanings]
    inputs, outputs = run(
        computations, division_operands(dtype.numpy, 20000), target, lanes, "fast"
    )
    for (name, meaning), found in zip(meanings.items(), outputs, strict=True):
        with np.errstate(all="ignore"):
            assert_identical(found, meaning(*inputs), name)


@pytest.mark.parametrize(("target", "lanes"), SHAPES)
@pytest.mark.parametrize("dtype", DType, ids=str)
def test_conversions(dtype, target, lanes):
    computations = [functools.partial(ex.convert, dtype=to) for to in DType]
    [x], outputs = run(computations, [samples(dtype)], target, lanes)
    for to, found in zip(DType, outputs, strict=True):
        assert_same(found, meanings.cast(x, to), to)


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize("dtype", [DType.f16, DType.bf16], ids=str)
def test_every_16_bit_float_and_every_tie_converts(dtype, target):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    _, [wide] = run([lambda x: ex.convert(x, DType.f32)], [every], target, 8)
    assert_same(wide, meanings.cast(every, DType.f32), "widened")
    with np.errstate(all="ignore"):
        ties = wide[:-1] / 2 + wide[1:] / 2
        near = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    [x], [narrow] = run([lambda x: ex.convert(x, dtype)], [near], target, 8)
    assert_same(narrow, meanings.cast(x, dtype), "narrowed")


@pytest.mark.parametrize("dtype", [DType.i8, DType.u32, DType.i64, DType.f16, DType.f32], ids=str)
def test_a_constant_on_either_side(dtype):
    """Constants take shorter code, which must still get the edges right."""
    if dtype.is_float:
        cases = list(itertools.product(["min", "max", "add"], [0, 0.1, np.nan, -1e39]))
    else:
        cases = list(itertools.product(["div", "mod", "floordiv", "shr"], [0, -1, 3, 64]))
    computations = [
        lambda x, n=name, c=number, step=step: ex.apply(n, *(x, c)[::step])
        for name, number in cases
        for step in (1, -1)
    ]
    [x], outputs = run(computations, [samples(dtype)], "cpu", 4)
    expected = [np.empty_like(each) for each in outputs]
    Interpreter([elementwise(computations, [dtype], 4)]).call("run", len(x) // 4, x, *expected)
    for position, pair in enumerate(zip(outputs, expected, strict=True)):
        assert_same(*pair, cases[position // 2])


@pytest.mark.parametrize("dtype", [DType.f16, DType.bf16, DType.f32, DType.f64], ids=str)
def test_fma_and_math_functions_of_every_float(dtype):
    inputs = list(meanings.cast(np.random.default_rng(0).uniform(0.5, 2, (3, 64)), dtype))
    _, (fused, grown) = run([ex.fma, lambda *xs: ex.apply("exp", xs[0])], inputs, "cpu", 8)
    tolerance = {"f16": 1e-3, "bf16": 8e-3, "f32": 3e-7, "f64": 5e-16}[str(dtype)]
    a, b, c = (each.astype(np.float64) for each in inputs)
    np.testing.assert_allclose(fused.astype(np.float64), a * b + c, rtol=tolerance)
    np.testing.assert_allclose(grown.astype(np.float64), np.exp(a), rtol=tolerance)


@pytest.mark.parametrize("lanes", [2, 7, 16])
@pytest.mark.parametrize("dtype", [DType.bool_, DType.i8, DType.u64, DType.f16, DType.f32], ids=str)
def test_reductions_across_lanes(dtype, lanes):
    names = [name for name in ("add", "mul", "min", "max") if dtype in OPERATIONS[name].dtypes]
    x = meanings.cast(np.random.default_rng(0).choice([0, 1, 1, 1, 2, -1], (32, lanes)), dtype)
    if dtype.is_float:
        x[np.arange(lanes), np.arange(lanes)] = np.nan
    computations = [functools.partial(ex.reduce_lanes, name) for name in names]
    _, outputs = run(computations, [x.ravel()], "cpu", lanes)
    for name, found in zip(names, outputs, strict=True):
        assert_same(found[:32], meanings.MEANINGS[name].reduce(x, axis=1, dtype=x.dtype), name)


def test_strict_math_does_not_fuse():
    x = np.full(8, 1 + 2.0**-12, np.float32)
    _, [found] = run([lambda x: ex.sub(ex.mul(x, x), 1)], [x], "cpu", 8)
    assert_same(found, x * x - 1, "x * x - 1")


def test_reinterpreting_keeps_the_bytes():
    x = np.arange(16, dtype=np.uint8) % 3 == 0
    as_words = lambda x: ex.reinterpret(x, ir.Type(DType.u32, 2))  # noqa: E731
    _, (words, back) = run([as_words, lambda x: ex.reinterpret(as_words(x), x.type)], [x], "cpu", 8)
    assert_same(words[:4], x.view(np.uint32), "words")
    assert_same(back, x, "bools")
