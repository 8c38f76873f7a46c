"""Graphs that bend the specification as ordinary tools do, against ONNX Runtime."""

import numpy as np
import pytest

import treadle
from tests.frontends.onnx import engines
from tests.frontends.onnx.texts import agrees, parse
from tests.support.graphs import normal


@pytest.fixture
def imports(monkeypatch):
    """The binding of each import."""
    bindings, original = [], engines.import_model

    def counted(proto, binding):
        bindings.append(binding)
        return original(proto, binding=binding)

    monkeypatch.setattr(engines, "import_model", counted)
    return bindings


def test_nodes_out_of_order():
    graph = """(float[3] x, bool c) => (float[3] y) {
        y = If(c) <then_branch = a () => (float[3] p) { p = Relu(t) },
                   else_branch = b () => (float[3] r) { r = Exp(t) }>
        t = Neg(u)  u = Sin(x) }"""
    agrees(graph, [normal(3), True], [normal(3), False])


def test_stale_value_info():
    graph = "(float[n, 3] x) => (float[1, 3] y) <float[1, 3] t> { t = Neg(x)  y = Relu(t) }"
    agrees(graph, [normal(4, 3)])


def test_data_choose_between_branches_of_different_rank(imports):
    graph = """(float[n, 4] x) => (float[] y) <int64[1] zero = {0}> {
        total = ReduceSum<keepdims=0>(x)  c = Cast<to=9>(total)
        t = If(c) <then_branch = a () => (float[] p) { p = ReduceSum<keepdims=0>(x, zero) },
                   else_branch = b () => (float[] q) { q = Identity(x) }>
        y = Relu(t) }"""
    agrees(graph, [normal(3, 4)], [0 * normal(3, 4)], [normal(5, 4)], [0 * normal(1, 4)])
    assert len(imports) == 4  # The attempt, the condition, and each branch.


def test_a_size_chooses_between_branches_of_different_rank(imports):
    graph = """(float[b, t] x) => (float[] y) <int64[1] one = {1}> {
        length = Shape<start=1>(x)  c = Equal(length, one)
        y = If(c) <then_branch = a () => (float[] p) { p = Squeeze(x, one) },
                   else_branch = b () => (float[] q) { q = Identity(x) }> }"""
    agrees(graph, [normal(2, 1)], [normal(3, 1)], [normal(2, 4)])
    assert [each.sizes for each in imports] == [{}, {("x", 1): 1}, {("x", 1): 4}]


@pytest.mark.parametrize(("valid", "invalid"), [("then", "else"), ("else", "then")])
def test_an_invalid_branch_is_an_error_only_if_it_is_taken(valid, invalid):
    graph = f"""(float[2, 3] x, bool c) => (float[] y) {{
        y = If(c) <{valid}_branch = a () => (float[] p) {{ p = Neg(x) }},
                   {invalid}_branch = b () => (float[] q) {{ q = MatMul(x, x) }}> }}"""
    run, x = engines.compiled(parse(graph)), normal(2, 3)
    np.testing.assert_array_equal(run({"x": x, "c": np.array(valid == "then")})["y"], -x)
    with pytest.raises(treadle.InputError, match=r"not valid: node 'q' .* cannot multiply"):
        run({"x": x, "c": np.array(valid != "then")})


def test_squeeze_with_no_axes(imports):
    runs = ([normal(*shape)] for shape in [(2, 1, 3), (1, 1, 3), (1, 1, 5), (1, 1, 3), (1, 1, 1)])
    agrees("(float[b, 1, t] x) => (float[] y) { y = Squeeze(x) }", *runs)
    assert [len(each.sizes) for each in imports] == [0, 1, 2]


def test_squeeze_of_a_computed_size():
    graph = "(float[n] x) => (float[] y) { t = MaxPool<kernel_shape=[3]>(u) y = Squeeze(t) "
    graph += "axes = Constant<value_ints=[0, 1]>() u = Unsqueeze(x, axes) }"
    agrees(graph, [normal(5)], [normal(3)])


def test_one_name_for_two_sizes(imports):
    graph = "(float[b, n] x, float[b, n] z) => (float[] y) { y = Concat<axis=1>(x, z) }"
    run = agrees(graph, *([normal(2, m), normal(2, n)] for m, n in [(3, 5), (3, 3), (1, 7)]))
    assert len(imports) == 2
    with pytest.raises(treadle.InputError, match="disagree on the dimension 'b'"):
        run({"x": normal(2, 3), "z": normal(3, 3)})


