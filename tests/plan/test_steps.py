"""The plan as data, between the passes that decide it and emit it."""

import re

import pytest

from tests.frontends.onnx.texts import parse
from tests.support.faults import model_from
from tests.support.graphs import assert_close, engines, normal
from treadle.frontends.onnx.importer import import_model
from treadle.ir import text as loop_text
from treadle.ir.pass_runner import Passes
from treadle.plan import text
from treadle.plan.host import host_function
from treadle.plan.program import plan
from treadle.targets import parse_target

CONTROL = """(int64 trips, float[n] x) => (float[] y) <bool go = {1}> {
    where = NonZero(x)  found = Cast<to=1>(where)  count = ReduceSum<keepdims=0>(found)
    y = Loop(trips, go, x) <body = b (int64 i, bool c, float[?] s) => (bool more, float[?] longer) {
        more = Identity(c)  two = Constant<value_int=2>()  early = Less(i, two)
        longer = If(early) <then_branch = t () => (float[?] r) { r = Concat<axis=0>(s, x) },
                            else_branch = e () => (float[?] r) { r = Add(s, count) }> }> }"""


def planned(proto, target="cpu"):
    results = {}
    passes = Passes(watch=lambda name, result, _: results.update({name: result}))
    program = plan(import_model(proto), parse_target(target), "default", passes=passes)
    return results["plan"], program


def test_the_text_has_buffers_lifetimes_launches_and_checks():
    proto = model_from(
        "(float[n, 16] x) => (float[n, 16] y)", "a = Softmax(x) b = Softmax(a) y = Softmax(b)"
    )
    head, scratch, *lines = text.show(planned(proto)[0]).splitlines()
    assert head == "plan(input0), with 0 bytes of weights:" and scratch.endswith("for each thread")
    assert lines == [
        "  slot0: n * 64 bytes, live in launches 0-1",
        "  slot1: n * 64 bytes, live in launches 1-2",
        "  check 0: no size overflows  # host",
        "  launch 0: softmax_0(scratch0, scratch_stride, input0, slot0, threads, n)  # a",
        "  launch 1: softmax_0(scratch0, scratch_stride, slot0, slot1, threads, n)  # b",
        "  block0 = allocate n * 64 bytes  # y",
        "  launch 2: softmax_0(scratch0, scratch_stride, slot1, block0, threads, n)  # y",
        "  give block0",
    ]


@pytest.mark.parametrize("target", ["cpu", "gfx906", "ve"])
def test_branches_and_loops_are_printed_and_emitted_from_the_plan_alone(target):
    decided, program = planned(parse(CONTROL), target)
    shown = text.show(decided)
    launches = re.findall(r"launch (\d+): (\w+)", shown)
    assert launches == [(str(n), site.kernel) for n, site in enumerate(program.sites)]
    assert len(re.findall(r"check \d+:", shown)) == len(program.checks)
    assert re.search(
        r"= read .*\n  block.* = loop over .*\n    block\d+ = if .*\n    else", shown, re.S
    )
    assert loop_text.show(host_function(decided)) == loop_text.show(program.functions[0])


def test_a_node_named_check_is_not_taken_for_one():
    proto = model_from(
        "(float[4, 8] x) => (float[4, 8] y)", "check = Softmax(x) y = Softmax(check)"
    )
    evaluate, run = engines(import_model(proto))
    assert_close(run({"x": normal(4, 8)})["y"], evaluate({"x": normal(4, 8)})["y"])
