"""A model's inputs, and the message for each way in which a model can be wrong."""

import ast
import inspect
import re
import textwrap

import numpy as np
import onnx
import pytest

from tests.frontends.onnx.texts import parse
from treadle.errors import InputError, ModelError
from treadle.frontends.onnx import definitions
from treadle.frontends.onnx.importer import import_model
from treadle.frontends.onnx.registry import OPERATORS, find_operator
from treadle.graph.evaluator import evaluate

TWO_INPUTS = "(float[n, 3, ?] a, float[n, 3, ?] b) => (float[] y) { y = Neg(a) }"


def shapes(model):
    return [value.shape for value in model.graph.inputs]


def test_only_named_dimensions_share_a_symbol():
    a, b = shapes(import_model(parse(TWO_INPUTS)))
    assert a[0] is b[0]
    assert a[2] is not b[2]


def test_a_given_size_holds_wherever_its_name_appears():
    a, b = shapes(import_model(parse(TWO_INPUTS), input_shapes={"b": [2, 3, 4]}))
    assert (a[:2], b) == ((2, 3), (2, 3, 4))


def test_one_name_may_be_given_two_sizes():
    given = {"a": (1, 3, 1), "b": (2, 3, 1)}
    assert shapes(import_model(parse(TWO_INPUTS), input_shapes=given)) == [*given.values()]


def test_an_initializer_is_not_an_input():
    proto = parse("(float[1] x, float[1] w = {2}) => (float[] y) { y = Mul(x, w) }")
    assert import_model(proto).input_names == ("x",)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"c": [1]}, "'c', which is not an input of the model\n  Its inputs are: 'a', 'b'"),
        ({"a": [1, 3]}, r"does not fit the model, which declares \[n, 3, \?\]"),
        ({"a": [1, 4, 1]}, "does not fit the model"),
        ({"a": [-1, 3, 1]}, "not negative"),
        ({"a": [1.5, 3, 1]}, "whole numbers"),
    ],
)
def test_wrong_input_shapes(given, message):
    with pytest.raises(InputError, match=message):
        import_model(parse(TWO_INPUTS), input_shapes=given)


def test_sizes_that_the_model_cannot_take_are_traced_to_the_input_shapes():
    proto = parse("(float[n] x) => (y) <float[2] table = {1, 2}> { y = Add(x, table) }")
    with pytest.raises(ModelError, match=r"Here, input 'x' is \[3\]\. Give the inputs"):
        import_model(proto, input_shapes={"x": [3]})


def test_unsupported_operators_are_listed_at_once():
    proto = parse(
        """(bool c, float[2, 2] x) => (float[] y) {
            [first] a = ImageDecoder(x)  [second] b = ImageDecoder(x)
            [custom] d = my.ops.Thing(x)  e = Gelu(x)
            y = If(c) <then_branch = t () => (float[] r) { [inner] r = StringSplit(x) },
                       else_branch = e () => (float[] r) { r = Neg(x) }> }"""
    )
    with pytest.raises(ModelError) as caught:
        import_model(proto)
    assert str(caught.value).splitlines()[1:-1] == [
        "  Gelu in opset 18: 'e'",
        "  ImageDecoder: 'first', 'second'",
        "  StringSplit: 'inner'",
        "  my.ops.Thing: 'custom'",
    ]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu<alpha=1.0>(x)", "no attribute 'alpha' in opset 18"),
        ("y = ReduceMean<axes=[0]>(x)", "no attribute 'axes' in opset 18"),
        ("y = Constant<value_int=1, value_float=1.0>()", "exactly one value, not 2"),
        ("y = Softmax<axis=1.0>(x)", "'axis' must be given once, with the type INT"),
        ("y = Concat(x, x)", "'axis' is required"),
        ("y = Add(x)", "input 1 is required"),
        ("y = Relu(x, x)", "too many"),
        ("y = Relu(y)", "its input 'y' is not an input"),
        ("y = Relu(x) y = Neg(x)", "'y' is defined twice"),
        ("y = Softmax<axis=2>(x)", "axis 2 is out of range for a tensor of rank 2"),
        ("y = Transpose<perm=[0, 0]>(x)", "not an order"),
        ("y = MatMul(x, x)", r"cannot multiply \[2, 3\] by \[2, 3\]"),
        ("y = Add(x, i)", "differ in type: f32 and i64"),
        ("y = Sqrt(i)", "sqrt is not defined for i64"),
        ("t = Transpose(x) y = Add(x, t)", "cannot broadcast"),
        ("y = Where(x, x, x)", "a condition must be bool"),
        ("y = Unsqueeze(x, i)", "axes must be constant"),
        ("y = Cast<to=8>(x)", "STRING is not supported"),
        ("s = Constant<value_ints=[4, -1]>() y = Reshape(x, s)", "cannot reshape"),
        ("s = Constant<value_ints=[-1, -1]>() y = Reshape(x, s)", "more than once"),
        ("s = Constant<value_ints=[2]>() y = Gather(x, s)", r"valid range is \[-2, 1\]"),
        ("s = Constant<value_ints=[999999999, 999999999]>() y = ConstantOfShape(s)", r"2\^48"),
        ("y = Conv(x, x)", "must have rank at least 3"),
        ("y = MaxPool<kernel_shape=[9]>(image)", "a window of 9 does not fit a size of 4"),
        ("y = MaxPool<kernel_shape=[2], strides=[0]>(image)", r"strides is \[0\]"),
        ("y, m = BatchNormalization(x, v, v, v, v)", "output 1, 'm', is not supported"),
        ('y = Einsum<equation="ij,jk">(x)', "2 terms for 1 inputs"),
        ('y = Einsum<equation="ijk">(x)', "does not fit the shape"),
        ('y = Einsum<equation="ij->ii">(x)', "repeats a letter"),
        ('y = Resize(x, "", v)', r"scales has the shape \[3\]"),
        ("y = Resize(x)", "either scales or sizes"),
        ("k = Constant<value_ints=[4]>() y, at = TopK(x, k)", "k is 4, but the axis has 3"),
        ('y = RNN<activations=["Swish"]>(image, w, u)', "an activation is 'swish'"),
        ("s = SequenceConstruct(x) y = Neg(s)", "'s' is a sequence"),
        ("y = com.microsoft.QuickGelu<beta=1.0>(x)", "no attribute 'beta'"),
        ("y = com.microsoft.Attention(image, x)", "'num_heads' is required"),
        ("y = com.microsoft.Attention<num_heads=1>(x, t) t = Transpose(x)", "must have rank 3"),
        ("y = Conv<group=2>(image, image)", "1 filters do not divide into 2 groups"),
        ("y = BatchNormalization<training_mode=1>(x, x, x, x, x)", "training mode"),
        ('y = Pad<mode="mirror">(x, i)', "mode is 'mirror', but must be one of"),
    ],
)
def test_an_invalid_node_is_named(nodes, message):
    inputs = "float[2, 3] x, int64[1] i, float[1, 1, 4] image, float[3] v, float[1, 2, 4] w"
    proto = parse(f"({inputs}, float[1, 2, 2] u) => (float[] y) {{ {nodes} }}")
    with pytest.raises(ModelError, match=rf"^node 'y' \(\w+\): .*{message}"):
        import_model(proto)


