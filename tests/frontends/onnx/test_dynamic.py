"""Sizes that are symbolic or read from data, and control flow."""

import numpy as np
import pytest

from tests.frontends.onnx.texts import compare, ints, parse, refuses
from tests.support.graphs import normal
from treadle.frontends.onnx.importer import import_model
from treadle.graph import nodes
from treadle.graph.text import show


def kinds(model):
    return [type(node.op) for node in model.graph.nodes]


def test_shape_arithmetic_leaves_only_the_reshape():
    model = compare(
        """(float[b, t, 6] x) => (float[] y) <int64[1] two = {2}, int64[1] rest = {-1}> {
            s = Shape<end=2>(x)  narrow = Cast<to=6>(s)  wide = Cast<to=7>(narrow)
            unset = Equal(wide, rest)  kept = Where(unset, two, wide)
            target = Concat<axis=0>(kept, rest, two)  y = Reshape(x, target) }""",
        [normal(2, 5, 6)],
    )
    # The checks are that each size fits in the i32.
    assert kinds(model) == [nodes.Require, nodes.Require, nodes.Reshape]
    assert model.graph.outputs[0].shape == (*model.graph.inputs[0].shape[:2], 3, 2)


def test_one_pad_from_data_leaves_the_others_known():
    """PyTorch's exporter reverses and transposes the amounts of `F.pad`."""
    model = compare(
        """(float[b, 3, t] x, int64[1] extra) => (float[] y) <int64[1] two = {2},
            int64[4] zeros = {0, 0, 0, 0}, int64[2] pairs = {-1, 2}, int64[1] back = {-1},
            int64[1] end = {-9}, int64[1] axis = {0}> {
            all = Concat<axis=0>(two, extra, zeros)  rows = Reshape(all, pairs)
            turned = Slice(rows, back, end, axis, back)  sides = Transpose(turned)
            pads = Reshape(sides, back)  y = Pad<mode="reflect">(x, pads) }""",
        *([normal(2, 3, 7), ints(extra)] for extra in (0, 3, -2)),
    )
    assert kinds(model).count(nodes.ReadSize) == 1
    assert model.graph.outputs[0].shape[:2] == model.graph.inputs[0].shape[:2]


def test_a_comparison_of_sizes_needs_no_read():
    model = compare(
        """(float[n] x) => (float[] y) <int64[1] three = {3}> {
            n = Shape(x)  short = Less(n, three)  size = Where(short, three, n)
            y = ConstantOfShape(size) }""",
        *([normal(n)] for n in range(6)),
    )
    assert nodes.ReadSize not in kinds(model)


def test_a_clamped_size_becomes_the_plain_symbol_again():
    model = compare(
        """(float[t] x) => (float[] y) <float[3] table = {1, 2, 3}, int64[1] zero = {0}> {
            t = Shape(x)  part = Slice(table, zero, t)  a = Add(part, x)  y = Mul(a, part) }""",
        *([normal(t)] for t in range(4)),
    )
    assert model.graph.outputs[0].shape == model.graph.inputs[0].shape
    assert kinds(model).count(nodes.Require) == 1
    refuses(model, r"node 'a': cannot broadcast \[3\] to \[4\]", x=normal(4))


def test_unrelated_sizes_broadcast_either_way():
    graph = "(float[?] a, float[?] b) => (float[] y) { y = Add(a, b) }"
    model = compare(
        graph, *([normal(a), normal(b)] for a, b in [(1, 3), (3, 1), (3, 3), (0, 0), (0, 1)])
    )
    refuses(model, "cannot broadcast", a=normal(2), b=normal(3))


def test_broadcasting_the_same_sizes_again_keeps_the_result_short():
    sums = " ".join(f"x{i + 1} = Add(x{i}, {'ab'[i % 2]})" for i in range(12))
    graph = f"(float[?] x0, float[?] a, float[?] b) => (float[] x12) {{ {sums} }}"
    model = compare(graph, [normal(1), normal(4), normal(1)], [normal(1), normal(1), normal(0)])
    assert len(str(model.graph.outputs[0].shape)) < 100


