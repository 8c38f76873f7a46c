"""Matrices in blocks: their rows, and rounding to them."""

import numpy as np
import pytest

from tests.support.blocks import FORMATS, random_matrix
from tests.support.graphs import normal
from treadle.errors import ModelError
from treadle.graph.blocks import concatenate, halves
from treadle.graph.rounding import converted


@pytest.mark.parametrize("name", ["q4_k", "nbits4", "bf16"])
def test_rows_are_joined_and_chosen(name):
    parts = [random_matrix(FORMATS[name], rows, 300)[0] for rows in (5, 1, 9)]
    joined, whole = concatenate(parts), np.concatenate([each.decode() for each in parts])
    for rows in (slice(None), range(3, 7), np.array([14, 0, 5, 6, 0, 2])):
        np.testing.assert_array_equal(joined.take(rows).decode(), whole[rows])


def test_unlike_rows_are_not_joined():
    with pytest.raises(ModelError, match="32 of int4/32 and 32 of int8/32"):
        concatenate([random_matrix(FORMATS[name], 2, 32)[0] for name in ("q4_0", "q8_0")])


@pytest.mark.parametrize("size", [1, 1e-20, 1e20])
@pytest.mark.parametrize(("choice", "error"), [("q4", 0.083), ("q8", 0.007), ("bf16", 0.002)])
def test_the_error_of_rounding_is_the_same_at_any_size(choice, error, size):
    weights = normal(40, 1000) * np.float32(size)
    weights[3] = 0
    difference = (converted(weights, choice, "w").decode() - weights).astype(np.float64)
    assert np.linalg.norm(difference) < error * np.linalg.norm(weights.astype(np.float64))
    assert not difference[3].any()


def test_halves_are_rounded_as_their_values_are():
    weights = normal(4, 64, dtype=np.float16)
    rounded = [converted(each, "q4", "w").decode() for each in (weights, halves(weights))]
    np.testing.assert_array_equal(*rounded)


@pytest.mark.parametrize(("choice", "number"), [("f16", 1e5), ("q8", np.inf), ("q4", np.nan)])
def test_a_weight_that_a_format_cannot_hold_is_refused(choice, number):
    weights = normal(4, 64)
    weights[2, 7] = number
    with pytest.raises(
        ModelError, match=f"weights of layer hold {number:g}, which {choice} cannot"
    ):
        converted(weights, choice, "layer").decode()
