"""Small ONNX models from the text syntax, and their comparison with ONNX Runtime."""

import itertools
import string

import numpy as np
import onnx.parser
import pytest

from tests.frontends.onnx.engines import compiled, onnx_runtime
from tests.support.graphs import engines
from treadle.errors import InputError
from treadle.frontends.onnx.importer import import_model
from treadle.graph.passes import optimize


def parse(graph, opset=18):
    """`graph` may be followed by functions of the domain "local"."""
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1'
    return onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]> model {graph}")


def one_node(node, *inputs, outputs="y", symbolic=False):
    """The text of a graph whose inputs a, b, c, ... have the types of these arrays.

    With `symbolic`, the first input has a symbol for each size, or for each of these axes.
    """

    def declared(position, x):
        kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype))
        axes = () if position else range(x.ndim) if symbolic is True else symbolic or ()
        sizes = [f"n{axis}" if axis in axes else str(size) for axis, size in enumerate(x.shape)]
        shape = f"[{', '.join(sizes)}]" if sizes else ""
        return f"{kind.lower()}{shape} {string.ascii_lowercase[position]}"

    arguments = ", ".join(declared(n, np.asarray(x)) for n, x in enumerate(inputs))
    return f"({arguments}) => ({outputs}) {{ {node} }}"


def ints(*numbers):
    return np.array(numbers, np.int64)


def compare(graph, *runs, opset=18, oracle=onnx_runtime, atol=1e-6):
    """Checks the evaluator and one compile on each list of inputs. Gives the optimized model."""
    proto = parse(graph, opset)
    expect = oracle(proto)
    model = optimize(import_model(proto), "default")
    for run, arrays in itertools.product(engines(model), runs):
        inputs = dict(zip(model.input_names, map(np.asarray, arrays), strict=True))
        for found, expected in zip(run(inputs).values(), expect(inputs).values(), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=atol, strict=True)
    return model


def compare_node(node, *inputs, outputs="y", symbolic=False, **options):
    graph = one_node(node, *inputs, outputs=outputs, symbolic=symbolic)
    return compare(graph, inputs, **{"atol": 1e-5, **options})


def giving(*arrays):
    """An oracle that knows the answer."""
    return lambda proto: lambda inputs: dict(enumerate(arrays))


def refuses(model, message, **inputs):
    for run in engines(model):
        with pytest.raises(InputError, match=message):
            run(inputs)


def agrees(graph, *runs, opset=18, atol=1e-5):
    """As `compare`, for a model that may be compiled anew at a call. Gives what runs it."""
    proto = parse(graph, opset) if isinstance(graph, str) else graph
    run, expect = compiled(proto), onnx_runtime(proto)
    for arrays in runs:
        named = zip(proto.graph.input, arrays, strict=True)
        inputs = {info.name: np.asarray(array) for info, array in named}
        for found, expected in zip(run(inputs).values(), expect(inputs).values(), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=atol, strict=True)
    return run