def test_reshape_to_a_shape_from_data():
    graph = "(float[2, 6] x, int64[3] s) => (float[] y) { y = Reshape(x, s) }"
    x = normal(2, 6)
    model = compare(graph, *([x, ints(*s)] for s in [(3, 2, 2), (0, -1, 2), (-1, 0, 1)]))
    for shape in [(5, 1, 1), (-1, -1, 2), (-3, -4, 1), (2, 6, 0), (2**62 + 3, 4, 1), (2**40,) * 3]:
        refuses(model, "node 'y'", x=x, s=ints(*shape))


@pytest.mark.parametrize(
    ("nodes", "bad", "message"),
    [
        ("y = Expand(x, s)", (3, 3), "cannot broadcast"),
        ("y = ConstantOfShape(s)", (-1, 2), "negative size"),
        ("y = Tile(x, s)", (2**40, 2**40), "more than 2\\^48"),
        ("y, z = Split<axis=1>(x, s)", (2, 2), "cannot split 3 elements into \\[2, 2\\]"),
        ("y, z = Split<axis=1>(x, s)", (4, -1), "negative size"),
        ("y = Gather(x, s)", (0, 10**9), r"index 1000000000 is out .* range is \[-2, 1\]"),
        ("y = Gather(x, s)", (-3, 0), "index -3 is out of range"),
        ("y = Gather(x, s)", (-(2**63), 0), "out of range"),
        ("y = GatherND(x, s)", (1, 3), r"index 3 is out .* range is \[-3, 2\]"),
    ],
)
def test_arguments_from_data_are_checked(nodes, bad, message):
    model = import_model(parse(f"(float[2, 3] x, int64[2] s) => (float[] y) {{ {nodes} }}"))
    refuses(model, f"node 'y': .*{message}", x=normal(2, 3), s=ints(*bad))


def test_nonzero():
    graph = "(float[n, 3] x) => (int64[] y) { r = Relu(x) y = NonZero(r) }"
    compare(graph, [normal(4, 3)], [normal(0, 3)], [-np.ones((2, 3), np.float32)])


def test_branches_with_different_shapes():
    model = compare(
        """(bool c, float[n] x) => (float[] y) <float[1] one = {1}> {
            a = Neg(x)
            b = If(c) <then_branch = t () => (float[] r) { r = Concat<axis=0>(a, one, x) },
                       else_branch = e () => (float[] r) { r = Identity(a) }>
            y = Add(b, one) }""",
        [True, normal(3)],
        [False, normal(3)],
    )
    assert "If(" in show(model)


def test_a_branch_that_shapes_rule_out_is_not_built():
    model = compare(
        """(float[2, n] x) => (float[] y) <int64[1] one = {1}, int64[1] zero = {0}> {
            s = Shape<end=1>(x)  c = Equal(s, one)
            y = If(c) <then_branch = t () => (float[] r) { r = Neg(x) },
                       else_branch = e () => (float[] r) { r = Identity(x) }> }""",
        [normal(2, 3)],
    )
    assert kinds(model) == []


def test_a_loop_whose_state_grows():
    graph = """(int64 trips, float[n] x) => (float[] y, float[] sums) <bool go = {1}> {
        y, sums = Loop(trips, go, x) <body = b (int64 i, bool c, float[?] s)
            => (bool more, float[?] longer, float[1] sum) {
            limit = Constant<value_int=2>()  more = Less(i, limit)
            longer = Concat<axis=0>(s, x)  sum = ReduceSum(longer) }> }"""
    compare(graph, *([np.int64(trips), normal(2)] for trips in (0, 1, 2, 9)))


