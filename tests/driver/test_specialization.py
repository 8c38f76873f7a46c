"""Models whose graph depends on what a call gives."""

import numpy as np
import pytest

import treadle
from tests.frontends.onnx.texts import ints, parse
from tests.support.graphs import normal
from treadle.driver import compiler

AXES = """(float[2, n] x, int64[?] axes, int64 along) => (y) {
    sums = CumSum(x, along)  y = ReduceMax<keepdims=0>(sums, axes) }"""


def test_an_input_that_decides_a_rank_is_bound_at_each_call(monkeypatch):
    module, x = treadle.compile(parse(AXES)), normal(2, 3)
    assert [info.name for info in module.inputs] == ["x", "axes", "along"]

    def run(x, axes, along):
        (y,) = module.run({"x": x, "axes": ints(*axes), "along": np.int64(along)}).values()
        np.testing.assert_allclose(y, x.cumsum(along).max(axes), rtol=1e-6, strict=True)

    run(x, (0,), 1)
    run(x, (0, -1), 0)
    monkeypatch.setattr(compiler, "build", lambda *_: pytest.fail("it was compiled again"))
    run(normal(2, 5), (0,), 1)
    with pytest.raises(treadle.InputError, match="no array was given for 'along'"):
        module.run({"x": x, "axes": ints(0)})


def test_such_a_model_cannot_be_saved(tmp_path):
    with pytest.raises(treadle.ModelError, match="depends on the input 'along'"):
        treadle.compile(parse(AXES)).save(tmp_path / "model.trd")
    assert not list(tmp_path.iterdir())


def test_an_axis_that_depends_on_a_large_input_is_computed_first():
    graph = "(float[999] x) => (y) { axis = ArgMax(x)  y = Unsqueeze(x, axis) }"
    module = treadle.compile(parse(graph))
    for axis in (0, 1):
        x = np.eye(999, dtype="f")[axis]
        np.testing.assert_array_equal(
            module.run({"x": x})["y"], np.expand_dims(x, axis), strict=True
        )


def test_an_initializer_can_be_overridden_and_an_input_can_be_an_output(tmp_path):
    graph = "(float[2] x, float[2] w = {2, 3}) => (y, x, w) { y = Mul(x, w) }"
    module, x, w = treadle.compile(parse(graph)), normal(2), normal(2, seed=1)
    module.save(tmp_path / "model.trd")
    for each, given in (
        (module, {}),
        (module, {"w": w}),
        (treadle.load(tmp_path / "model.trd"), {}),
    ):
        results, used = each.run({"x": x, **given}), given.get("w", np.float32([2, 3]))
        np.testing.assert_array_equal(list(results.values()), [x * used, x, used])
        assert not np.shares_memory(results["x"], x)