@pytest.mark.parametrize(
    ("graph", "opset", "message"),
    [
        ("(float[1] x) => (float[] y) { y = Neg(x) }", 999, "uses opset 999"),
        ("(float[1] x) => () { y = Neg(x) }", 18, "no outputs"),
        ("(float[1] x) => (float[] z) { y = Neg(x) }", 18, "the output 'z' is not an input"),
        ("(float[] x) => (float[] y) { y = Neg(x) }", 18, "input 'x' has no declared rank"),
        ("(seq(string[1]) x) => (x) {}", 18, "input 'x': the element type STRING"),
        ("(seq(map(int64, float)) x) => (x) {}", 18, "input 'x': only tensors"),
        ("() => (float[] w) <float[3] w = {1}> {}", 18, "'w' do not fit"),
    ],
)
def test_an_invalid_model(graph, opset, message):
    with pytest.raises(ModelError, match=message):
        import_model(parse(graph, opset))


def test_a_file_that_was_saved_for_one_processor_is_recognised():
    with pytest.raises(ModelError, match="no further than ORT_ENABLE_EXTENDED"):
        import_model(parse("(float[1] x) => (y) { y = com.microsoft.nchwc.ReorderInput(x) }"))


def test_a_version_that_has_not_been_checked_is_refused(monkeypatch):
    monkeypatch.setattr(definitions, "NEWEST_OPSET", 13)
    import_model(parse("(float[1] x) => (float[] y) { y = Neg(x) }"))
    with pytest.raises(ModelError, match="Relu as redefined in opset 14"):
        import_model(parse("(float[1] x) => (float[] y) { y = Relu(x) }"))


def test_external_data_needs_a_reader():
    proto = parse("() => (float[] w) <float[1] w = {1}> {}")
    proto.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    with pytest.raises(ModelError, match="in another file"):
        import_model(proto)


def test_names_carry_no_control_characters():
    proto = parse("(float[1] x) => (float[] y) { y = Add(x, z) }")
    proto.graph.node[0].name, proto.graph.node[0].input[1] = "a\x1b[2J", "b\n\u202e"
    with pytest.raises(ModelError) as caught:
        import_model(proto)
    assert str(caught.value).isprintable()
    assert r"node 'a\x1b[2J'" in str(caught.value)


def test_every_attribute_of_every_version_is_read():
    """One that an operator accepts but never reads has to be explained in its docstring."""
    for name, meanings in OPERATORS.items():
        for meaning in meanings:
            for function in filter(inspect.isfunction, (meaning.function, meaning.shares)):
                tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
                read = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
                explained = set(re.findall(r"`(\w+)`", function.__doc__ or ""))
                assert {each.arg for each in tree.args.kwonlyargs} <= read | explained, name


def test_every_version_of_an_operator_has_a_meaning_with_all_its_attributes():
    refused = {"consumed_inputs", "sparse_value"}
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain and schema.name in OPERATORS:
            meaning = find_operator(schema.name, schema.since_version)
            assert meaning, (schema.name, schema.since_version)
            assert schema.attributes.keys() - refused <= meaning.keywords, schema.name


def test_nodes_may_come_in_any_order():
    proto = parse(
        """(float[2] x, bool flag) => (float[2] y) {
            y = If(flag) <
                then_branch = a () => (float[2] t) { t = Mul(twice, less) },
                else_branch = b () => (float[2] e) { e = Identity(x) }
            >
            twice = Add(less, less)
            less = Neg(x)
        }"""
    )
    inputs = {"x": np.array([1, 3], np.float32), "flag": np.array(True)}
    assert evaluate(import_model(proto), inputs)["y"].tolist() == [2, 18]