def test_nested_control_flow_reads_outer_values_and_sizes():
    graph = """(int64 trips, float[n] x) => (float[] y) <bool go = {1}, int64 two = {2}> {
        where = NonZero(x)  found = Cast<to=1>(where)
        y = Loop(trips, go, found) <body = b (int64 i, bool c, float[1, ?] s)
            => (bool more, float[1, ?] next) {
            more = Identity(c)  early = Less(i, two)
            next = If(early) <then_branch = t () => (float[1, ?] r) { r = Add(s, found) },
                              else_branch = e () => (float[1, ?] r) { r = Softmax(s) }> }> }"""
    compare(graph, [np.int64(4), np.array([0, 1, 2, 0, 3], np.float32)])


def test_a_chain_of_slices_keeps_its_size_short():
    slices = " ".join(f"x{i + 1} = Slice<starts=[1], ends=[-1]>(x{i})" for i in range(8))
    graph = f"(float[n] x0) => (float[] x8) {{ {slices} }}"
    model = compare(graph, *([normal(n)] for n in (0, 15, 16, 19)), opset=9)
    assert len(str(model.graph.outputs[0].shape)) < 200


@pytest.mark.parametrize("condition", ['""', "go"])
def test_a_counted_loop_stacks_its_results_in_place(condition):
    graph = f"""(int64 trips, float[n] x) => (float[] y, float[] all) <bool go = {{1}}> {{
        y, all = Loop(trips, {condition}, x) <body = b (int64 i, bool c, float[n] s)
            => (bool more, float[n] next, float[n] row) {{
            more = Identity(c)  next = Add(s, x)  row = Neg(s) }}> }}"""
    model = compare(graph, *([np.int64(trips), normal(3)] for trips in (1, 5)))
    assert "Concat" not in show(model)


def test_scan_along_any_axis_in_either_direction():
    graph = """(float[2] start, float[2, n] x) => (float[] last, float[] sums) {
        last, sums = Scan <num_scan_inputs=1, scan_input_axes=[-1], scan_input_directions=[1],
            scan_output_axes=[1], scan_output_directions=[1],
            body = b (float[2] s, float[2] e) => (float[2] next, float[2] out) {
                next = Add(s, e)  out = Neg(next) }> (start, x) }"""
    model = compare(graph, *([normal(2), normal(2, n)] for n in (1, 6)))
    assert "Concat" not in show(model)


def test_the_first_scan_takes_a_batch_with_lengths():
    graph = """(int64[2] lengths, float[2, 1] start, float[2, 3, 1] x) => (last, y) {
        last, y = Scan <num_scan_inputs=1, directions=[1],
            body = b (float[1] s, float[1] e) => (float[1] next, float[1] out) {
                next = Add(s, e)  out = Neg(next) }> (lengths, start, x) }"""
    model = compare(graph, [ints(3, 2), normal(2, 1), normal(2, 3, 1)], opset=8)
    refuses(model, "4 exceeds 3", lengths=ints(4, 1), start=normal(2, 1), x=normal(2, 3, 1))


def test_scratch_for_a_tensor_that_is_sized_by_data():
    graph = """(float[n, 8] x, bool[n] keep) => (float[] y) {
        kept = Compress<axis=0>(x, keep)  y = Softmax(kept) }"""
    compare(graph, *([normal(3, 8), np.array(keep, bool)] for keep in ([1, 0, 1], [0, 0, 0])))


@pytest.mark.parametrize(
    "step", ["Ceil(q)", "Floor(q)", "Cast<to=7>(q)", "Equal(q, whole)", "Less(whole, q)"]
)
@pytest.mark.parametrize("divisor", [7, 41])
def test_a_quotient_that_decides_a_step_is_exact(step, divisor):
    graph = f"""(float[n] x, float[n] whole) => (double[] y) <float d = {{{divisor}}}> {{
        q = Div(x, d)  stepped = {step}  y = Cast<to=11>(stepped) }}"""
    whole = np.arange(1000, dtype=np.float32)
    compare(graph, [whole * divisor, whole])
