import numpy as np
import pytest

from tests.frontends.onnx.texts import parse
from tests.support.graphs import artifact_of, assert_close, engines, normal
from treadle.errors import Error, InputError
from treadle.frontends.onnx.importer import import_model
from treadle.plan import host
from treadle.reports.describe import arena_for

PAIRS = """(float[n] x, bool outer, bool inner) => (y) <int64[1] one = {1}> {
    kept = Softmax(x)
    chosen = If(outer) <
        then_branch = a() => (p) {
            before = Softmax(kept)
            middle = If(inner) <
                then_branch = b() => (q) {
                    column = Unsqueeze(before, one)
                    pairs = Sub(column, x)
                    rows = Softmax(pairs)
                    columns = Softmax<axis = 0>(rows)
                    q = MatMul(columns, x)
                },
                else_branch = c() => (r) { r = Neg(before) }>
            p = Add(middle, before)
        },
        else_branch = d() => (s) { s = Relu(x) }>
    y = Add(chosen, kept)
}"""


def inputs(size, outer, inner):
    return {"x": normal(size), "outer": np.array(outer), "inner": np.array(inner)}


@pytest.mark.parametrize("target", ["cpu", "gfx90a", "ve"])
def test_branches_within_the_arena_and_beyond_it(monkeypatch, target):
    monkeypatch.setattr(host, "MOST_RESERVED_BYTES", 8000)
    evaluate, run = engines(import_model(parse(PAIRS)), target)
    for case in [(5, True, True), (70, True, True), (70, True, False), (70, False, True)]:
        assert_close(run(inputs(*case))["y"], evaluate(inputs(*case))["y"])


def test_only_a_branch_that_is_taken_can_run_out_of_memory():
    evaluate, run = engines(import_model(parse(PAIRS)))
    skipping = inputs(10**6, True, False)
    assert_close(run(skipping)["y"], evaluate(skipping)["y"])
    with pytest.raises(Error, match="out of memory"):
        run(inputs(10**7, True, True))


def test_the_map_of_the_arena_has_the_slots_of_branches():
    manifest = artifact_of(import_model(parse(PAIRS))).manifest
    arena = arena_for(manifest, {"n": 100})
    assert max(arena.slots) == 4 * 100 * 100
    assert all(each.size <= arena.slots[each.slot] for each in arena.tenants)


def test_a_failed_check_names_the_dimensions_of_the_inputs():
    graph = "(float[batch, tokens] x) => (y) <float[2] table = {1, 2}> { y = Add(x, table) }"
    _, run = engines(import_model(parse(graph)))
    with pytest.raises(InputError, match=r"axis 1 of input 'x' \(tokens\) has size 3\. Give"):
        run({"x": normal(4, 3)})
