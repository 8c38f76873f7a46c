"""A model's own functions."""

import pytest

from tests.frontends.onnx.texts import compare, parse
from tests.support.graphs import normal
from treadle.errors import ModelError
from treadle.frontends.onnx.importer import import_model

LOCAL = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def test_attributes_and_missing_inputs_pass_through_nested_calls():
    graph = f"""(float[n] x, bool c) => (float[] y, float[] z) <float top = {{0.5}}> {{
            y = local.Outer<slope=0.3>(x, c, top)  z = local.Outer(x, c) }}
        {LOCAL} Outer <slope: float = 2.0> (x, c, top) => (y) {{
            low = local.Inner<leak: float = @slope>(x, c)  y = Clip(low, "", top) }}
        {LOCAL} Inner <leak> (x, c) => (y) {{ y = If(c) <
            then_branch = t () => (float[] r) {{ r = LeakyRelu<alpha: float = @leak>(x) }},
            else_branch = e () => (float[] r) {{ r = Neg(x) }}> }}"""
    compare(graph, [normal(9), True], [normal(4), False])


@pytest.mark.parametrize(
    ("call", "body", "message"),
    [
        ("local.F(x)", "y = local.F(x)", "'F' calls itself"),
        ("local.F<k=1>(x)", "y = Neg(x)", "no attribute 'k'"),
        ("local.F(x, x)", "y = Neg(x)", "2 inputs, but its function has 1"),
        ("local.F(x)", "[inner] y = ImageDecoder(x)", "ImageDecoder: 'inner'"),
        (
            "local.F(x)",
            "[inner] y = Add(x, outer)",
            r"\(F\): node 'inner' .*'outer' is not an input",
        ),
    ],
)
def test_an_invalid_call(call, body, message):
    graph = (
        f"(float[1] x, float[1] outer) => (y) {{ y = {call} }} {LOCAL} F (x) => (y) {{ {body} }}"
    )
    with pytest.raises(ModelError, match=message):
        import_model(parse(graph))


def test_functions_that_double_at_each_level_are_refused_at_once():
    calls = (
        f"{LOCAL} F{n + 1} (x) => (y) {{ t = local.F{n}(x) y = local.F{n}(t) }}" for n in range(30)
    )
    functions = f"{LOCAL} F0 (x) => (y) {{ y = Neg(x) }} {' '.join(calls)}"
    with pytest.raises(ModelError, match="expand to more than"):
        import_model(parse(f"(float[1] x) => (y) {{ y = local.F30(x) }} {functions}"))
