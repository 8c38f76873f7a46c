"""A GPU checks indices late. The simulator faults if a kernel meanwhile leaves its tensors."""

import itertools

import numpy as np
import pytest

from tests.support.graphs import artifact_of, assert_close, model_of, normal, runners
from treadle.errors import InputError
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.graph.ops.indexing import checked_indices
from treadle.reports.trace import trace_launches


def chained(x, ids):
    """The second gather's indices come from the first."""
    return ops.softmax(ops.gather(x, ops.gather(ids, ids, 0), 0), axis=1)


def scattered(x, ids):
    return ops.scatter(x, checked_indices(ids, x.shape[0]), ops.gather(x, ids, 0))


def sized_by_data(x, ids):
    return ops.true_positions(ops.less(ops.gather(x, ids, 0), 0))


@pytest.mark.parametrize(
    ("function", "rows", "is_late"),
    [(chained, 3, True), (chained, "n", False), (scattered, 3, False), (sized_by_data, 3, False)],
)
def test_a_bad_index_is_reported_and_never_used(function, rows, is_late):
    """A table that may be empty has no row to clip to."""
    good = {"x0": normal(3, 4), "x1": np.array([2, -3, 1])}
    model = model_of(function, (rows, 4), good["x1"])
    [run] = runners(artifact := artifact_of(model, "sm_80"))
    assert_close(run(good)["y0"], evaluate(model, good)["y0"])
    for bad in (3, -4, 1 << 62):
        with pytest.raises(InputError, match=f"index {bad} is out of range"):
            run(good | {"x1": np.array([0, bad, 1])})
    kinds = (step["kind"] for step in trace_launches(artifact, good)["steps"])
    assert ([kind for kind, _ in itertools.groupby(kinds)] == ["launch", "read"]) == is_late
