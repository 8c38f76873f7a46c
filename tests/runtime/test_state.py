"""State: tensors that outlive a call, which the caller owns and the graph updates."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import treadle
from tests.support.decoders import Layer
from tests.support.graphs import artifact_of, model_of, normal
from tests.support.processors import is_native
from treadle import InputError, Module
from treadle.graph import nodes as g
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.targets import parse_target

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format2.trd"


def totals():
    """Adds x0 to the state x2, and gives the old total's row x1, whose index is checked."""

    def step(x, row, total):
        return ops.add(total, x), ops.gather(total, row, 0)

    model = model_of(step, ("n", "m"), np.zeros((), np.int64), ("n", "m"))
    return replace(model, state=(("x2", "y0"),))


def given(x, row=0):
    return {"x0": x, "x1": np.array(row)}


@pytest.fixture(scope="module", params=[("cpu", None), ("sm_80", "sim:check")], ids=["cpu", "gpu"])
def module(request):
    target, device = request.param
    return Module(artifact_of(totals(), target), device=device)


def test_each_state_keeps_its_own_total(module):
    assert [
        [x.name for x in side] for side in (module.inputs, module.state_tensors, module.outputs)
    ] == [["x0", "x1"], ["x2"], ["y1"]]
    x, first, second = normal(2, 3), module.state(n=2, m=3), module.state(n=2, m=3)
    for count in range(3):
        assert_array_equal(module.run(given(x, 1), state=first)["y1"], count * x[1])
    module.run(given(x), state=second)
    assert_array_equal(first["x2"], x + x + x)
    assert_array_equal(second["x2"], x)


def test_a_call_that_fails_leaves_the_state(module):
    x, state = normal(2, 3), module.state(n=2, m=3)
    state["x2"] = x
    with pytest.raises(InputError, match="index 5 is out of range"):
        module.run(given(x, 5), state=state)
    with pytest.raises(InputError, match="'m' is 4 in the inputs, but 3 in the state"):
        module.run(given(normal(2, 4)), state=state)
    with pytest.raises(treadle.Error, match="out of memory"):
        state.resize(n=1 << 61)
    assert_array_equal(state["x2"], x)


def test_resizing_keeps_what_overlaps_and_adds_zeros(module):
    expected, state = normal(3, 400_000), module.state(n=3, m=400_000)
    state["x2"] = expected
    for n, m in (4, 400_000), (5, 500_001), (2, 7), (0, 7), (1, 2):
        state.resize(n=n, m=m)
        kept = expected[:n, :m]
        expected = np.pad(kept, [(0, n - kept.shape[0]), (0, m - kept.shape[1])])
        assert_array_equal(state["x2"], expected)
        assert state.sizes == {"n": n, "m": m}
        assert 0 <= state.nbytes - expected.nbytes < 256


def test_calls_on_one_state_take_turns(module):
    ones, state = np.ones((1, 2000), np.float32), module.state(n=1, m=2000)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: module.run(given(ones), state=state), range(40)))
    assert_array_equal(state["x2"], 40 * ones)


def test_misuse_is_named():
    module, x = Module(artifact_of(totals())), normal(1, 1)
    plain, state = Module(artifact_of(model_of(ops.neg, x))), module.state(n=1, m=1)
    for message, action in {
        "was given none": lambda: module.run(given(x)),
        "not be a dict": lambda: module.run(given(x), state={}),
        "cannot take out": lambda: module.run(given(x), out={}, state=state),
        "'m' is open": lambda: module.state(n=1),
        "no dimension 'k'": lambda: state.resize(k=1),
        "at least 0, not -1": lambda: state.resize(n=-1),
        "no tensor 'x0'": lambda: state["x0"],
        r"has shape \[2, 1\]": lambda: state.__setitem__("x2", normal(2, 1)),
        "cannot be copied": lambda: copy.copy(state),
        "keeps no state": plain.state,
        "another module's": lambda: plain.run({"x0": x}, state=state),
    }.items():
        with pytest.raises(InputError, match=message):
            action()


def appended(cache, row, slot):
    places = [ops.constant(np.array([n])) for n in (0, slot)]
    return ops.emit(g.Append(), [cache, *places, row], cache.dtype, cache.shape)


def first_row(cache):
    return ops.pick(cache, 2, 0)


@pytest.mark.parametrize(
    "step",
    [
        lambda x, a, b: (b, a, x),
        lambda x, a, b: (a, appended(appended(b, x, 0), ops.neg(x), 1), x),
        lambda x, a, b: (appended(a, x, 0), b, a),
        lambda x, a, b: (new := appended(a, x, 0), new, ops.add(new, a)),
        lambda x, a, b: (appended(a, ops.flip(first_row(a), 2), 0), appended(a, x, 1), x),
        lambda x, a, b: (appended(a, ops.flip(first_row(a), 2), 0), b, appended(ops.neg(b), x, 1)),
        lambda x, a, b: (a, b, appended(b, x, 1)),
    ],
    ids=["swap", "twice", "old is output", "old is read", "fork", "from itself", "not kept"],
)
def test_no_update_in_place_is_seen_too_early(step):
    arrays = {f"x{n}": normal(1, 2, *[3] * min(n, 1), 40, seed=n) for n in range(3)}
    model = replace(model_of(step, *arrays.values()), state=(("x1", "y0"), ("x2", "y1")))
    module, expected = Module(artifact_of(model)), evaluate(model, arrays)
    state = module.state()
    state["x1"], state["x2"] = arrays["x1"], arrays["x2"]
    assert_array_equal(module.run({"x0": arrays["x0"]}, state=state)["y2"], expected["y2"])
    assert_array_equal(state["x1"], expected["y0"])
    assert_array_equal(state["x2"], expected["y1"])


def test_a_cache_is_never_copied():
    """Its pages take no memory until they are written."""
    layer = Layer()
    module = Module(artifact_of(layer.model()))
    state, places = module.state(pages=1 << 15), np.array([0])
    inputs = {"positions": places, "sequences": places, "table": np.array([[9]])}
    before = resident_bytes()
    module.run({"x": normal(1, layer.width, layer.size), **inputs}, state=state)
    assert resident_bytes() - before < state.nbytes // 16


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.skipif(not is_native(parse_target("x86-64-v2")), reason="its code is for x86-64")
def test_an_artifact_of_format_2_still_runs():
    module, x = treadle.load(FIXTURE), normal(2, 3)
    state = module.state(n=2, m=3)
    module.run(given(x), state=state)
    assert_array_equal(module.run(given(x, 1), state=state)["y1"], x[1])
