"""Sequences and optionals in loops and branches, and as a model's inputs and outputs."""

import re

import numpy as np
import pytest

import treadle
from tests.frontends.onnx.engines import compiled, onnx_runtime
from tests.frontends.onnx.node_cases import (
    MIXED_RANKS,
    assert_same,
    check_converted,
    converted_cases,
)
from tests.frontends.onnx.texts import agrees, parse
from tests.support.graphs import normal
from treadle.frontends.onnx.importer import import_model
from treadle.graph.nodes import Loop

#: Makes `s`, whose tensors are the first 1, 2, ... n columns of x.
GROWING = """
    empty = SequenceEmpty()  one = Constant<value_ints=[1]>()  zero = Constant<value_ints=[0]>()
    s = Loop(n, "", empty) <body = b (int64 i, bool c, seq(float[]) old)
        => (bool d, seq(float[]) new) {
        d = Identity(c)  end = Add(i, one)  piece = Slice(x, zero, end, one)
        new = SequenceInsert(old, piece) }>"""


def alike(graph, *runs):
    run, expect = compiled(parse(graph)), onnx_runtime(parse(graph))
    for inputs in runs:
        assert_same(list(run(inputs).values()), list(expect(inputs).values()))
    return run


def is_sampled(name):
    """The others repeat these. `scripts.operator_table` runs them all."""
    return not re.search("castlike_(?!FLOAT_to_INT4$)|FLOAT16|_expanded", name)


def test_a_sequence_as_loop_state():
    graph = """(float[2, 3] x, int64 n) => (float[] y, float[] z) { empty = SequenceEmpty()
        s, last = Loop(n, "", empty, x) <body = b (int64 i, bool c, seq(float[]) old, float[2, 3] h)
            => (bool d, seq(float[]) new, float[2, 3] g) {
            d = Identity(c)  g = Sin(h)  new = SequenceInsert(old, g) }>
        y = ConcatFromSequence<axis=1>(s)  z = ConcatFromSequence<axis=-1, new_axis=1>(s) }"""
    run = agrees(graph, [normal(2, 3), 4], [normal(2, 3), 1])
    with pytest.raises(treadle.InputError, match="the sequence is empty"):
        run({"x": normal(2, 3), "n": np.array(0)})


@pytest.mark.parametrize(("also", "stacked"), [("", 2), ("seen = SequenceLength(b)", 1)])
def test_a_sequence_that_only_grows_is_not_copied(also, stacked):
    graph = f"""(float[2] x, int64 n, float most)
        => (seq(float[]) s, seq(float[]) t, float[] all) {{
        none = SequenceEmpty()  some = SequenceConstruct(x)  go = Constant<value=bool {{1}}>()
        s, last, t, all = Loop(n, go, none, x, some) <body = b (int64 i, bool c, seq(float[]) a,
            float[2] h, seq(float[]) b) => (bool d, seq(float[]) e, float[2] g, seq(float[]) f,
            float[2] row) {{
            g = Add(h, h)  top = ReduceMax<keepdims=0>(g)  d = Less(top, most)  row = Neg(g)
            half = SequenceInsert(a, h)  e = SequenceInsert(half, g)  f = SequenceInsert(b, row)
            {also} }}> }}"""
    x = np.float32([1, 2])
    alike(graph, *({"x": x, "n": np.array(n), "most": np.array(20, "f")} for n in (1, 9)))
    (loop,) = (x.op for x in import_model(parse(graph)).graph.nodes if isinstance(x.op, Loop))
    assert loop.stacked == 1 + stacked