def test_an_empty_batch():
    graph = """(float[b, t, 6] x) => (float[] y) <int64[2] rest = {2, 3}> {
        front = Shape<end=2>(x)  shape = Concat<axis=0>(front, rest)
        heads = Reshape(x, shape)  y = Softmax(heads) }"""
    agrees(graph, [normal(2, 4, 6)], [normal(0, 4, 6)], [normal(2, 0, 6)])


def test_a_computed_zero_copies_the_size_in_its_place():
    graph = """(float[b, n] x, float[m] z) => (float[] y) <int64[1] rest = {-1}> {
        m = Shape(z)  shape = Concat<axis=0>(m, rest)  y = Reshape(x, shape) }"""
    agrees(graph, [normal(2, 6), normal(3)], [normal(2, 6), normal(0)])


def test_a_saved_model_says_how_to_get_the_variant_that_it_lacks(tmp_path):
    proto = parse("(float[b, 3] x) => (float[] y) { y = Squeeze(x) }")
    treadle.compile(proto).save(tmp_path / "m.trd")
    with pytest.raises(treadle.InputError, match="Compile it with these input_shapes"):
        treadle.load(tmp_path / "m.trd").run({"x": normal(1, 3)})


LOOP_OF_LONE_ELEMENTS = """(float[n] x, int64 most) => (float[] y, float[] z)
    <bool no = {0}, bool[1] yes = {1}, float two = {2}, float[1] limit = {20}> {
    done, y = Loop(most, yes, no, x) <body = b (int64 i, bool[] c, bool[] was, float[] a)
                                               => (bool[] more, bool[] now, float[] doubled) {
        doubled = Mul(a, two)  top = ReduceMax<keepdims=0>(doubled)  over = Greater(top, limit)
        now = If(over) <then_branch = t () => (bool[] p) { p = Identity(yes) },
                        else_branch = e () => (bool[] q) { q = Identity(was) }>
        more = Not(now) }>
    number = Cast<to=1>(done)  z = %s }"""


def test_a_loop_that_mixes_scalars_with_tensors_of_one_element(imports):
    runs = ([np.float32([1, 3]), np.array(most)] for most in (0, 2, 9))
    agrees(LOOP_OF_LONE_ELEMENTS % "Add(number, y)", *runs)
    assert len(imports) == 1


def test_a_rank_that_a_loop_leaves_open_is_not_guessed():
    proto = parse(LOOP_OF_LONE_ELEMENTS % "Neg(number)")
    with pytest.raises(treadle.ModelError, match="'z' has another rank in each of two branches"):
        engines.compiled(proto)({"x": normal(2), "most": np.array(1)})


def test_squeeze_of_a_size_that_an_earlier_node_has_found_to_be_one(imports):
    graph = """(float[b, t] x, float[1, 2] h) => (float[] y) {
        both = Concat<axis=1>(x, h)  e = Exp(x)  y = Squeeze(e)}"""
    agrees(graph, [normal(1, 3), normal(1, 2)])
    assert len(imports) == 1


def test_a_result_of_a_loop_that_starts_as_a_placeholder_of_another_rank():
    graph = """(float[n] x, int64 most) => (float[] y) <bool yes = {1}, float any = {0}> {
        last, y = Loop(most, yes, x, any) <body = b (int64 i, bool c, float[] a, float[] old)
                                                   => (bool more, float[] next, float[] new) {
            more = Identity(c)  next = Sin(a)  new = %s }> }"""
    run = agrees(graph % "Exp(a)", [normal(3), np.array(2)], [normal(5), np.array(1)])
    with pytest.raises(treadle.InputError, match="a loop took no step"):
        run({"x": normal(3), "most": np.array(0)})
    with pytest.raises(treadle.ModelError, match="state 1 has another rank after a step"):
        engines.compiled(parse(graph % "Add(a, old)"))


def test_a_split_into_any_number_of_pieces_compiles_once(imports):
    """PyTorch's `repeat_interleave` makes pieces of one row."""
    graph = """(float[n, 2] x, int64[k] lengths, int64 at) => (float[] y, float[] z, float[] w) {
        pieces = SplitToSequence(x, lengths)  y = SequenceAt(pieces, at)
        z = ConcatFromSequence<axis=0>(pieces)
        count = Shape<end=1>(x)  ones = ConstantOfShape<value=int64[1] {1}>(count)
        rows = SplitToSequence(x, ones)  w = SequenceAt(rows, at) }"""
    run = agrees(graph, [normal(6, 2), [1, 3, 2], 1], [normal(4, 2), [3, 0, 0, 1], -1])
    assert len(imports) == 1
    for lengths, message in ([1, 1], "do not add up"), ([3, -1], "a length of -1"):
        with pytest.raises(treadle.InputError, match=message):
            run({"x": normal(3, 2), "lengths": np.array(lengths), "at": np.array(0)})
