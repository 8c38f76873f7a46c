"""The onnx package's backend tests whose inputs and outputs are tensors of Treadle's dtypes.

`check(case, prepare)` runs one through any engine: `prepare` takes the case's ModelProto, and
returns a function from named inputs to named outputs.
"""

import functools
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from treadle.ir.dtypes import DType

#: What Treadle refuses, and words in the names of those tests.
REFUSALS = {
    "Training": ("adagrad", "adam", "momentum", "gradient_of", "training_mode", "training_dropout"),
    "Image decoding": ("image_decoder",),
    "A GGUF format with blocks of 256": ("dequantizepacked_empty",),
}
#: Tests that ONNX's reference evaluator fails, because the expanded formula rounds too early.
BROKEN = r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?"
#: Tests whose expected values are not what the specification's formula gives.
DISPUTED = r"test_dft_inverse(_opset19)?|test_averagepool_3d_.*_is_1_ceil_mode_is_True"
#: Types that Treadle does not have, and operators that make or read strings.
UNCONVERTED = r"complex|float6|string_concat|string_split|strnorm|regex_full|test_cast.*STRING"
#: Its loop carries a sequence whose tensors differ in rank.
MIXED_RANKS = "test_loop16_seq_none"
DATA = Path(onnx.__file__).parent / "backend" / "test" / "data"
_DTYPES = {dtype.numpy for dtype in DType}


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict
    outputs: dict
    rtol: float = 1e-3
    atol: float = 1e-7

    def __str__(self):
        return self.name

    @property
    def operator(self):
        """That of the case's one node. None for an expanded function body."""
        node = self.model.graph.node[0]
        return (
            None
            if "_expanded" in self.name
            else ".".join(filter(None, (node.domain, node.op_type)))
        )

    @property
    def is_broken(self):
        return bool(re.fullmatch(BROKEN, self.name))

    @property
    def is_disputed(self):
        return bool(re.fullmatch(DISPUTED, self.name))

    @property
    def is_random(self):
        """It expects the very numbers that NumPy drew."""
        return "bernoulli" in self.name

    @property
    def must_pass(self):
        return not (self.is_random or self.refusal or self.is_broken or self.is_disputed)

    @property
    def refusal(self):
        # With a ratio of zero, training changes nothing.
        name = "" if "zero_ratio" in self.name else self.name
        return next((why for why, words in REFUSALS.items() if any(w in name for w in words)), None)


def check(case, prepare):
    results = prepare(case.model)(case.inputs)
    assert list(results) == list(case.outputs)
    for name, expected in case.outputs.items():
        found = results[name]
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        dtype = DType.of(expected)
        if dtype.is_float:
            rtol = max(case.rtol, 2**-6) if dtype is DType.bf16 else case.rtol
            found, expected = found.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_allclose(found, expected, rtol=rtol, atol=case.atol)
        else:
            np.testing.assert_array_equal(found, expected)


@functools.cache
def node_cases():
    cases = (_case(t.name, t.model, *t.data_sets[0], t.rtol, t.atol) for t in all_node_tests())
    return tuple(filter(None, cases))


@functools.cache
def all_node_tests():
    from onnx.backend.test.case import base, node

    def define(cls, name, bases, members):
        for member in members:
            if member.startswith("export"):
                np.random.seed(0)
                getattr(cls, member)()

    # The package's own hook also reads each test's source, which takes longer than running it.
    with (
        mock.patch.object(type(base.Base), "__init__", define),
        warnings.catch_warnings(action="ignore"),
    ):
        return node.collect_testcases(None)


def simple_cases():
    def tensors(folder, side):
        return [onnx.load_tensor(path) for path in sorted(folder.glob(f"*_0/{side}_*.pb"))]

    cases = []
    for folder in sorted((DATA / "simple").iterdir()):
        model = onnx.load(folder / "model.onnx")
        if _has_only_tensors(model.graph):
            cases.append(
                _case(folder.name, model, tensors(folder, "input"), tensors(folder, "output"))
            )
    return tuple(filter(None, cases))


def model_case(path):
    """A real network whose weights are each one number, with the input that the suite feeds it."""
    model = onnx.load(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    (info,) = (info for info in model.graph.input if info.name not in weights)
    shape = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
    x = (np.arange(np.prod(shape)).reshape(shape) / np.prod(shape)).astype(np.float32)
    expected = _array(onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb")))
    return Case(path.stem, model, {info.name: x}, {model.graph.output[0].name: expected}, 2e-3)


def _has_only_tensors(graph):
    return all(info.type.HasField("tensor_type") for info in (*graph.input, *graph.output))


def _array(data):
    data = numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data
    is_tensor = isinstance(data, np.ndarray | np.generic) and data.dtype in _DTYPES
    return np.asarray(data) if is_tensor else None


def _case(name, model, inputs, outputs, *tolerances):
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    fed = [info for info in graph.input if info.name not in weights]
    inputs, outputs = (
        {info.name: _array(data) for info, data in zip(infos, arrays, strict=False)}
        for infos, arrays in ((fed, inputs), (graph.output, outputs))
    )
    if not _has_only_tensors(graph) or any(
        x is None for x in (*inputs.values(), *outputs.values())
    ):
        return None
    return Case(name, model, inputs, outputs, *tolerances)


def converted_cases():
    """The tests with strings, sequences, optionals or narrow tensors, which a call converts."""
    plain = {case.name for case in node_cases()}
    return [
        Case(test.name, test.model, *map(_by_name, _sides(test.model.graph), test.data_sets[0]))
        for test in all_node_tests()
        if test.name not in plain and not re.search(UNCONVERTED, f"{test.name} {_types(test)}")
    ]


def check_converted(case, prepare):
    assert_same(list(prepare(case.model)(case.inputs).values()), list(case.outputs.values()))


def _sides(graph):
    return graph.input, graph.output


def _types(test):
    infos = (info for side in _sides(test.model.graph) for info in side)
    return " ".join(onnx.printer.to_text(onnx.GraphProto(input=[info])) for info in infos)


def _by_name(infos, data):
    arrays = (numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in data)
    return {info.name: x for info, x in zip(infos, arrays, strict=False)}


def assert_same(found, expected, atol=1e-6):
    """Of tensors, None, maps, and lists of those."""
    if isinstance(expected, list):
        assert isinstance(found, list)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, atol)
    elif isinstance(expected, dict):
        assert found == pytest.approx(expected, rel=1e-4, abs=atol)
    elif expected is None:
        assert found is None
    else:
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "Oiu":
            np.testing.assert_array_equal(found, expected)
        else:
            np.testing.assert_allclose(found.astype("d"), expected.astype("d"), 1e-4, atol)