def test_tensors_of_different_sizes():
    graph = f"""(float[2, 5] x, int64 n, int64 at)
        => (seq(float[]) s, float[] y, float[] z, seq(float[]) less, seq(float[]) more, int64 count)
        {{ {GROWING}
        y = ConcatFromSequence<axis=1>(s)  z = SequenceAt(s, at)  count = SequenceLength(s)
        less = SequenceErase(s, at)  more = SequenceInsert(s, x, at) }}"""
    calls = [(4, 1), (3, -1), (1, 0), (2, 2)]
    *runs, wrong = ({"x": normal(2, 5), "n": np.array(n), "at": np.array(at)} for n, at in calls)
    with pytest.raises(treadle.InputError, match="position 2 is out of range for a sequence of 2"):
        alike(graph, *runs)(wrong)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_pieces_of_any_lengths_are_cut_reordered_and_joined(axis):
    graph = f"""(float[a, b, c] x, int64[n] lengths, int64 at)
        => (seq(float[]) s, seq(float[]) turned, float[] y) {{
        s = SplitToSequence<axis={axis}>(x, lengths)  piece = SequenceAt(s, at)
        less = SequenceErase(s, at)  turned = SequenceInsert(less, piece)
        y = ConcatFromSequence<axis={axis}>(turned) }}"""
    cuts = [([2, 0, 0, 3, 1], 0), ([0, 5, 1, 0], 1), ([6], -1)]
    x = np.moveaxis(normal(6, 3, 2), 0, axis).copy()
    alike(graph, *({"x": x, "lengths": np.array(n), "at": np.array(at)} for n, at in cuts))


def test_a_caller_s_tensors_may_differ_in_several_sizes():
    graph = """(seq(float[?, 2, ?, 3]) s, int64 at) => (seq(float[]) t, float[] y) {
        t = SequenceErase(s, at)  y = SequenceAt(s, at) }"""
    tensors = [normal(a, 2, b, 3) for a, b in [(2, 1), (0, 4), (3, 3), (1, 5)]]
    alike(graph, {"s": tensors, "at": np.array(2)}, {"s": tensors[:1], "at": np.array(0)})


def test_tensors_that_cannot_be_joined():
    graph = (
        f"(float[2, 5] x, int64 n) => (float[] y) {{ {GROWING} y = ConcatFromSequence<axis=0>(s) }}"
    )
    with pytest.raises(treadle.InputError, match=r"axis 1 .* sizes from 1 to 3"):
        agrees(graph, [normal(2, 5), 1])({"x": normal(2, 5), "n": np.array(3)})


def test_pieces_of_an_open_size_are_mapped():
    graph = """(float[2, n] x) => (seq(float[]) y, seq(float[]) columns) <int64 three = {3}> {
        s = SplitToSequence<axis=1>(x, three)  columns = SplitToSequence<axis=1, keepdims=0>(x)
        y = SequenceMap(s) <body = b (float[?, ?] piece) => (float[?, ?] t) {
            t = Softmax(piece) }> }"""
    alike(graph, {"x": normal(2, 7)}, {"x": normal(2, 3)})


def test_a_branch_gives_an_optional_or_a_sequence():
    graph = """(float[n] x, bool c) => (optional(float[?]) y, seq(float[?]) s, bool has) {
        y, s = If(c) <
            then_branch = a () => (optional(float[?]) p, seq(float[?]) t) {
                p = Optional(x)  t = SequenceEmpty() },
            else_branch = b () => (optional(float[?]) q, seq(float[?]) u) {
                q = Optional<type=float[?]>()  u = SequenceConstruct(x, x) }>
        has = OptionalHasElement(y) }"""
    run, x = compiled(parse(graph)), normal(3)
    for c, expected in (True, [x, [], np.True_]), (False, [None, [x, x], np.False_]):
        assert_same(list(run({"x": x, "c": np.array(c)}).values()), expected)


def test_an_input_of_unknown_rank():
    agrees("(float[] x) => (float[] y) { y = Transpose(x) }", [normal(2, 3)], [normal(2, 3, 4)])


def test_a_session_takes_and_gives_lists():
    proto = parse("(seq(float[?]) s, float[2] x) => (seq(float[?]) t) { t = SequenceInsert(s, x) }")
    session, x, first = treadle.InferenceSession(proto), normal(2), normal(5)
    assert [each.type for each in session.get_inputs()] == ["seq(tensor(float))", "tensor(float)"]
    assert_same(session.run(None, {"s": [first], "x": x}), [[first, x]])
    with pytest.raises(treadle.InputError, match="'s' is a sequence"):
        session.run(None, {"s": first, "x": x})
    # As in ONNX Runtime, they need not have the declared rank.
    assert_same(session.run(None, {"s": [normal(2, 3)], "x": x}), [[normal(2, 3), x]])


@pytest.mark.parametrize("case", [c for c in converted_cases() if is_sampled(c.name)], ids=str)
def test_node_case(case):
    if case.name == MIXED_RANKS:
        with pytest.raises(treadle.ModelError, match="must have one rank"):
            check_converted(case, compiled)
    else:
        check_converted(case, compiled)
