"""The random operators: their distributions, and when their numbers repeat."""

import math

import numpy as np
import pytest

import treadle
from tests.frontends.onnx.engines import compiled, evaluated
from tests.frontends.onnx.texts import parse

COUNT = 100_000
X = {"x": np.zeros(COUNT, "f")}


def assert_follows(samples, distribution):
    """Kolmogorov and Smirnov's test, at a level that chance reaches once in 10^9."""
    found = np.vectorize(distribution)(np.sort(samples.ravel()).astype("d"))
    assert abs(found - np.arange(samples.size) / samples.size).max() < 3.3 / samples.size**0.5


def assert_independent(*rows):
    assert abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 6.5 / len(rows[0]) ** 0.5


def test_normal_numbers_differ_between_nodes_runs_and_neighbours():
    graph = """(float[n] x) => (y, z) {
        y = RandomNormalLike<mean=2.0, scale=3.0>(x)
        z = RandomNormalLike<mean=2.0, scale=3.0>(x) }"""
    run = compiled(parse(graph))
    rows = [*run(X).values(), *run(X).values()]
    assert_follows(rows[0], lambda x: (1 + math.erf((x - 2) / 3 / 2**0.5)) / 2)
    assert_independent(*rows, np.roll(rows[0], 1))


@pytest.mark.parametrize(("code", "dtype"), [(1, "f4"), (10, "f2"), (11, "f8")])
def test_uniform_numbers_stay_below_their_limit(code, dtype):
    graph = f"() => (y) {{ y = RandomUniform<shape=[100, 1000], dtype={code}, high=4.0>() }}"
    (y,) = compiled(parse(graph))({}).values()
    assert (y.dtype, y.shape) == (dtype, (100, 1000)) and 0 <= y.min() < y.max() < 4
    assert_follows(y, lambda x: x / 4)


def test_a_seed_repeats_the_series_of_runs_also_when_saved(tmp_path):
    module = treadle.compile(parse("(float[n] x) => (y) { y = RandomUniformLike<seed=7.0>(x) }"))
    module.save(tmp_path / "m.trd")
    again = treadle.load(tmp_path / "m.trd", threads=1)
    first, second = ([each.run(X)["y"] for _ in range(2)] for each in (module, again))
    np.testing.assert_array_equal(first, second)
    assert_independent(*first)


def test_a_caller_may_say_which_run_it_is():
    proto = parse("() => (y) { y = RandomNormal<shape=[999]>() }")
    inputs = {"treadle.random": np.array([-5, 2])}
    found, expected = (engine(proto)(inputs)["y"] for engine in (compiled, evaluated))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_each_step_of_a_loop_draws_anew():
    graph = """(float[n] x) => (y) <int64 steps = {3}> {
        y = Loop(steps, "") <body = b (int64 i, bool c) => (bool c, float[] row) {
            row = RandomUniformLike<seed=1.0>(x) }> }"""
    assert_independent(*compiled(parse(graph))(X)["y"])


def test_choices_follow_their_chances():
    graph = f"""(float[n, 4] p) => (hits, classes) {{
        hits = Bernoulli<dtype=9>(many)  many = Tile(p, counts)
        counts = Constant<value_ints=[{COUNT}, 1]>()
        logits = Log(p)  classes = Multinomial<sample_size={COUNT}>(logits) }}"""
    p = np.float32([[0.1, 0, 0.6, 0.3], [0, 0, 1, 0]])
    hits, classes = compiled(parse(graph))({"p": p}).values()
    assert (hits.dtype, classes.dtype) == (bool, np.int32)
    for found in hits.reshape(COUNT, 2, 4), classes.T[:, :, None] == np.arange(4):
        assert (abs(found.mean(0) - p) <= 6.5 * np.sqrt(p * (1 - p) / COUNT)).all()
